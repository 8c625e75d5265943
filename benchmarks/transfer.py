"""Find the best learning rate at three widths, with and without `mup`, and draw the curves.

    python benchmarks/transfer.py --data demo/data

Losses are kept in --losses as they come, so it can be stopped and started again.
"""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from small_runs import Losses, parser_for

WIDTHS, HEAD_WIDTH, STEPS = (24, 64, 192), 8, 400
RATES = {"adamw": (2e-3, 4e-3, 8e-3, 16e-3, 32e-3), "muon": (8e-3, 16e-3, 32e-3, 64e-3, 128e-3)}
COLUMNS = (("adamw", False), ("adamw", True), ("muon", True))
"""Each optimizer, and whether it has `mup`."""
OBJECTIVES: dict[str, dict[str, Any]] = {"nxtuni": {}, "bert": {"sentence_task": False, "mask_rate": 0.3}}


def settings(objective: str, optimizer: str, mup: bool, width: int, rate: float) -> dict[str, Any]:
    model = {"width": width, "heads": width // HEAD_WIDTH, "init_std": 0.07}
    return {
        "model": model | {"mup": {"base_width": 64} if mup else None},
        "objective": {"name": objective, **OBJECTIVES[objective]},
        "optimizer": {"name": optimizer, "lr": rate, "warmup": 0.1},
        "train.steps": STEPS,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--losses", type=Path, default=Path("transfer.jsonl"))
    parser.add_argument("--figure", type=Path, default=Path("transfer.png"))
    arguments = parser.parse_args()
    losses = Losses(arguments.data, arguments.losses)
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(len(OBJECTIVES), len(COLUMNS), sharey="row", squeeze=False)
    print(f"| Optimizer | Rules | Objective | {' | '.join(f'Width {width}' for width in WIDTHS)} |")
    print("|---" * (3 + len(WIDTHS)) + "|")
    for column, (optimizer, mup) in enumerate(COLUMNS):
        rates, rules = RATES[optimizer], "mup" if mup else "standard"
        for row, objective in enumerate(OBJECTIVES):
            panel, cells = panels[row, column], []
            for width in WIDTHS:
                curve = [losses.of(objective, settings(objective, optimizer, mup, width, lr)) for lr in rates]
                loss, rate = min(zip(curve, rates, strict=True))
                (line,) = panel.plot(rates, curve, ".-", label=f"width {width}")
                panel.plot(rate, loss, "o", color=line.get_color(), fillstyle="none", markersize=10)
                cells.append(f"{rate:g} ({loss:.3f})")
            print(f"| `{optimizer}` | {rules} | `{objective}` | {' | '.join(cells)} |", flush=True)
            panel.set(xscale="log", title=f"{objective}, {optimizer}, {rules}", xlabel="optimizer.lr")
            panel.set_xticks(rates, [f"{rate:g}" for rate in rates])
            panel.minorticks_off()
            panels[row, 0].set_ylabel("held-out loss")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(arguments.figure, dpi=100)
    print(f"\n{losses.cpu_minutes:.0f} CPU-minutes. The curves are in {arguments.figure}.")


if __name__ == "__main__":
    main()

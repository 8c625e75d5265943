"""Measure the share of AdamW's tokens in which Muon reaches the same held-out loss.

    python benchmarks/muon.py --data demo/data

Both optimizers try the same four rates at the full budget on seed 0, and one more beyond an edge that wins.
With its best rate, Muon then trains whole runs of shorter budgets, each with a decay of its own, until one
ends above AdamW's loss. The share is interpolated between the last two. Losses are kept in --losses.
"""

import math
from pathlib import Path

from small_runs import Losses, parser_for

RATES, STEPS = (2e-3, 4e-3, 8e-3, 16e-3), 1500
SHARES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1)


def loss_of(losses: Losses, objective: str, optimizer: str, rate: float, share: float, seed: int) -> float:
    train = {"steps": round(share * STEPS), "seed": seed}
    overrides = {"model.init_std": 0.07, "optimizer": {"name": optimizer, "lr": rate}, "train": train}
    return losses.of(objective, overrides)


def best_rate(losses: Losses, objective: str, optimizer: str) -> float:
    def best_of(rates: tuple[float, ...]) -> float:
        return min(rates, key=lambda rate: loss_of(losses, objective, optimizer, rate, 1.0, 0))

    best = best_of(RATES)
    return best_of((best, {RATES[0]: best / 2, RATES[-1]: best * 2}.get(best, best)))


def share_needed(losses: Losses, objective: str, rate: float, target: float, seed: int) -> str:
    longer = None
    for share in SHARES:
        if (loss := loss_of(losses, objective, "muon", rate, share, seed)) > target:
            if not longer:
                return "above 1"
            way = (loss - target) / (loss - longer[1])
            return f"{math.exp((1 - way) * math.log(share) + way * math.log(longer[0])):.2f}"
        longer = share, loss
    return f"below {SHARES[-1]}"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("objectives", nargs="*", default=["mskbi", "nxtuni"])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--losses", type=Path, default=Path("muon.jsonl"))
    arguments = parser.parse_args()
    losses = Losses(arguments.data, arguments.losses)
    print("| Objective | Seed | AdamW's loss (rate) | Muon's loss (rate) | Share |\n|---|---|---|---|---|")
    for objective in arguments.objectives:
        rates = {optimizer: best_rate(losses, objective, optimizer) for optimizer in ("adamw", "muon")}
        for seed in range(arguments.seeds):
            ends = {name: loss_of(losses, objective, name, rate, 1.0, seed) for name, rate in rates.items()}
            share = share_needed(losses, objective, rates["muon"], ends["adamw"], seed)
            cells = " | ".join(f"{ends[name]:.3f} ({rate:g})" for name, rate in rates.items())
            print(f"| `{objective}` | {seed} | {cells} | {share} |", flush=True)
    print(f"\n{losses.cpu_minutes:.0f} CPU-minutes.")


if __name__ == "__main__":
    main()

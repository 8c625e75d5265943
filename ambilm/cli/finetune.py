"""`ambilm finetune` and `ambilm predict`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError
from ambilm.io.progress import say

commands = typer.Typer()

_GRID, _READING, _RUNNING = "The grid (each takes a value or a list)", "Reading", "Running"

Encoding = Annotated[
    str | None, Option(help="The encoding of files that are not Unicode.", rich_help_panel=_READING)
]
Json = Annotated[bool, Option("--json", help="Print JSON.", rich_help_panel=_RUNNING)]


def _axis(name: str, help: str, default: str) -> Any:
    return Option(metavar=f"{name}[,{name}...]", help=help, show_default=default, rich_help_panel=_GRID)


@commands.command()
def finetune(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run, a checkpoint, or a Hugging Face name or folder.")
    ],
    task: Annotated[
        str,
        Option(
            help="cola, sst2, mrpc, qqp, stsb, mnli, qnli, rte or wnli; or for your own data classification, "
            "regression, choice, qa or seq2seq."
        ),
    ],
    data: Annotated[
        str, Option(metavar="PATH", help="A folder with the training and dev files, or the training file.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="If it holds a grid, that goes on.", show_default="inside the run"),
    ] = None,
    dev: Annotated[
        str | None, Option(metavar="PATH", help="The dev file.", show_default="the folder's, or a tenth")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training data.", show_default="3")] = None,
    max_length: Annotated[
        int | None, Option(help="The most tokens read together.", show_default="as in pre-training")
    ] = None,
    limit: Annotated[int | None, Option(help="Train on only so many items, drawn at random.")] = None,
    attention: Annotated[str | None, _axis("A", "How the input is read.", "causal,bidirectional")] = None,
    lr: Annotated[str | None, _axis("LR", "The peak learning rate.", "5e-6,1e-5,2e-5,5e-5")] = None,
    batch: Annotated[str | None, _axis("N", "Items per step.", "16,32,64")] = None,
    seed: Annotated[str | None, _axis("N", "Decides the new head, the order and dropout.", "0,1,2")] = None,
    text_fields: Annotated[
        str | None,
        Option(metavar="NAME[,NAME]", help="The column of the text, or a pair's.", rich_help_panel=_READING),
    ] = None,
    label_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The column of the label or target.", rich_help_panel=_READING),
    ] = None,
    encoding: Encoding = None,
    name: Annotated[
        str | None, Option(help="What the result is stored under in the run.", rich_help_panel=_RUNNING)
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Any other setting, as in dropout=0 or parallel.tensor=2.",
            rich_help_panel=_RUNNING,
        ),
    ] = None,
    nproc: Annotated[int, Option(help="Processes to start on this machine.", rich_help_panel=_RUNNING)] = 1,
    as_json: Json = False,
) -> None:
    """Fine-tune over a grid of settings and seeds, and keep the best model."""
    from ambilm.finetuning.config import FinetuneConfig
    from ambilm.finetuning.finetune import finetune
    from ambilm.runs.presets import parse_overrides

    given = context.params
    values = {key: given[key] for key in FinetuneConfig.model_fields if given.get(key) is not None}
    for key, value in parse_overrides(assignments or []).items():
        section, _, inner = key.partition(".")
        if key in values:
            raise UserError(f"{key} is given both as a flag and by --set. Keep one.")
        before = values.get(section)
        values[section] = {**(before if isinstance(before, dict) else {}), inner: value} if inner else value
    result = finetune(model, FinetuneConfig.parse(values, "these options"), out, nproc=nproc)
    if is_main_rank():
        print(json.dumps(result) if as_json else "\n".join(_report(result)))


@commands.command()
def predict(
    model: Annotated[str, Argument(metavar="DIR", help="The --out folder of `ambilm finetune`.")],
    data: Annotated[
        str | None, Option(metavar="PATH", help="A file like the training data. Labels are optional.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(help="One text. Repeat it for a pair, or for a passage and its question.")
    ] = None,
    option: Annotated[list[str] | None, Option(help="With --text: each option of a multiple choice.")] = None,
    encoding: Encoding = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        Option(help="bf16 is faster and less repeatable.", rich_help_panel=_RUNNING),
    ] = "fp32",
    as_json: Annotated[
        bool, Option("--json", help="Print one object, with the metrics.", rich_help_panel=_RUNNING)
    ] = False,
) -> None:
    """Use a fine-tuned model. It prints a line of JSON for each item."""
    if (data is None) == (not text) or (data and option) or (text and encoding):
        raise UserError("Give either --data (and any --encoding), or --text (and any --option).")
    from ambilm.finetuning.predictor import Predictor

    predictor = Predictor(model, precision)
    if data is None:
        result = predictor.predict(*text or (), options=option or ())
    else:
        result = predictor.predict_file(data, encoding)
    if not is_main_rank():
        return
    for line in [result] if as_json or data is None else result["predictions"]:
        print(json.dumps(line, ensure_ascii=False))
    if result.get("metrics") and not as_json:
        say("\n".join(_metric_lines(result["metrics"])))


def _report(result: Mapping[str, Any]) -> Iterator[str]:
    headline, top, best = next(iter(result["metrics"])), result["grid"][0], result["best"]
    yield f"{'attention':15}{'lr':>8}{'batch':>7}{headline:>10}{'std':>8}{'min':>8}{'max':>8}"
    for row in result["grid"]:
        scores, deviation = (
            row["seeds"].values(),
            "-" if row["deviation"] is None else f"{row['deviation']:.4f}",
        )
        yield (
            f"{row['attention']:15}{row['lr']:8g}{row['batch']:7}{row['metrics'][headline]:10.4f}"
            f"{deviation:>8}{min(scores):8.4f}{max(scores):8.4f}"
        )
    seeds = "one seed" if len(top["seeds"]) == 1 else f"the mean of {len(top['seeds'])} seeds"
    yield f"\n{result['name']}: {result['items']:,} dev items; the best setting, by {seeds}"
    yield from _metric_lines(result["metrics"])
    yield (
        f"The best trial ({best['attention']}, lr {best['lr']:g}, batch {best['batch']}, "
        f"seed {best['seed']}) is saved in {result['out']}"
    )


def _metric_lines(metrics: Mapping[str, float]) -> Iterator[str]:
    names = [name for name in metrics if not name.endswith("_stderr")]
    for name in names:
        yield f"  {name:{max(map(len, names))}}{metrics[name]:10.4f} ± {metrics[f'{name}_stderr']:.4f}"

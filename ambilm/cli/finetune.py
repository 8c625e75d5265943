"""`ambilm finetune` and `ambilm predict`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from ambilm.cli.flags import READING, RUNNING, ConfigCommand, Json, Model, Nproc, flags_of
from ambilm.errors import UserError
from ambilm.io.progress import say

commands = typer.Typer()


class _Finetune(ConfigCommand):
    def config_flags(self) -> list[Any]:
        from ambilm.finetuning.config import FinetuneConfig, Trial

        grid = dict.fromkeys(Trial._fields, "The grid (each takes a value or a list)")
        reading = ("task", "data", "dev", "text_fields", "label_field", "encoding")
        keys = (*reading, *grid, "epochs", "max_length", "limit", "name")  # the others take --set
        return flags_of(FinetuneConfig, only=keys, unset=keys, panels=grid)


@commands.command(cls=_Finetune)
def finetune(
    context: typer.Context,
    model: Model,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="If it holds a grid, that goes on.", show_default="inside the run"),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Any other setting, as in dropout=0 or parallel.tensor=2.",
            rich_help_panel=RUNNING,
        ),
    ] = None,
    nproc: Nproc = 1,
    as_json: Json = False,
    quiet: Annotated[
        bool, Option("--quiet", help="Do not print the result.", rich_help_panel=RUNNING)
    ] = False,
) -> None:
    """Fine-tune over a grid of settings and seeds, and keep the best model."""
    from ambilm.distributed.launch import is_main_rank
    from ambilm.finetuning.config import FinetuneConfig
    from ambilm.finetuning.finetune import finetune
    from ambilm.runs.presets import parse_overrides

    values = context.obj
    for key, value in parse_overrides(assignments or []).items():
        section, _, inner = key.partition(".")
        if key in values:
            raise UserError(f"{key} is given both as a flag and by --set. Keep one.")
        before = values.get(section)
        values[section] = {**(before if isinstance(before, dict) else {}), inner: value} if inner else value
    result = finetune(model, FinetuneConfig.parse(values, "these options"), out, nproc=nproc)
    if is_main_rank() and not quiet:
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
    encoding: Annotated[
        str | None, Option(help="The encoding of files that are not Unicode.", rich_help_panel=READING)
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        Option(help="bf16 is faster and less repeatable.", rich_help_panel=RUNNING),
    ] = "fp32",
    as_json: Annotated[
        bool, Option("--json", help="Print one object, with the metrics.", rich_help_panel=RUNNING)
    ] = False,
) -> None:
    """Use a fine-tuned model. It prints a line of JSON for each item."""
    if (data is None) == (not text) or (data and option) or (text and encoding):
        raise UserError("Give either --data (and any --encoding), or --text (and any --option).")
    from ambilm.distributed.launch import is_main_rank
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
        say("\n".join(_metric_lines(result)))


def _report(result: Mapping[str, Any]) -> Iterator[str]:
    headline, top, best = next(iter(result["metrics"])), result["grid"][0], result["best"]
    yield f"{'attention':15}{'lr':>8}{'batch':>7}{headline:>10}{'std':>8}{'min':>8}{'max':>8}"
    for row in result["grid"]:
        scores = row["seeds"].values()
        deviation = "-" if row["deviation"] is None else f"{row['deviation']:.4f}"
        yield (
            f"{row['attention']:15}{row['lr']:8g}{row['batch']:7}{row['metrics'][headline]:10.4f}"
            f"{deviation:>8}{min(scores):8.4f}{max(scores):8.4f}"
        )
    seeds = "one seed" if len(top["seeds"]) == 1 else f"the mean of {len(top['seeds'])} seeds"
    yield f"\n{result['name']}: {result['items']:,} dev items; the best setting, by {seeds}"
    yield from _metric_lines(result, " and seeds" if len(top["seeds"]) > 1 else "")
    yield (
        f"The best trial ({best['attention']}, lr {best['lr']:g}, batch {best['batch']}, "
        f"seed {best['seed']}) is saved in {result['out']}"
    )


def _metric_lines(result: Mapping[str, Any], also_over: str = "") -> Iterator[str]:
    metrics = result["metrics"]
    names = [name for name in metrics if not name.endswith("_stderr")]
    for name in names:
        yield f"  {name:{max(map(len, names))}}{metrics[name]:10.4f} ± {metrics[f'{name}_stderr']:.4f}"
    yield f"± is the standard error over {result['stderr_by']}s{also_over}."

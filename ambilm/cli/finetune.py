"""`ambilm finetune` and `ambilm predict`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ambilm
from ambilm.cli.flags import Encoding, Json, Model, Nproc, Precision, RunningOption, flags_of, with_flags
from ambilm.errors import UserError
from ambilm.io.progress import say

commands = typer.Typer()


def _config_flags() -> list[Any]:
    from ambilm.finetuning.config import FinetuneConfig, Trial

    grid = dict.fromkeys(Trial._fields, "The grid (each takes a value or a list)")
    reading = ("task", "data", "dev", "test", "text_fields", "label_field", "tags", "encoding")
    keys = (
        *reading,
        *grid,
        "widen",
        "epochs",
        "max_length",
        "pooling",
        "limit",
        "name",
    )  # the others take --set
    return flags_of(FinetuneConfig, only=keys, unset=keys, panels=grid)


@commands.command(cls=with_flags(_config_flags))
def finetune(
    context: typer.Context,
    model: Model,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="If it holds a grid, that goes on.", show_default="inside the run"),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        RunningOption(
            "--set", metavar="KEY=VALUE", help="Any other setting, as in dropout=0 or parallel.tensor=2."
        ),
    ] = None,
    nproc: Nproc = 1,
    as_json: Json = False,
    quiet: Annotated[bool, RunningOption("--quiet", help="Do not print the result.")] = False,
) -> None:
    """Fine-tune over a grid of settings and seeds, and keep the best model."""
    from ambilm.distributed.launch import is_main_rank
    from ambilm.runs.presets import parse_overrides

    values = context.obj
    for key, value in parse_overrides(assignments or []).items():
        section, _, inner = key.partition(".")
        if key in values:
            raise UserError(f"{key} is given both as a flag and by --set. Keep one.")
        before = values.get(section)
        values[section] = {**(before if isinstance(before, dict) else {}), inner: value} if inner else value
    result = ambilm.finetune(model, ambilm.FinetuneConfig.parse(values, "these options"), out, nproc=nproc)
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
    encoding: Encoding = None,
    precision: Annotated[Precision, RunningOption(help="bf16 is faster and less repeatable.")] = "fp32",
    as_json: Annotated[bool, RunningOption("--json", help="Print one object, with the metrics.")] = False,
) -> None:
    """Use a fine-tuned model. It prints a line of JSON for each item."""
    if (data is None) == (not text) or (data and option) or (text and encoding):
        raise UserError("Give either --data (and any --encoding), or --text (and any --option).")
    from ambilm.distributed.launch import is_main_rank
    from ambilm.evaluation.results import stored_metrics
    from ambilm.evaluation.score_table import metric_lines

    predictor = ambilm.Predictor(model, precision)
    metrics: dict[str, ambilm.Metric] = {}
    if data is None:
        result = predictor.predict(*text or (), options=option or ())
    else:
        result, metrics = predictor.score_file(data, encoding)
    if not is_main_rank():
        return
    for line in [result] if as_json or data is None else result["predictions"]:
        print(json.dumps(line, ensure_ascii=False))
    if metrics and not as_json:
        stored, items = stored_metrics(metrics)
        say("\n".join(metric_lines(stored, items.load, result["stderr_by"])))


def _report(result: Mapping[str, Any]) -> Iterator[str]:
    from ambilm.evaluation.score_table import metric_lines
    from ambilm.records.result import Result

    headline, top, best = next(iter(result["metrics"])), result["grid"][0], result["best"]
    tested = result["reported"] == "test"
    yield f"Each setting on {result['dev_items']:,} dev items. The best owe some of their lead to luck."
    yield f"{'attention':15}{'lr':>8}{'batch':>7}{headline:>10}{'std':>8}{'min':>8}{'max':>8}"
    for row in result["grid"]:
        scores = row["seeds"].values()
        deviation = "-" if row["deviation"] is None else f"{row['deviation']:.4f}"
        setting = f"{row['attention']:15}{row['lr']:8g}{row['batch']:7}"
        yield f"{setting}{row['metrics'][headline]:10.4f}{deviation:>8}{min(scores):8.4f}{max(scores):8.4f}"
    seeds = "one seed" if len(top["seeds"]) == 1 else f"the mean of {len(top['seeds'])} seeds"
    setting = (
        "the setting that is best on dev" if tested else "each half by the setting that is best on the other"
    )
    if len(result["grid"]) == 1:
        setting = "one setting"
    yield f"\n{result['name']}: {result['items']:,} {result['reported']} items; {setting}, by {seeds}"
    stored, also_over = Result.from_dict(result), " and seeds" if len(top["seeds"]) > 1 else ""
    yield from metric_lines(stored.metrics, stored.item_scores, stored.stderr_by, also_over)
    for split, count in result.get("left_out", {}).items():
        if count:
            seen_in = "the training data" if split == "dev" else "the training data or in dev"
            yield f"{count:,} {split} items are also in {seen_in}, and were not scored."
    for attention, edge in result.get("at_edge", {}).items():
        yield f"Under {attention} attention the best rate is still the {edge} that was tried. Raise --widen."
    trial = f"{best['attention']}, lr {best['lr']:g}, batch {best['batch']}, seed {best['seed']}"
    yield f"The trial that is best on the whole of dev ({trial}) is saved in {result['out']}"

"""`ambilm compare A B`."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from typer import Argument

import ambilm
from ambilm.cli.flags import AsJson
from ambilm.io.progress import say

commands = typer.Typer()

_SIDE = "A run, a checkpoint, a fine-tuning folder, or a result that --json printed."
_VERDICTS = {"a": "A is better", "b": "B is better", "undecided": "undecided"}
_ONE_SEED = (
    "A verdict from one seed ranks these runs and not the objectives. "
    "To rank those, run a study with several seeds."
)


@commands.command()
def compare(
    a: Annotated[str, Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, Argument(metavar="B", help="The same, for the other model.")],
    as_json: AsJson = False,
) -> None:
    """Tell which of two models is better, from their stored results on the same items."""
    entries = ambilm.compare(a, b)
    if as_json:
        print(json.dumps(entries))
        say(_ONE_SEED)
    else:
        print("\n".join([f"A: {a}", f"B: {b}", *_report(entries), _ONE_SEED]))


def _report(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    width = max(len(name) for name in ("metric", *(entry["metric"] for entry in entries)))
    for title, group in itertools.groupby(entries, _title):
        yield f"\n{title}"
        yield f"  {'metric':{width}} {'A':>10} {'B':>10} {'A - B':>10}  {'95% interval':22}  verdict"
        for each in group:
            interval = (
                "too few items" if each["low"] is None else f"{each['low']:+.4f} to {each['high']:+.4f}"
            )
            numbers = f"{each['a']:10.4f} {each['b']:10.4f} {each['difference']:+10.4f}"
            verdict = _VERDICTS[each["verdict"]]
            if each["reason"]:
                verdict += f" ({each['reason']})"
            elif each["verdict"] == "undecided" and each["detectable"]:
                verdict += f" (could detect {each['detectable']:.2g})"
            yield f"  {each['metric']:{width}} {numbers}  {interval:22}  {verdict}"
    yield "\nEach interval stands by itself. The verdicts are corrected for the number of metrics."


def _title(entry: Mapping[str, Any]) -> str:
    title = " against ".join(dict.fromkeys((entry["evaluation"], entry["evaluation_b"])))
    if entry["kind_a"] != entry["kind_b"]:
        title += f" (kind of score: {entry['kind_a']} for A, {entry['kind_b']} for B)"
    return title

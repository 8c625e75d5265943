"""`ambilm compare` tests two models' stored results against each other, metric by metric."""

import itertools
import math
from pathlib import Path
from typing import Any

from ambilm.comparison.results import refusal
from ambilm.errors import UserError, error_prefix
from ambilm.io.progress import say
from ambilm.records.result import Result
from ambilm.runs.checkpoints import RECORD, CheckpointRecord, last_saved
from ambilm.runs.folder import Run
from ambilm.settings import read_json
from ambilm.stats.items import ItemScores
from ambilm.stats.paired import against_baseline, compare_objectives


def compare(a: str | Path, b: str | Path) -> list[dict[str, Any]]:
    """Return A minus B on each metric that both have on the same items, with its 95% interval and a verdict.

    Each is a run, a checkpoint, a fine-tuning folder, or a file that holds a result. What cannot be compared
    gets a warning with the reason, and if that is everything, a `UserError`. A verdict ranks these two
    models. It does not rank their objectives, which takes several seeds of each.
    """
    ours, theirs = _results(a), _results(b)
    pairs = _pairs(ours, theirs)
    entries = []
    refused = {}
    for x, y in pairs:
        with error_prefix(f"Comparing {a} with {b}"):
            compared, refused[x.name, y.name] = _compare_pair(x, y)
        entries += compared

    # Results of other names were tried in every pairing. Those that found a mate need no warning.
    mates = {(entry["evaluation"], entry["evaluation_b"]) for entry in entries}
    mated_a = {x for x, _ in mates}
    mated_b = {y for _, y in mates}
    notes = []
    for (name_a, name_b), lines in refused.items():
        if (name_a, name_b) in mates or not (name_a in mated_a and name_b in mated_b):
            notes += lines
    for index, (side, results) in enumerate((("A", ours), ("B", theirs))):
        paired = {pair[index].name for pair in pairs}
        notes += [f"{each.name}: only {side} has this result." for each in results if each.name not in paired]
    if not entries:
        raise UserError("\n  ".join([f"Cannot compare {a} (A) with {b} (B).", *notes]))
    for note in notes:
        say(f"warning: leaving out {note}")
    return entries


def _compare_pair(a: Result, b: Result) -> tuple[list[dict[str, Any]], list[str]]:
    """Return an entry for each metric that compares, and a note for each reason why the others do not."""
    entries = []
    refused: dict[str, list[str]] = {}
    for metric in {**a.metrics, **b.metrics}:
        reason = refusal(a, b, metric)
        if reason:
            refused.setdefault(reason, []).append(metric)
        else:
            entries.append(_entry(a, b, metric))
    title = a.name if a.name == b.name else f"{a.name} and {b.name}"
    return entries, [f"{title} ({', '.join(metrics)}): {reason}." for reason, metrics in refused.items()]


def _entry(a: Result, b: Result, metric: str) -> dict[str, Any]:
    ours, theirs = a.item_scores(metric), b.item_scores(metric)
    direction = bool(a.metrics[metric].higher_is_better)
    assert ours and theirs, "`refusal` has checked that"
    [found] = compare_objectives({"a": [ours], "b": [theirs]}, higher_is_better=direction).values()
    numbers = {key: getattr(found, key) for key in ("difference", "low", "high", "p_value", "detectable")}
    reason = None
    if found.verdict != "undecided":
        winner = ours if found.verdict == "a" else theirs
        if unbeaten := _unbeaten_baseline(winner, (a, b), metric):
            reason = f"{found.verdict.upper()} is ahead, but does not clearly beat {unbeaten}"
    return {
        "evaluation": a.name,
        "metric": metric,
        **{key: number if math.isfinite(number) else None for key, number in numbers.items()},
        "verdict": "undecided" if reason else found.verdict,
        "reason": reason,
        "a": a.metrics[metric].value,
        "b": b.metrics[metric].value,
        "higher_is_better": direction,
        "items": len(ours.counts),
        "evaluation_b": b.name,
        "kind_a": a.kind,
        "kind_b": b.kind,
    }


def _unbeaten_baseline(scores: ItemScores, results: tuple[Result, Result], metric: str) -> str | None:
    """Name a baseline that `scores` do not clearly beat. Both results' count, since one may be a guess."""
    direction = bool(results[0].metrics[metric].higher_is_better)
    for value, name in filter(None, (result.metrics[metric].baseline for result in results)):
        if against_baseline([scores], value, higher_is_better=direction).verdict != "a":
            return f"the {name} baseline of {value:.4f}"
    return None


def _pairs(ours: list[Result], theirs: list[Result]) -> list[tuple[Result, Result]]:
    """Pair results by name, and those left over by their evaluation, since any setting changes a name."""
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    shared = {each.name for each in ours} & {each.name for each in theirs}
    pairs = []
    for x, y in itertools.product(ours, theirs):
        left_over = x.name not in shared and y.name not in shared
        if x.name == y.name or (left_over and x.evaluation == y.evaluation):
            pairs.append((x, y))
    return pairs


def _results(name: str | Path) -> list[Result]:
    """Read the results of one side. A run stands for its newest checkpoint, as in `ambilm eval`."""
    path = Path(name).expanduser()
    if path.is_file():
        return [_read_result(path)]
    if (path / "finetune.json").is_file():
        if not (path / "result.json").is_file():
            raise UserError(f"The fine-tuning in {name} is unfinished. Run its command again.")
        return [_read_result(path / "result.json")]
    if (run := Run(path)).exists():
        stored, record = run.evaluations(), last_saved(run)
        step = record.step if record else max((each.step or 0 for each in stored), default=0)
    elif (path / RECORD).is_file() and (run := Run(path.resolve().parent.parent)).exists():
        stored, step = run.evaluations(), CheckpointRecord.read(path / RECORD).step
    else:
        what = "is no run, checkpoint of a run, or fine-tuning folder" if path.exists() else "does not exist"
        fix = (
            "For a model without a run, save a result with `ambilm eval ... --json > a.json`, and give that."
        )
        raise UserError(f"{name} {what}. {fix}")
    if not (results := [each for each in stored if each.step == step]):
        others = ", ".join(map(str, sorted({each.step or 0 for each in stored})))
        choice = f", or name a checkpoint that has some (step {others})" if others else ""
        raise UserError(f"{name} has no results at step {step}. Run `ambilm eval` on it{choice}.")
    return results


def _read_result(file: Path) -> Result:
    values = read_json(file)
    if not (isinstance(values.get("metrics"), dict) and {"name", "evaluation", "kind"} <= values.keys()):
        raise UserError(f"{file} is not a result. Save one with `ambilm eval ... --json > a.json`.")
    return Result.read(file)

"""`ambilm compare` tests two models' stored results against each other, metric by metric."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.comparison.results import beats_baseline, describe_information, refusal
from ambilm.errors import UserError, error_prefix
from ambilm.io.progress import say
from ambilm.records.result import Result
from ambilm.runs.checkpoints import RECORD, CheckpointRecord, last_saved
from ambilm.runs.folder import Run
from ambilm.runs.stuck import is_stuck
from ambilm.settings import read_json
from ambilm.stats.multiplicity import holm
from ambilm.stats.paired import Contrast, contrasts


@dataclass(frozen=True)
class _Side:
    """The results of one of the two models."""

    results: list[Result]
    stuck: bool = False
    """Whether it was stuck at the unigram loss. Only a run or one of its checkpoints can show that."""


@dataclass(frozen=True)
class _Tested:
    """One metric of two results, before the correction for the other metrics."""

    a: Result
    b: Result
    metric: str
    contrast: Contrast
    items: int


def compare(a: str | Path, b: str | Path) -> list[dict[str, Any]]:
    """Return A minus B on each metric that both have on the same items, with its 95% interval and a verdict.

    Each is a run, a checkpoint, a fine-tuning folder, or a file that holds a result. What cannot be compared
    gets a warning with the reason, and if that is everything, a `UserError`. The verdicts are corrected for
    their number. They rank these two models, and not their objectives, which takes several seeds of each.
    """
    sides = {"A": _read_side(a), "B": _read_side(b)}
    ours, theirs = sides["A"].results, sides["B"].results
    stuck = [name for name, side in sides.items() if side.stuck]
    pairs = _pairs(ours, theirs)
    tests = []
    refused = {}
    for x, y in pairs:
        with error_prefix(f"Comparing {a} with {b}"):
            compared, refused[x.name, y.name] = _compare_pair(x, y)
        tests += compared
    corrected = holm([each.contrast.p_value for each in tests])
    entries = [_entry(each, p_holm, len(tests), stuck) for each, p_holm in zip(tests, corrected, strict=True)]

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


def _compare_pair(a: Result, b: Result) -> tuple[list[_Tested], list[str]]:
    """Return a test of each metric that compares, and a note for each reason why the others do not."""
    tests = []
    refused: dict[str, list[str]] = {}
    for metric in {**a.metrics, **b.metrics}:
        reason = refusal(a, b, metric)
        if reason:
            refused.setdefault(reason, []).append(metric)
        else:
            tests.append(_test(a, b, metric))
    title = a.name if a.name == b.name else f"{a.name} and {b.name}"
    return tests, [f"{title} ({', '.join(metrics)}): {reason}." for reason, metrics in refused.items()]


def _test(a: Result, b: Result, metric: str) -> _Tested:
    ours, theirs = a.item_scores(metric), b.item_scores(metric)
    assert ours and theirs, "`refusal` has checked that"
    direction = bool(a.metrics[metric].higher_is_better)
    [contrast] = contrasts({"a": [[ours]], "b": [[theirs]]}, higher_is_better=direction).values()
    return _Tested(a, b, metric, contrast, len(ours.counts))


def _entry(test: _Tested, p_holm: float, comparisons: int, stuck: list[str]) -> dict[str, Any]:
    a, b, metric = test.a, test.b, test.metric
    direction = bool(a.metrics[metric].higher_is_better)
    found = test.contrast.judged(p_holm, comparisons, direction)
    reason = _why_unfair(a, b)
    if reason is None and stuck:
        verb = "were" if len(stuck) > 1 else "was"
        reason = (
            f"{' and '.join(stuck)} {verb} stuck at the unigram loss, without learning to use the context"
        )
    if reason is None and found.verdict != "undecided":
        reason = _unbeaten_baseline(test, found.verdict)
    elif reason is None and (found.low > 0 or found.high < 0):
        reason = f"too small a gap for one of {comparisons} comparisons"
    keys = ("difference", "low", "high", "p_value", "p_holm", "detectable")
    numbers = {key: getattr(found, key) for key in keys}
    return {
        "evaluation": a.name,
        "metric": metric,
        **{key: number if math.isfinite(number) else None for key, number in numbers.items()},
        "verdict": "undecided" if reason else found.verdict,
        "reason": reason,
        "a": a.metrics[metric].value,
        "b": b.metrics[metric].value,
        "higher_is_better": direction,
        "items": test.items,
        "evaluation_b": b.name,
        "kind_a": a.kind,
        "kind_b": b.kind,
    }


def _why_unfair(a: Result, b: Result) -> str | None:
    """Say why the way in which the two were scored allows no verdict, whatever the gap."""
    for side, result in (("A", a), ("B", b)):
        if result.why_no_verdict:
            return f"the result of {side} {result.why_no_verdict}"
    if a.information != b.information:
        return f"A was {describe_information(a)}, and B was {describe_information(b)}"
    return None


def _unbeaten_baseline(test: _Tested, ahead: str) -> str | None:
    """Name a baseline that the side `ahead` does not clearly beat. Both count, since one may be a guess."""
    scores = (test.a if ahead == "a" else test.b).item_scores(test.metric)
    assert scores, "it has been tested on them"
    for result in (test.a, test.b):
        metric = result.metrics[test.metric]
        if metric.baseline and not beats_baseline([scores], metric):
            baseline = f"the {metric.baseline.name} baseline of {metric.baseline.value:.4f}"
            return f"{ahead.upper()} is ahead, but does not clearly beat {baseline}"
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


def _read_side(name: str | Path) -> _Side:
    """Read the results of one side. A run stands for its newest checkpoint, as in `ambilm eval`."""
    path = Path(name).expanduser()
    if path.is_file():
        return _Side([_read_result(path)])
    if (path / "finetune.json").is_file():
        if not (path / "result.json").is_file():
            raise UserError(f"The fine-tuning in {name} is unfinished. Run its command again.")
        return _Side([_read_result(path / "result.json")])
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
    return _Side(results, is_stuck(run.metrics_backwards(), step))


def _read_result(file: Path) -> Result:
    values = read_json(file)
    if not (isinstance(values.get("metrics"), dict) and {"name", "evaluation", "kind"} <= values.keys()):
        raise UserError(f"{file} is not a result. Save one with `ambilm eval ... --json > a.json`.")
    return Result.read(file)

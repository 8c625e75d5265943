"""Two models' stored results, metric by metric."""

import itertools
import math
from pathlib import Path
from typing import Any

from ambilm.comparison.results import refusal
from ambilm.comparison.statistics import against_baseline, compare_objectives
from ambilm.errors import UserError, error_prefix
from ambilm.evaluation.item_scores import ItemScores, unpack
from ambilm.evaluation.results import Result, stored_baseline
from ambilm.io.progress import say
from ambilm.runs.checkpoints import RECORD, CheckpointRecord, last_saved
from ambilm.runs.folder import EVALUATION_FORMAT, Run
from ambilm.settings import read_json, require_format


def compare(a: str | Path, b: str | Path) -> list[dict[str, Any]]:
    """A minus B on each metric that both have on the same items, with its 95% interval and a verdict.

    Each is a run, a checkpoint, a fine-tuning folder, or a file that holds a result. What cannot be compared
    gets a warning with the reason, and if that is everything, a `UserError`. A verdict ranks these two
    models. It does not rank their objectives, which takes several seeds of each.
    """
    ours, theirs = _results(a), _results(b)
    pairs = _pairs(ours, theirs)
    entries, refused = [], {}
    for x, y in pairs:
        title = " and ".join(dict.fromkeys((x["name"], y["name"])))
        reasons: dict[str, list[str]] = {}
        for metric in (name for name in x["metrics"] | y["metrics"] if not name.endswith("_stderr")):
            with error_prefix(f"Comparing {a} with {b}"):
                if reason := refusal(x, y, metric):
                    reasons.setdefault(reason, []).append(metric)
                else:
                    entries.append(_entry(x, y, metric))
        refused[x["name"], y["name"]] = [
            f"{title} ({', '.join(names)}): {why}." for why, names in reasons.items()
        ]

    # Results of other names were tried in every pairing. Those that found a mate need no warning.
    mates = {(entry["evaluation"], entry["evaluation_b"]) for entry in entries}
    mated_a, mated_b = {x for x, _ in mates}, {y for _, y in mates}
    notes = [
        line
        for (x, y), lines in refused.items()
        if (x, y) in mates or not (x in mated_a and y in mated_b)
        for line in lines
    ]
    for index, (side, results) in enumerate((("A", ours), ("B", theirs))):
        paired = {pair[index]["name"] for pair in pairs}
        notes += [
            f"{each['name']}: only {side} has this result." for each in results if each["name"] not in paired
        ]
    if not entries:
        raise UserError("\n  ".join([f"Cannot compare {a} (A) with {b} (B).", *notes]))
    for note in notes:
        say(f"warning: leaving out {note}")
    return entries


def _entry(a: Result, b: Result, metric: str) -> dict[str, Any]:
    ours, theirs, direction = unpack(a, metric), unpack(b, metric), a["higher_is_better"][metric]
    assert ours and theirs, "`refusal` has checked that"
    [found] = compare_objectives({"a": [ours], "b": [theirs]}, higher_is_better=direction).values()
    numbers = {key: getattr(found, key) for key in ("difference", "low", "high", "p_value", "detectable")}
    reason = None
    if found.verdict != "undecided":
        winner = ours if found.verdict == "a" else theirs
        if unbeaten := _unbeaten_baseline(winner, (a, b), metric):
            reason = f"{found.verdict.upper()} is ahead, but does not clearly beat {unbeaten}"
    return {
        "evaluation": a["name"],
        "metric": metric,
        **{key: number if math.isfinite(number) else None for key, number in numbers.items()},
        "verdict": "undecided" if reason else found.verdict,
        "reason": reason,
        "a": a["metrics"][metric],
        "b": b["metrics"][metric],
        "higher_is_better": direction,
        "items": len(ours.counts),
        "evaluation_b": b["name"],
        "kind_a": a["kind"],
        "kind_b": b["kind"],
    }


def _unbeaten_baseline(scores: ItemScores, results: tuple[Result, Result], metric: str) -> str | None:
    """Both results' baselines are on these items, so a winner must beat both. One may be a mere guess."""
    direction = results[0]["higher_is_better"][metric]
    for value, name in filter(None, (stored_baseline(result, metric) for result in results)):
        if against_baseline([scores], value, higher_is_better=direction).verdict != "a":
            return f"the {name} baseline of {value:.4f}"
    return None


def _pairs(ours: list[Result], theirs: list[Result]) -> list[tuple[Result, Result]]:
    """By name, and those left over by their evaluation, since any setting or path changes a name."""
    shared = {each["name"] for each in ours} & {each["name"] for each in theirs}
    return [
        (x, y)
        for x, y in itertools.product(ours, theirs)
        if x["name"] == y["name"]
        or (shared.isdisjoint((x["name"], y["name"])) and x.get("evaluation") == y.get("evaluation"))
        or len(ours) == len(theirs) == 1
    ]


def _results(name: str | Path) -> list[Result]:
    """A run stands for its newest checkpoint, as it does in `ambilm eval`."""
    path = Path(name).expanduser()
    if path.is_file():
        return [_read_result(path)]
    if (path / "finetune.json").is_file():
        if not (path / "result.json").is_file():
            raise UserError(f"The fine-tuning in {name} is unfinished. Run its command again.")
        return [_read_result(path / "result.json")]
    if (run := Run(path)).exists():
        stored, record = run.evaluations(), last_saved(run)
        step = record.step if record else max((each["step"] for each in stored), default=0)
    elif (path / RECORD).is_file() and (run := Run(path.resolve().parent.parent)).exists():
        stored, step = run.evaluations(), CheckpointRecord.read(path / RECORD).step
    else:
        what = "is no run, checkpoint of a run, or fine-tuning folder" if path.exists() else "does not exist"
        fix = (
            "For a model without a run, save a result with `ambilm eval ... --json > a.json`, and give that."
        )
        raise UserError(f"{name} {what}. {fix}")
    if not (results := [each for each in stored if each["step"] == step]):
        others = ", ".join(map(str, sorted({each["step"] for each in stored})))
        choice = f", or name a checkpoint that has some (step {others})" if others else ""
        raise UserError(f"{name} has no results at step {step}. Run `ambilm eval` on it{choice}.")
    return results


def _read_result(file: Path) -> Result:
    result = read_json(file)
    if not (isinstance(result.get("metrics"), dict) and {"name", "evaluation", "kind"} <= result.keys()):
        raise UserError(f"{file} is not a result. Save one with `ambilm eval ... --json > a.json`.")
    require_format(result.get("format"), EVALUATION_FORMAT, file)
    return result

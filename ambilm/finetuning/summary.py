"""From the trials of a grid to its best setting and the spread."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ambilm.finetuning.config import Trial
from ambilm.finetuning.folder import Outcomes, best_trial


def summarise(outcomes: Outcomes, trials: Sequence[Trial]) -> dict[str, Any]:
    """Settings are ranked by their mean over seeds, so that one lucky seed does not make the headline."""
    by_setting: dict[Trial, list[Trial]] = {}
    for trial in trials:
        by_setting.setdefault(trial._replace(seed=0), []).append(trial)
    best = best_trial(outcomes)
    headline = next(iter(outcomes[best]["metrics"]))
    grid = [_setting(group, outcomes, headline) for group in by_setting.values()]
    grid.sort(key=lambda row: (-row["metrics"][headline], row["batch"], row["attention"], row["lr"]))

    metrics = dict(grid[0]["metrics"])
    leaders = {row["attention"]: row["metrics"] for row in reversed(grid)}
    for end in ("", "_stderr"):
        metrics[f"{headline}_best{end}"] = outcomes[best]["metrics"][headline + end]
    for attention in sorted(leaders) if len(leaders) > 1 else ():
        metrics |= {
            f"{attention}/{headline}{end}": leaders[attention][headline + end] for end in ("", "_stderr")
        }
    return {"metrics": metrics, "best": outcomes[best], "grid": grid}


def _setting(trials: Sequence[Trial], outcomes: Outcomes, headline: str) -> dict[str, Any]:
    """A standard error covers both the draw of dev items, which the seeds share, and the draw of seeds."""
    scores = [outcomes[trial]["metrics"] for trial in trials]
    metrics: dict[str, float] = {}
    for name in (name for name in scores[0] if not name.endswith("_stderr")):
        values = [each[name] for each in scores]
        by_items = statistics.fmean(each[f"{name}_stderr"] ** 2 for each in scores)
        by_seeds = statistics.variance(values) / len(values) if len(values) > 1 else 0.0
        metrics |= {name: statistics.fmean(values), f"{name}_stderr": math.sqrt(by_items + by_seeds)}
    values = [each[headline] for each in scores]
    return {
        "attention": trials[0].attention,
        "lr": trials[0].lr,
        "batch": trials[0].batch,
        "metrics": metrics,
        "seeds": {str(trial.seed): value for trial, value in zip(trials, values, strict=True)},
        "deviation": statistics.stdev(values) if len(values) > 1 else None,
    }

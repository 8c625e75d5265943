"""From the trials of a grid to its best setting and the spread over seeds."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ambilm.evaluation.results import Metric, as_numbers, with_baseline
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.config import Trial
from ambilm.finetuning.folder import Outcomes, best_trial
from ambilm.finetuning.metrics import TaskMetric
from ambilm.records.result import BaselineName
from ambilm.stats.items import ItemScores

ScoresOf = Callable[[Sequence[Trial], str, bool], ItemScores]
"""From some trials, a metric's name, and whether it is on test, to its item scores with a repeat for each."""
BaselineOf = Callable[[str, bool], tuple[float, BaselineName] | None]
"""From a metric's name, and whether it is on test, to its baseline."""


def summarise(
    outcomes: Outcomes,
    trials: Sequence[Trial],
    task: TaskSpec,
    scores_of: ScoresOf | None = None,
    baseline_of: BaselineOf | None = None,
) -> tuple[dict[str, Metric], dict[str, Any]]:
    """The result's metrics, and its `best` trial and `grid`.

    Settings are ranked by their mean over seeds, so that one lucky seed does not make the headline. Every
    choice is made on dev. If there are test scores, they take the metrics' names, and dev's get `dev/`.
    """
    seeds: dict[Trial, list[Trial]] = {}  # by setting, which is a trial with its seed left at 0
    for trial in trials:
        seeds.setdefault(trial._replace(seed=0), []).append(trial)
    means = {setting: _mean_over_seeds(group, outcomes, task) for setting, group in seeds.items()}
    headline, best = task.headline, best_trial(outcomes, task)
    ranking = sorted(means, key=lambda setting: (task.sort_key(means[setting][headline].value), setting))

    # The trials behind each variant of the headline: the best one, and the best setting of each attention.
    variants = {f"{headline}_best": [best]}
    leaders = {setting.attention: seeds[setting] for setting in reversed(ranking)}
    if len(leaders) > 1:
        variants |= {f"{attention}/{headline}": leaders[attention] for attention in sorted(leaders)}

    def report(on_test: bool) -> dict[str, Metric]:
        key, found = "test_metrics" if on_test else "metrics", {}
        names = _declared(outcomes[best][key], task)
        for label, group in (dict.fromkeys(names, seeds[ranking[0]]) | variants).items():
            name = headline if label in variants else label
            scores = scores_of(group, name, on_test) if scores_of else None
            metric = replace(_mean_over_seeds(group, outcomes, task, key)[name], item_scores=scores)
            found[label] = with_baseline(metric, baseline_of(name, on_test) if baseline_of else None)
        return found

    metrics = report(on_test=False)
    if "test_metrics" in outcomes[best]:
        metrics = report(on_test=True) | {f"dev/{name}": metric for name, metric in metrics.items()}
    grid = []
    for setting in ranking:
        by_seed = {str(trial.seed): outcomes[trial]["metrics"][headline] for trial in seeds[setting]}
        deviation = statistics.stdev(by_seed.values()) if len(by_seed) > 1 else None
        axes = {"attention": setting.attention, "lr": setting.lr, "batch": setting.batch}
        grid.append(axes | {"metrics": as_numbers(means[setting]), "seeds": by_seed, "deviation": deviation})
    return metrics, {"best": outcomes[best], "grid": grid}


def _declared(numbers: Mapping[str, float], task: TaskSpec) -> dict[str, TaskMetric]:
    """Find the task's metrics among a trial's numbers, where a second dev file's have a prefix."""
    found = {}
    for key in numbers:
        name = key.rpartition("/")[2]
        if name in task.metrics:
            found[key] = task.metrics[name]
    return found


def _mean_over_seeds(
    trials: Sequence[Trial], outcomes: Outcomes, task: TaskSpec, key: str = "metrics"
) -> dict[str, Metric]:
    """Each standard error covers the sample of items, which the seeds share, and the sample of seeds."""
    scores, metrics = [outcomes[trial][key] for trial in trials], {}
    for name, declared in _declared(scores[0], task).items():
        values = [each[name] for each in scores]
        by_items = statistics.fmean(each[f"{name}_stderr"] ** 2 for each in scores)
        by_seeds = statistics.variance(values) / len(values) if len(values) > 1 else 0.0
        stderr = math.sqrt(by_items + by_seeds)
        metrics[name] = Metric(statistics.fmean(values), stderr, higher_is_better=declared.higher_is_better)
    return metrics

"""From the trials of a grid to its metrics, none of which is scored on the items that chose its setting."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ambilm.evaluation.results import Metric, as_numbers
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.choosing import Chooser, Edge, Outcomes, Setting, choosers, kept_trial
from ambilm.finetuning.config import FinetuneConfig, Trial
from ambilm.finetuning.reading.splits import DEV, TEST, metric_prefix
from ambilm.finetuning.scoring import HALVES, ScoredItems, mean_over_seeds

Predicted = Callable[[Trial, str], Sequence[Any]]
"""From a trial and a split's name to its prediction for each item of that split."""


class _Choice(NamedTuple):
    """The trials that each part of dev chose for one metric."""

    whole: Setting
    halves: tuple[Setting, ...]


def summarise(
    config: FinetuneConfig, outcomes: Outcomes, splits: Mapping[str, ScoredItems], predicted: Predicted
) -> tuple[dict[str, Metric], dict[str, Any]]:
    """Return the metrics of a finished grid, and the details that say what was chosen.

    Settings are ranked by their mean over seeds, so that one lucky seed does not make the headline. The whole
    of dev chooses for any other split. If there is a test file, its scores take the metrics' names, and dev's
    get `dev/`.
    """
    task, by_part = TASKS[config.task], choosers(config, outcomes)
    whole, halves = by_part["whole"], [by_part[half] for half in HALVES]
    kept = kept_trial(config, outcomes)

    overall = _Choice(whole.ranking()[0], tuple(half.ranking()[0] for half in halves))
    variants = {f"{task.headline}_best": _Choice((kept,), tuple((half.best_trial(),) for half in halves))}
    for attention in sorted(config.attention) if len(config.attention) > 1 else ():
        by_halves = tuple(half.ranking(attention)[0] for half in halves)
        variants[f"{attention}/{task.headline}"] = _Choice(whole.ranking(attention)[0], by_halves)

    def measure(split: str, name: str, choice: _Choice) -> Metric:
        if split == DEV:
            return splits[DEV].metric(name, _cross_fitted(splits[DEV], choice, predicted))
        return splits[split].metric(name, [predicted(trial, split) for trial in choice.whole])

    def report(names: Sequence[str]) -> dict[str, Metric]:
        found = {}
        for split in names:
            for name in task.metrics:
                found[metric_prefix(split) + name] = measure(split, name, overall)
        for label, choice in variants.items():
            found[label] = measure(names[0], task.headline, choice)
        return found

    metrics = report([name for name in splits if name != TEST])
    if TEST in splits:
        metrics = report([TEST]) | {f"dev/{name}": metric for name, metric in metrics.items()}
    details = {
        "best": dict(outcomes[kept]),
        "grid": [_row(setting, outcomes, config) for setting in whole.ranking()],
        "chosen": {part: _axes(chooser.ranking()[0]) for part, chooser in by_part.items()},
        "at_edge": _edges([whole] if TEST in splits else halves),
    }
    return metrics, details


def _cross_fitted(dev: ScoredItems, choice: _Choice, predicted: Predicted) -> list[list[Any]]:
    """Return each seed's predictions for dev, with each half's from the trial that the other half chose."""
    by_seed = []
    for by_first, by_second in zip(*choice.halves, strict=True):
        predictions, of_first_half = list(predicted(by_first, DEV)), predicted(by_second, DEV)
        for place in dev.halves[0].places.tolist():
            predictions[place] = of_first_half[place]
        by_seed.append(predictions)
    return by_seed


def _edges(reported: Sequence[Chooser]) -> dict[str, Edge]:
    """Find the attentions under which the rate behind a reported score is still at an edge."""
    edges: dict[str, Edge] = {}
    for chooser in reported:
        for attention in chooser.config.attention:
            edge = chooser.edge(attention)
            if edge:
                edges[attention] = edge
    return edges


def _axes(setting: Setting) -> dict[str, Any]:
    return {"attention": setting[0].attention, "lr": setting[0].lr, "batch": setting[0].batch}


def _row(setting: Setting, outcomes: Outcomes, config: FinetuneConfig) -> dict[str, Any]:
    """Describe one setting by its own scores on the whole of dev."""
    task, scores = TASKS[config.task], [outcomes[trial]["metrics"] for trial in setting]
    means = {}
    for key in scores[0]:
        if not key.endswith("_stderr"):
            seeds = [Metric(each[key], each[f"{key}_stderr"], higher_is_better=None) for each in scores]
            means[key] = mean_over_seeds(seeds)
    by_seed = {str(trial.seed): each[task.headline] for trial, each in zip(setting, scores, strict=True)}
    deviation = float(np.std(list(by_seed.values()), ddof=1)) if len(by_seed) > 1 else None
    return _axes(setting) | {"metrics": as_numbers(means), "seeds": by_seed, "deviation": deviation}

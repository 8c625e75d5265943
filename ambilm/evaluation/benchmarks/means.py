"""One figure for several tasks: the mean of their accuracies, as they are and centred on chance."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from ambilm.evaluation.results import Metric
from ambilm.stats.items import mean_of_tasks


def mean_accuracies(
    tasks: Mapping[str, Mapping[str, Metric]], open_ended: Collection[str] = ()
) -> dict[str, Metric]:
    """`acc` and `centred_acc`, if every task has an accuracy. ReCoRD calls its own `em`.

    `tasks` has each one's metrics. Those that are `open_ended` offer no options, so their chance is 0.
    """
    found = {name: each for name, own in tasks.items() if (each := own.get("acc", own.get("em")))}
    if len(found) < len(tasks):
        return {}
    means = {"acc": _mean(list(found.values()))}
    chances = [0.0 if name in open_ended else each.baseline for name, each in found.items()]
    if len(known := [chance for chance in chances if chance is not None and chance < 1]) == len(found):
        means["centred_acc"] = _mean(list(map(_centred, found.values(), known)))
    return means


def _centred(accuracy: Metric, chance: float) -> Metric:
    """0 for guessing and 1 for no mistake, so that tasks with two options and with ten count alike."""
    room, items = 1 - chance, accuracy.item_scores
    return Metric(
        (accuracy.value - chance) / room,
        accuracy.stderr and accuracy.stderr / room,
        higher_is_better=True,
        baseline=0.0,
        item_scores=items and replace(items, totals=(items.totals - chance * items.counts) / room),
    )


def _mean(tasks: Sequence[Metric]) -> Metric:
    errors = [each.stderr for each in tasks if each.stderr is not None]
    parts = [each.item_scores for each in tasks if each.item_scores]
    chances = [each.baseline for each in tasks if each.baseline is not None]
    return Metric(
        fmean(each.value for each in tasks),
        math.hypot(*errors) / len(tasks) if len(errors) == len(tasks) else None,
        higher_is_better=True,
        baseline=fmean(chances) if len(chances) == len(tasks) else None,
        item_scores=mean_of_tasks(parts, [1] * len(parts)) if len(parts) == len(tasks) else None,
    )

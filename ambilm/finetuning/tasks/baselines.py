"""What a model that never reads an item scores on a fine-tuning task."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, multimode
from typing import NamedTuple

import numpy as np

from ambilm.example import Ints
from ambilm.finetuning import metrics
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.items import Item
from ambilm.records.result import BaselineName
from ambilm.stats.items import Array

_SHIFTED = 1.5
"""The standard errors by which the scored items' own best constant must lead training's, to take its place.
That is less than a paired test needs, so no constant answer beats the baseline."""


class TaskBaseline(NamedTuple):
    value: float
    name: BaselineName
    totals: Array | None = None
    """[items]: its score on each item. Chance has none."""


def baseline(
    task: TaskSpec, name: str, train: Sequence[Item], scored: Sequence[Item], candidates: Ints | None = None
) -> TaskBaseline | None:
    """Return the metric `name` on the `scored` items, for the best way to answer without reading them.

    For `contrastive`, `candidates` [items] says how many each has.
    """
    if task.kind == "tagging":  # the commonest tag is O, which finds no entity
        return TaskBaseline(0.0, "majority", np.zeros(len(scored)))
    if task.kind == "contrastive":  # every rank is as likely as any other
        assert candidates is not None
        sums = np.cumsum(1 / np.arange(1, candidates.max() + 1))[candidates - 1] if name == "mrr" else 1
        return TaskBaseline(float(np.mean(sums / candidates)), "chance")
    if task.kind == "choice":
        return TaskBaseline(fmean(1 / len(item.options) for item in scored), "chance")
    if task.kind == "seq2seq":  # no constant text is a sensible answer
        return None

    metric = task.metrics[name]
    trained, labels = [item.answers[0] for item in train], [item.answers[0] for item in scored]
    if metric in (metrics.matthews, metrics.pearson, metrics.spearman):
        return TaskBaseline(0.0, "chance")
    if metric == metrics.macro_f1:  # guessing each class as often as it occurs does better than any constant
        return TaskBaseline(1 / len(set(labels)), "chance")
    guess: str | float
    if metric == metrics.binary_f1:  # the other constant scores 0, which any random guess beats
        guess = "1"
    elif task.kind == "regression":
        guess = _constant_number(trained, labels)
    elif task.kind == "qa":  # the only sensible constant is "this passage has no answer"
        guess = ""
        if guess not in multimode(trained):
            return None
    else:
        guess = _constant_label(trained, labels)
    scores = metric.item_scores([guess] * len(scored), [item.answers for item in scored])
    return TaskBaseline(float(scores.values[0]), "majority", scores.totals[0])


def _constant_label(trained: Sequence[str], scored: Sequence[str]) -> str:
    """Return training's commonest label, unless another is commoner among the scored items beyond chance."""
    usual, counts = min(multimode(trained)), Counter(scored)
    commonest = min(multimode(scored))
    lead = counts[commonest] - counts[usual]
    return commonest if lead > _SHIFTED * math.sqrt(counts[commonest] + counts[usual]) else usual


def _constant_number(trained: Sequence[str], scored: Sequence[str]) -> float:
    """Return training's mean, unless that of the scored items differs from it beyond chance."""
    usual, numbers = fmean(map(float, trained)), np.array(scored, float)
    shifted = abs(numbers.mean() - usual) > _SHIFTED * numbers.std() / math.sqrt(len(numbers))
    return float(numbers.mean()) if shifted else usual

"""What a model that never reads an item scores on a fine-tuning task."""

from collections.abc import Sequence
from statistics import fmean, multimode
from typing import Any

import numpy as np

from ambilm.finetuning import metrics
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import Rows
from ambilm.finetuning.tasks.contrastive import Field
from ambilm.records.result import BaselineName


def baseline(
    task: TaskSpec, name: str, train: Sequence[Item], scored: Sequence[Item], rows: Rows[Any] = ()
) -> tuple[float, BaselineName] | None:
    """The metric `name` on the `scored` items, for a constant answer that is chosen on `train`.

    For `contrastive`, the `rows` of those items say how many candidates each has.
    """
    if task.kind == "tagging":  # the commonest tag is O, which finds no entity
        return 0.0, "majority"
    if task.kind == "contrastive":  # every rank is as likely as any other
        sizes = np.array(list(Field([row for [row] in rows]).sizes()))
        sums = np.cumsum(1 / np.arange(1, sizes.max() + 1))[sizes - 1] if name == "mrr" else 1
        return float(np.mean(sums / sizes)), "chance"
    metric, labels = task.metrics[name], [item.answers[0] for item in train]
    if task.kind == "choice":
        return fmean(1 / len(item.options) for item in scored), "chance"
    if metric in (metrics.matthews, metrics.pearson, metrics.spearman):
        return 0.0, "chance"
    guess = fmean(map(float, labels)) if task.kind == "regression" else min(multimode(labels))
    # No constant text is a sensible answer, except "this passage has none".
    if task.kind == "seq2seq" or (task.kind == "qa" and guess != ""):
        return None
    scores = metric.item_scores([guess] * len(scored), [item.answers for item in scored])
    return float(scores.values[0]), "majority"

"""A metric is made of a score for each item, and two models are compared on those scores.

Every metric takes one form, sum(totals) / sum(counts), or the exponential of that. A statistic that is no
such ratio is stored by its pseudo-values: numbers whose mean is the statistic, and which vary from item to
item as much as each item moves it.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class ItemScores:
    totals: Array
    """[repeats, items]. There is one repeat, but for fine-tuning, which has one for each of its seeds."""
    counts: Array
    """[items]: how many parts, such as tokens, each total is a sum over."""
    ids: Array | None = None
    """[items]: each item's identity. Every stored score has them."""
    clusters: Array | None = None
    """[items]: equal for items that are not independent, such as one passage's questions. None if all are."""
    exponential: bool = False
    """Whether the metric is the exponential of the ratio, as a perplexity is."""
    accuracy: bool = False
    """Whether it judges answers and not likelihoods, so that it compares however the answers were found."""
    pseudo: bool = False
    """Whether the totals are pseudo-values. The mean of only some is then just near the metric on those."""
    baseline: Array | None = None
    """[items]: the totals of the metric's baseline, over the same `counts`, if it scores each item."""

    @classmethod
    def of(cls, totals: ArrayLike, counts: ArrayLike = 1) -> Self:
        """Make a mean of `totals` [items]. It is an accuracy if each total is a number of hits."""
        totals, counts = np.broadcast_arrays(np.asarray(totals, float), np.asarray(counts, float))
        totals, counts = totals.copy(), counts.copy()  # the caller may go on to change its own arrays
        hits = (totals == totals.round()) & (totals >= 0) & (totals <= counts)
        return cls(totals[None], counts, accuracy=bool(hits.all()))

    @classmethod
    def linearised(cls, value: float, influence: Array) -> Self:
        """Make the pseudo-values of a statistic that is no ratio of sums.

        `influence` [items] is how far each item pulls it, times the number of items. For a mean, that would
        be the item's distance from it.
        """
        return cls((value + influence - influence.mean())[None], np.ones(len(influence)), pseudo=True)

    @classmethod
    def jackknifed(cls, value: float, left_out: Array) -> Self:
        """Make pseudo-values from the statistic's value with each item `left_out` [items]."""
        return cls.linearised(value, (1 - len(left_out)) * (left_out - value))

    @property
    def values(self) -> Array:
        """[repeats]: the metric."""
        ratios: Array = self.totals.sum(1) / self.counts.sum()
        return np.exp(ratios) if self.exponential else ratios

    def shares(self) -> Array:
        """[repeats, items]: each item's part in the metric's sampling error, by the delta method.

        A row adds up to 0, and the sum of its squares is the metric's variance over samples of items.
        """
        size = self.counts.sum()
        shares: Array = (self.totals - self.totals.sum(1, keepdims=True) / size * self.counts) / size
        return shares * self.values[:, None] if self.exponential else shares

    def without(self, dropped: Array) -> Self:
        """Return the scores of the other items than those at the indices `dropped`."""
        return dataclasses.replace(
            self,
            totals=np.delete(self.totals, dropped, axis=1),
            counts=np.delete(self.counts, dropped),
            ids=None if self.ids is None else np.delete(self.ids, dropped),
            clusters=None if self.clusters is None else np.delete(self.clusters, dropped),
            baseline=None if self.baseline is None else np.delete(self.baseline, dropped),
        )

    def with_baseline(self, totals: ArrayLike) -> Self:
        """Return these scores with the baseline's `totals` [items], so that the two can be paired."""
        baseline = np.broadcast_to(np.asarray(totals, float), self.counts.shape)
        return dataclasses.replace(self, baseline=baseline.copy())

    def of_baseline(self) -> Self | None:
        """Return the baseline's scores on these items, if it has any."""
        if self.baseline is None:
            return None
        return dataclasses.replace(self, totals=self.baseline[None], baseline=None)

    def adds_up_to(self, value: float) -> bool:
        return math.isfinite(value) and math.isclose(self.values.mean(), value, rel_tol=1e-6, abs_tol=1e-9)


def mean_of_tasks(tasks: Sequence[ItemScores], weights: Sequence[float]) -> ItemScores:
    """Return the weighted mean of several tasks' metrics, on all their items together."""
    parts = [(weight / sum(weights), task) for weight, task in zip(weights, tasks, strict=True)]
    shares = np.concatenate([weight * task.shares()[0] for weight, task in parts])
    value = sum(weight * task.values[0] for weight, task in parts)
    # An item counts for as much as it weighs in the mean, so that a small task leaves few degrees of freedom.
    counts = np.concatenate([weight * task.counts / task.counts.sum() for weight, task in parts]) * len(
        shares
    )
    mean = ItemScores((value * counts + shares * len(shares))[None], counts, pseudo=True)
    baselines = [baseline for task in tasks if (baseline := task.of_baseline())]
    if len(baselines) == len(tasks):
        mean = mean.with_baseline(mean_of_tasks(baselines, weights).totals[0])
    # By content, so a question that two tasks share is one cluster.
    clusters = np.hstack([np.asarray(task.ids if task.clusters is None else task.clusters) for task in tasks])
    ids = np.hstack([np.asarray(task.ids) for task in tasks])
    return dataclasses.replace(mean, ids=ids, clusters=clusters, accuracy=all(t.accuracy for t in tasks))

"""Paired tests give intervals and verdicts over seeds and items together.

A mean over seeds is uncertain for two reasons, and each is measured with its own degrees of freedom:

- Other seeds would score otherwise on these items. That is the variance between the seeds' metrics, as in
  Welch's t-test.
- Other items would move all the seeds alike. That is the variance between clusters of items, as in a paired
  t-test, less the seeds' own noise on each cluster, which the first part already has.

An interval's half-width is the two t-intervals added in squares (Banerjee's method). Three seeds tell so
little of their variance that a bootstrap is too narrow, and so is one t-interval with pooled degrees of
freedom. It is never narrower than the paired t-interval over clusters, which is all that is left with one
seed. Nothing here is random.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ambilm.errors import UserError
from ambilm.stats.items import Array, ItemScores

Seeds = Sequence[ItemScores]
"""One objective's scores on one metric: an entry for each of its runs."""
Verdict = Literal["a", "b", "undecided"]

NORMAL_95 = 1.96
"""Half of the 95% interval in standard errors, for a metric of which only the standard error is known."""

_LEVEL = 0.05
_POWER = 0.8
_SMALLEST_P = 1e-15


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% interval. The interval is infinite if there is only one cluster."""

    mean: float
    low: float
    high: float
    stderr: float
    seeds: int


@dataclass(frozen=True)
class Difference:
    """A minus B, with its 95% interval. The interval is infinite if there is only one cluster."""

    difference: float
    low: float
    high: float
    p_value: float
    """The two-sided p-value. Neither it nor the interval is corrected for the number of pairs."""
    p_holm: float
    """The p-value after Holm's correction."""
    verdict: Verdict
    """The better one, if `p_holm` is below 0.05."""
    detectable: float
    """The smallest true gap that would get a verdict about 80% of the time, with the correction at its
    strictest. Infinite if the items are too few, or if nothing varied, so that the noise is unknown."""
    one_seed: bool
    """Whether a side has only one run. The verdict then ranks these runs, and not the objectives."""


def compare_objectives(
    scores: Mapping[str, Seeds], *, higher_is_better: bool
) -> dict[tuple[str, str], Difference]:
    """Test each pair (A, B), with A before B in `scores`. The chance of any false verdict is 5%."""
    samples = dict(zip(scores, _samples(list(scores.values())), strict=True))
    pairs = list(itertools.combinations(samples, 2))
    found = [_difference(samples[a], samples[b], len(pairs)) for a, b in pairs]
    corrected = holm([each.p_value for each in found])
    return {
        pair: _judged(each, p, higher_is_better)
        for pair, each, p in zip(pairs, found, corrected, strict=True)
    }


def estimate(seeds: Seeds) -> Estimate:
    """Estimate one objective's mean, for an error bar. Two bars may overlap where the paired test is sure."""
    [sample] = _samples([seeds])
    error, mean = _error(sample), sample.mean
    width = error.half_width(_LEVEL)
    return Estimate(mean, mean - width, mean + width, error.stderr, len(seeds))


def against_baseline(seeds: Seeds, baseline: float, *, higher_is_better: bool) -> Difference:
    """Test an objective (A) against a constant such as chance (B). The verdict `a` says that A beats it."""
    [sample] = _samples([seeds])
    found = _tested(sample.mean - baseline, _error(sample), 1, len(seeds) == 1)
    return _judged(found, found.p_value, higher_is_better)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return list(np.minimum(adjusted, 1.0).tolist())


def item_mismatch(a: ItemScores, b: ItemScores) -> str | None:
    """Say how the items of the two differ, or return None if they are the same ones in whatever order."""
    assert a.ids is not None and b.ids is not None, "stored scores have identities"
    if np.array_equal(a.ids, b.ids) or np.array_equal(np.sort(a.ids), np.sort(b.ids)):
        return None
    shared = (Counter(a.ids.tolist()) & Counter(b.ids.tolist())).total()  # an item may be repeated
    return f"they are on different items ({len(a.ids):,} and {len(b.ids):,}, with {shared:,} in common)"


@dataclass(frozen=True)
class _Sample:
    """One objective's seeds, with the items summed by cluster."""

    values: Array
    """[seeds]: the metric."""
    shares: Array
    """[clusters]: the mean over seeds of `ItemScores.shares`."""
    noise: float
    """The part of the variance over clusters that comes from the seeds' disagreeing on each."""
    totals: Array
    """[clusters]: the mean over seeds of the scores themselves."""
    runs: int

    @property
    def mean(self) -> float:
        return float(self.values.mean())


def _samples(objectives: Sequence[Seeds]) -> list[_Sample]:
    """Line every run's items up with those of the first.

    A lone run's repeats, which are fine-tuning's seeds, stand in for seeds. Several runs are each the mean
    of their repeats, whose noise then shows between the runs.
    """
    if not objectives:
        return []
    if not all(objectives):
        raise UserError("An objective without any run cannot be compared.")
    first = objectives[0][0]
    labels = np.arange(len(first.counts)) if first.clusters is None else first.clusters
    cluster_of_item = np.unique(labels, return_inverse=True)[1]
    by_rank = cluster_of_item[np.argsort(np.asarray(first.ids), kind="stable")]  # in order of the items' ids

    def by_cluster(run: ItemScores, lone: bool) -> tuple[Array, Array, Array]:
        mismatch = item_mismatch(first, run)
        if mismatch:
            raise UserError(f"These scores cannot be compared: {mismatch}.")
        cluster = np.empty_like(by_rank)
        cluster[np.argsort(np.asarray(run.ids), kind="stable")] = by_rank
        values, shares = run.values, run.shares()
        if not lone:
            values, shares = values.mean(keepdims=True), shares.mean(0, keepdims=True)
        return (
            values,
            np.array([np.bincount(cluster, row) for row in shares]),
            np.bincount(cluster, run.totals.mean(0)),
        )

    samples = []
    for runs in objectives:
        values, shares, totals = zip(*(by_cluster(run, len(runs) == 1) for run in runs), strict=True)
        rows = np.concatenate(shares)  # [seeds, clusters]
        noise = float(rows.var(0, ddof=1).sum()) / len(rows) if len(rows) > 1 else 0.0
        samples.append(_Sample(np.concatenate(values), rows.mean(0), noise, np.mean(totals, 0), len(runs)))
    return samples


@dataclass(frozen=True)
class _Error:
    """The variances of an estimate, with their degrees of freedom."""

    by_items: float
    """The variance over clusters, with the `noise` still in it."""
    item_freedom: float
    noise: float
    """The part that both variances measure. See `_Sample.noise`."""
    by_seeds: float = 0.0
    seed_freedom: float = 1.0

    @property
    def stderr(self) -> float:
        return self._spread(1.0, 1.0)

    def half_width(self, level: float) -> float:
        """Return half of the interval that misses the truth with the probability `level`."""
        from scipy.special import stdtrit  # the quantile of Student's t. scipy is slow to import.

        return self._spread(*stdtrit([self.item_freedom, self.seed_freedom], level / 2))

    def _spread(self, item_factor: float, seed_factor: float) -> float:
        if math.isinf(self.by_items):
            return math.inf
        beyond_noise = max(seed_factor**2 * self.by_seeds - item_factor**2 * self.noise, 0.0)
        return math.sqrt(item_factor**2 * max(self.by_items, self.noise) + beyond_noise)

    def p_value(self, gap: float) -> float:
        """Return the level at which the interval around `gap` just reaches 0."""
        from scipy.optimize import brentq

        if self.half_width(1.0) >= abs(gap):
            return 1.0
        if self.half_width(_SMALLEST_P) <= abs(gap):
            return _SMALLEST_P
        return math.exp(brentq(lambda x: self.half_width(math.exp(x)) - abs(gap), math.log(_SMALLEST_P), 0))


def _error(*sides: _Sample) -> _Error:
    """Work out the error of one objective's mean, or of the difference of two."""
    shares = sides[0].shares - sum(side.shares for side in sides[1:])
    n = len(shares)
    scale = n / (n - 1) if n > 1 else 1.0
    by_items = scale * float(np.square(shares).sum()) if n > 1 else math.inf
    error = _Error(by_items, max(n - 1, 1), scale * sum(side.noise for side in sides))

    known = []  # for each side with several seeds: the variance of its mean, and its degrees of freedom
    for side in sides:
        seeds = len(side.values)
        if seeds > 1:
            known.append((float(side.values.var(ddof=1)) / seeds, seeds - 1))
    by_seeds = sum(variance for variance, _ in known)
    if not by_seeds:
        return error
    welch = 1 / sum((variance / by_seeds) ** 2 / freedom for variance, freedom in known)
    fewest = min(freedom for _, freedom in known)
    if len(known) < len(sides):  # a lone seed is taken to vary as much as each of the other side's
        by_seeds += by_seeds * (fewest + 1)
    # Welch's figure is too bold where the side with fewer seeds looks steady by chance.
    return replace(error, by_seeds=by_seeds, seed_freedom=min(welch, 2 * fewest))


def _difference(a: _Sample, b: _Sample, pairs: int) -> Difference:
    found = _tested(a.mean - b.mean, _error(a, b), pairs, min(a.runs, b.runs) == 1)
    # If they differ on k clusters, chance alone puts all k on one side with the probability 2 / 2^k. The
    # t-test can claim more than that where k is small, as for accuracies that differ on four questions.
    differing = int(np.count_nonzero(~np.isclose(a.totals, b.totals, rtol=1e-12, atol=0)))
    floor = min(2.0 ** (1 - differing), 1.0)
    if floor >= _LEVEL:
        found = replace(found, low=min(found.low, 0.0), high=max(found.high, 0.0))
    if len(a.totals) < 1 - math.log2(_LEVEL / pairs):
        found = replace(found, detectable=math.inf)
    return replace(found, p_value=max(found.p_value, floor))


def _tested(gap: float, error: _Error, pairs: int, one_seed: bool) -> Difference:
    """Give a gap its interval and its p-value. `_judged` adds the verdict."""
    width = error.half_width(_LEVEL)
    p = error.p_value(gap)
    # With many seeds and items, and one pair, this is the usual 1.96 + 0.84 standard errors.
    detectable = error.half_width(_LEVEL / pairs) + error.half_width(2 * (1 - _POWER))
    return Difference(
        difference=gap,
        low=gap - width,
        high=gap + width,
        p_value=p,
        p_holm=p,
        verdict="undecided",
        detectable=detectable or math.inf,
        one_seed=one_seed,
    )


def _judged(found: Difference, p_holm: float, higher_is_better: bool) -> Difference:
    better: Verdict = "a" if (found.difference > 0) == higher_is_better else "b"
    return replace(found, p_holm=p_holm, verdict=better if p_holm < _LEVEL else "undecided")

"""The uncertainty of a mean, or of a difference of two, over seeds and items together.

A mean over seeds is uncertain for two reasons, and each is measured with its own degrees of freedom:

- Other seeds would score otherwise on these items. That is the variance between the seeds' metrics, as in
  Welch's t-test.
- Other items would move all the seeds alike. That is the jackknife's variance over clusters of items, less
  the seeds' own noise on each cluster, which the first part already has.

An interval's half-width is the two t-intervals added in squares (Banerjee's method). Three seeds tell so
little of their variance that a bootstrap is too narrow, and so is one t-interval with pooled degrees of
freedom. It is never narrower than the interval over clusters, which is all that is left with one seed.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ambilm.stats.samples import Sample

_SMALLEST_P = 1e-15


@dataclass(frozen=True)
class Uncertainty:
    """The variances of an estimate, with their degrees of freedom."""

    by_items: float
    """The variance over clusters, with the `noise` still in it. Infinite if there is only one cluster."""
    item_freedom: float
    noise: float
    """The part that both variances measure. See `Sample.noise`."""
    by_seeds: float = 0.0
    seed_freedom: float = 1.0
    seeds: int = 1
    """The number of seeds on the side that has fewer."""

    @classmethod
    def of(cls, *sides: Sample) -> Self:
        """Work out the uncertainty of one objective's mean, or of the difference of two."""
        shares = sides[0].shares - sum(side.shares for side in sides[1:])
        freedom = min(side.freedom for side in sides)
        over_items = cls(
            by_items=float(np.square(shares).sum()) if freedom else math.inf,
            item_freedom=max(freedom, 1.0),
            noise=sum(side.noise for side in sides),
            seeds=min(len(side.values) for side in sides),
        )

        known = []  # for each side with several seeds: the variance of its mean, and its degrees of freedom
        for side in sides:
            seeds = len(side.values)
            if seeds > 1:
                known.append((float(side.values.var(ddof=1)) / seeds, seeds - 1))
        by_seeds = sum(variance for variance, _ in known)
        if not by_seeds:
            return over_items
        welch = 1 / sum((variance / by_seeds) ** 2 / freedom for variance, freedom in known)
        fewest = min(freedom for _, freedom in known)
        if len(known) < len(sides):  # a lone seed is taken to vary as much as each of the other side's
            by_seeds += by_seeds * (fewest + 1)
        # Welch's figure is too bold where the side with fewer seeds looks steady by chance.
        return replace(over_items, by_seeds=by_seeds, seed_freedom=min(welch, 2 * fewest))

    @property
    def stderr(self) -> float:
        return self._spread(1.0, 1.0)

    def half_width(self, level: float) -> float:
        """Return half of the interval that misses the truth with the probability `level`."""
        from scipy.special import stdtrit  # the quantile of Student's t. scipy is slow to import.

        return self._spread(*stdtrit([self.item_freedom, self.seed_freedom], level / 2))

    def p_value(self, gap: float) -> float:
        """Return the level at which the interval around `gap` just reaches 0."""
        from scipy.optimize import brentq

        if self.half_width(1.0) >= abs(gap):
            return 1.0
        if self.half_width(_SMALLEST_P) <= abs(gap):
            return _SMALLEST_P
        return math.exp(brentq(lambda x: self.half_width(math.exp(x)) - abs(gap), math.log(_SMALLEST_P), 0))

    def with_seeds(self, seeds: int) -> Self:
        """Return the uncertainty to expect on the same items with this many seeds on each side."""
        assert self.seeds > 1, "one seed says nothing of the variance between seeds"
        scale = self.seeds / seeds
        return replace(
            self,
            by_items=max(self.by_items - self.noise, 0.0) + scale * self.noise,
            noise=scale * self.noise,
            by_seeds=scale * self.by_seeds,
            seed_freedom=self.seed_freedom * (seeds - 1) / (self.seeds - 1),
            seeds=seeds,
        )

    def _spread(self, item_factor: float, seed_factor: float) -> float:
        if math.isinf(self.by_items):
            return math.inf
        beyond_noise = max(seed_factor**2 * self.by_seeds - item_factor**2 * self.noise, 0.0)
        return math.sqrt(item_factor**2 * max(self.by_items, self.noise) + beyond_noise)

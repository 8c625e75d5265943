"""The runs and test items as they might have come out instead, and the intervals that follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ambilm.stats.laws.repeats import Floats
from ambilm.stats.laws.runs import FEWEST_SCALES, Labels, Runs
from ambilm.stats.laws.scales import label_scales

CONFIDENCE = 0.95
RESAMPLES = 500
_RUNS_PER_UNKNOWN = 4  # with fewer, resampling them gives intervals that are too narrow
_SEED_OF_THE_ITEMS = 0


@dataclass(frozen=True)
class FittedValue:
    """A value from the fit, and its 95% interval. Both ends are None where the runs earn no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, sets: Sequence[Floats], with_interval: bool = True) -> Self:
        """Summarise sets of draws, with an interval that holds the interval of each.

        Each set has the fit's own value, and then each resample's.
        """
        value = float(sets[0][0])
        if not with_interval:
            return cls(value)
        low, high = interval(np.array(sets))
        return cls(value, float(low.min()), float(high.max()))

    def transformed(self, monotonic: Callable[[float], float]) -> Self:
        """Apply a function that only rises or only falls to the value and to its interval."""
        if self.low is None or self.high is None:
            return type(self)(monotonic(self.value))
        low, high = sorted((monotonic(self.low), monotonic(self.high)))
        return type(self)(monotonic(self.value), low, high)


def interval(draws: Floats) -> tuple[Floats, Floats]:
    """Return the 95% percentile interval over the last axis, which is a set of draws."""
    tail, value = (1 - CONFIDENCE) / 2, draws[..., 0]
    low = np.quantile(draws[..., 1:], tail, axis=-1, method="lower")
    high = np.quantile(draws[..., 1:], 1 - tail, axis=-1, method="higher")
    return np.minimum(low, value), np.maximum(high, value)


def resample_runs(runs: Runs, rng: np.random.Generator) -> Floats | None:
    """Count how often each resample draws each run: [resamples, runs]. A trunk's runs are drawn together.

    Returns None if the runs are too few, or if resamples often lose a size or token count that the fit needs.
    """
    trunks = runs.trunks.max() + 1
    if trunks < _RUNS_PER_UNKNOWN * runs.unknowns:
        return None
    counts = rng.multinomial(trunks, np.full(trunks, 1 / trunks), RESAMPLES)[:, runs.trunks].astype(float)

    def kept(labels: Labels) -> Labels:
        return np.array([len(np.unique(labels[row > 0])) for row in counts])

    needs = [(label_scales(axis), FEWEST_SCALES) for axis in runs.axes] + [(runs.cells, runs.unknowns)]
    if runs.fits_decay:
        needs.append((runs.data_amounts, runs.fewest_data_amounts))
    return counts if all(np.mean(kept(labels) < fewest) < 0.01 for labels, fewest in needs) else None


def resample_items(runs: Runs) -> Floats:
    """Draw how other test items would move each run's log loss: [resamples, runs].

    Each resample gives each group of items a random weight. The weights are the same for every run and every
    law, so what is hard for all objectives alike cancels in a comparison, and what favours one does not.
    """
    if runs.items is None:
        return np.zeros((RESAMPLES, len(runs)))
    rng = np.random.default_rng(_SEED_OF_THE_ITEMS)
    shares, freedom = runs.items.shares, runs.items.freedom
    weights = rng.standard_normal((RESAMPLES, shares.shape[1]))
    weights *= np.sqrt(freedom / rng.chisquare(freedom, (RESAMPLES, 1)))  # which makes them Student's t
    return np.asarray(np.clip(weights @ shares.T / runs.loss, -5, 5))

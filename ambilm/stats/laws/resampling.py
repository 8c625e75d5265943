"""The runs as they might have come out instead, and the intervals that follow from refitting them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ambilm.stats.laws.runs import FEWEST_SCALES, Runs
from ambilm.stats.laws.scales import label_scales
from ambilm.stats.laws.solver import Floats

CONFIDENCE = 0.95
RESAMPLES = 500
_RUNS_PER_UNKNOWN = 4  # with fewer, resampling them gives intervals that are too narrow


@dataclass(frozen=True)
class FittedValue:
    """A value from the fit, and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Floats) -> Self:
        """Summarise `draws`, which holds the fit's own value and then each resample's."""
        low, high = interval(draws)
        return cls(float(draws[0]), float(low), float(high))

    def transformed(self, monotonic: Callable[[float], float]) -> Self:
        """Apply a function that only rises or only falls to the value and to its interval."""
        low, high = sorted((monotonic(self.low), monotonic(self.high)))
        return type(self)(monotonic(self.value), low, high)


def interval(draws: Floats) -> tuple[Floats, Floats]:
    """Return the 95% percentile interval over the last axis, which is as in `FittedValue.of`."""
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

    def kept(labels: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.array([len(np.unique(labels[row > 0])) for row in counts])

    needs = [(label_scales(axis), FEWEST_SCALES) for axis in runs.axes] + [(runs.cells, runs.unknowns)]
    return counts if all(np.mean(kept(labels) < fewest) < 0.01 for labels, fewest in needs) else None


def redraw_noise(runs: Runs, residuals: Floats, rng: np.random.Generator) -> Floats:
    """Draw new errors in log loss for the same runs, as large as the `residuals` show: [resamples, runs].

    Few runs tell the noise's size only roughly, so each resample draws that too. For a straight line, this
    would give Student's intervals.
    """

    def draw(errors: Floats, fitted: int) -> Floats:
        variance = errors @ errors / rng.chisquare(len(errors) - fitted, (RESAMPLES, 1))
        return np.asarray(np.sqrt(variance) * rng.standard_normal((RESAMPLES, len(errors))))

    members = np.bincount(runs.trunks)
    if members.max() == 1:
        noise = draw(residuals, runs.unknowns)
    else:
        # A trunk's luck is common to its runs, and the rest is each run's own. The fit has absorbed three
        # trunks' worth of the first in E, A and alpha, and two runs' worth of the second in B and beta.
        luck = np.bincount(runs.trunks, residuals) / members
        fitted = len(luck) + runs.unknowns - FEWEST_SCALES
        enough = len(runs) >= fitted + 2  # or else all of the residuals have to stand for the runs' own
        noise = draw(residuals - luck[runs.trunks], fitted) if enough else draw(residuals, runs.unknowns)
        noise += draw(luck, FEWEST_SCALES)[:, runs.trunks]
    return np.clip(noise, -5, 5)  # Student's tails can overflow

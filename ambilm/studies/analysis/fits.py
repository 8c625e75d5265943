"""Power-law fits and confidence intervals, for the handful of points that a study has."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ambilm.stats.laws.runs import Unfit
from ambilm.stats.laws.scales import count_scales

CONFIDENCE = 0.95
_RESAMPLES = 4000
_FEWEST_SCALES = 3

_Array = NDArray[np.float64]


@dataclass(frozen=True)
class PowerLaw:
    """y = coefficient · x^exponent, with the exponent between `low` and `high`."""

    coefficient: float
    exponent: float
    low: float
    high: float
    r_squared: float
    """On logarithmic axes."""

    def __call__(self, x: ArrayLike) -> _Array:
        return self.coefficient * np.asarray(x, np.float64) ** self.exponent


def fit_power_law(x: ArrayLike, y: ArrayLike) -> PowerLaw:
    """Least squares on logarithmic axes, with a studentised residual bootstrap for the exponent.

    With few points a bootstrap is too narrow, so the interval is at least as wide as Student's t gives.
    """
    xs, ys = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if not all(np.all(np.isfinite(values) & (values > 0)) for values in (xs, ys)):
        raise Unfit("a power law needs positive values")
    if (scales := count_scales(xs)) < _FEWEST_SCALES:
        verb = "is" if scales == 1 else "are"
        raise Unfit(f"it needs {_FEWEST_SCALES} different scales, and there {verb} {scales}")
    log_x, log_y = np.log(xs), np.log(ys)
    slope, error, residuals = _regress(log_x, log_y)

    # The seed is fixed so that a report is a function of its runs.
    slopes, errors, _ = _regress(log_x, np.random.default_rng(0).choice(residuals, (_RESAMPLES, len(xs))))
    spread = errors > 1e-6 * error  # a resample that lies on a line has no t
    t = np.abs(slopes[spread] / errors[spread])
    half_width = error * max(np.quantile(t, CONFIDENCE) if t.size else 0, _student(len(xs) - 2))
    total = np.sum((log_y - log_y.mean()) ** 2)
    return PowerLaw(
        coefficient=float(np.exp(log_y.mean() - slope * log_x.mean())),
        exponent=float(slope),
        low=float(slope - half_width),
        high=float(slope + half_width),
        r_squared=float(1 - np.sum(residuals**2) / total) if total else 1.0,
    )


def mean_interval(values: ArrayLike) -> tuple[float, float | None]:
    """The mean over seeds, and the half-width of Student's interval. One seed has none."""
    sample = np.asarray(values, np.float64)
    if len(sample) < 2:
        return float(sample.mean()), None
    return float(sample.mean()), float(_student(len(sample) - 1) * sample.std(ddof=1) / np.sqrt(len(sample)))


def _student(degrees_of_freedom: int) -> float:
    return float(_t_quantile(degrees_of_freedom, (1 + CONFIDENCE) / 2))


def _regress(x: _Array, y: _Array) -> tuple[_Array, _Array, _Array]:
    """The slope, its standard error and the residuals, for each row of y: [..., points]."""
    dx, dy = x - x.mean(), y - y.mean(-1, keepdims=True)
    slope = np.asarray(dy @ dx / (dx @ dx))
    residuals = dy - slope[..., None] * dx
    return slope, np.sqrt(np.sum(residuals**2, -1) / (len(x) - 2) / (dx @ dx)), residuals


def _t_quantile(freedom: int, probability: float) -> float:
    from scipy.special import stdtrit  # slow to import, and `submit` reads this module on a login node

    return float(stdtrit(freedom, probability))

"""Two laws side by side: how much more compute one needs than the other, and where their curves cross.

A law's curve is its lowest loss at each FLOP budget: at the compute-optimal size, or for a law at one token
count, at the size that the budget pays for.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy.optimize import brentq

from ambilm.stats.laws.draws import LawDraws
from ambilm.stats.laws.law import VALUE_NAMES, ScalingLaw
from ambilm.stats.laws.resampling import FittedValue, interval
from ambilm.stats.laws.runs import Unfit
from ambilm.stats.laws.solver import Floats

_SEARCH_FACTOR = 1e4  # crossings are looked for up to this many times the largest run's FLOPs
_BUDGETS = 100  # at which the curves are compared


@dataclass(frozen=True)
class Crossing:
    """A budget at which two laws reach the same loss."""

    flops: float
    low: float | None
    high: float | None
    """The nearest budgets at which one curve is clearly lower, at 95%. None if there is none on that side
    before the next crossing or the search's end, so that the curves may not cross at all."""
    loss: float
    better_above: Literal["a", "b"]
    extrapolated: bool


@dataclass(frozen=True)
class LawComparison:
    """The law `b` against the law `a`, at one budget of `a`."""

    flops: float
    loss: float
    """The loss that `a` reaches with `flops`."""
    multiplier: FittedValue
    """The FLOPs that `b` needs for that loss, over `flops`. Infinite if it never gets there."""
    extrapolated: bool
    """Whether either reaches that loss at a size or token count outside its runs' range."""
    crossings: tuple[Crossing, ...]
    searched: tuple[float, float]
    """The budgets between which crossings were looked for."""


def compare_laws(a: ScalingLaw, b: ScalingLaw, flops: float | None = None) -> LawComparison:
    """Compare two laws of the same loss. `flops` defaults to the largest budget that both have reached."""
    if (a.fixed_tokens is None) != (b.fixed_tokens is None):
        raise Unfit("one law has a single token count and the other has several. Both need the same kind")
    if flops is None:
        flops = float(min(a.runs.flops.max(), b.runs.flops.max()))
    target, other = a.predict(flops=flops), _unpaired(b.draws)
    needed = other.flops_to_reach(a.draws.optimum(flops)[2])
    beyond = target.extrapolated or not 0 < needed[0] < np.inf or b.predict(flops=needed[0]).extrapolated
    spent = np.r_[a.runs.flops, b.runs.flops]
    searched = float(spent.min()), float(max(_SEARCH_FACTOR * spent.max(), flops))
    multiplier = FittedValue.of(needed / flops)
    return LawComparison(flops, target.loss.value, multiplier, beyond, _crossings(a, b, searched), searched)


def _unpaired(draws: LawDraws) -> LawDraws:
    """Reverse the resamples. All fits use one seed, so in their own order two fits' noise would cancel."""
    order = np.r_[0, len(draws.E) - 1 : 0 : -1]
    return replace(draws, **{name: getattr(draws, name)[order] for name in VALUE_NAMES})


def _crossings(a: ScalingLaw, b: ScalingLaw, searched: tuple[float, float]) -> tuple[Crossing, ...]:
    other, budgets = _unpaired(b.draws), np.geomspace(*searched, _BUDGETS)

    def gap(flops: float) -> Floats:
        return np.asarray(a.draws.optimum(flops)[2] - other.optimum(flops)[2])

    gaps = np.array([gap(each) for each in budgets])  # [budgets, draws]
    low, high = interval(gaps)
    clear = (low > 0) | (high < 0)
    changes = np.flatnonzero(np.diff(gaps[:, 0] > 0)) + 1
    stretches = np.split(np.arange(_BUDGETS), changes)  # within each, the same curve is the lower
    crossings = []
    for before, after in pairwise(stretches):
        flops = brentq(lambda each: gap(each)[0], budgets[before[-1]], budgets[after[0]], rtol=1e-9)
        at_a, at_b = a.predict(flops=flops), b.predict(flops=flops)
        crossings.append(
            Crossing(
                flops,
                low=max(budgets[before[clear[before]]].tolist(), default=None),
                high=min(budgets[after[clear[after]]].tolist(), default=None),
                loss=at_a.loss.value,
                better_above="b" if gaps[after[0], 0] > 0 else "a",
                extrapolated=at_a.extrapolated or at_b.extrapolated,
            )
        )
    return tuple(crossings)

"""Two laws side by side: how much more compute one needs than the other, and where their curves cross.

A law's curve is its lowest loss at each FLOP budget: at the compute-optimal size, or for a law at one token
count, at the size that the budget pays for. The two laws' draws are taken in pairs. Each pair has the same
resample of the test items, and its own luck in training.
"""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from ambilm.stats.laws.law import ScalingLaw
from ambilm.stats.laws.repeats import Corpora, Floats
from ambilm.stats.laws.resampling import FittedValue, interval
from ambilm.stats.laws.runs import Unfit

Side = Literal["a", "b"]

_SEARCH_FACTOR = 1e4  # crossings are looked for up to this many times the largest run's FLOPs
_BUDGETS = 30  # at which the curves are compared within the runs' FLOPs, and as many again beyond them


@dataclass(frozen=True)
class Crossing:
    """A budget at which two laws reach the same loss."""

    flops: float
    low: float | None
    high: float | None
    """The nearest budgets at which one curve is clearly lower, at 95%. None if there is none on that side
    before the next crossing or the search's end, so that the curves may not cross at all."""
    loss: float
    better_above: Side | None
    """The curve that is the lower from `high` on. None if there is no `high`."""
    extrapolated: bool


@dataclass(frozen=True)
class LawComparison:
    """The law `b` against the law `a`, at one budget of `a`."""

    flops: float
    loss: float
    """The loss that `a` reaches with `flops`."""
    multiplier: FittedValue
    """The FLOPs that `b` needs for that loss, over `flops`. Infinite if it never gets there."""
    leader: Side | None
    """The one that needs fewer FLOPs, if the multiplier's interval leaves out 1. That is no verdict."""
    extrapolated: bool
    """Whether either reaches that loss outside its runs' range."""
    corpora: tuple[Corpora, Corpora]
    """The data that each of the two is taken to train on."""
    crossings: tuple[Crossing, ...]
    searched: tuple[float, float]
    """The budgets between which crossings were looked for. Both laws have an interval there."""
    apart: bool
    """Whether one curve is clearly the lower at all of those budgets."""


class _Place(NamedTuple):
    """Where one budget of a law's curve lies with respect to its runs."""

    extrapolated: bool
    no_interval: str | None


def compare_laws(a: ScalingLaw, b: ScalingLaw, flops: float | None = None) -> LawComparison:
    """Compare two laws of the same loss, fitted with different streams. Raises `Unfit` without an interval.

    `flops` defaults to the largest budget at which neither law has to be extrapolated.
    """
    if (a.fixed_tokens is None) != (b.fixed_tokens is None):
        raise Unfit("one law has a single token count and the other has several. Both need the same kind")
    if a.form.rejection or b.form.rejection:
        raise Unfit(
            f"the runs of the {'first' if a.form.rejection else 'second'} do not follow the law's form"
        )
    flops = flops or _largest_budget_within(a, b)
    budget = np.array([flops])
    needed_by_fit = _flops_to_match(a, b, budget)
    if np.isinf(needed_by_fit[0]):  # b levels off short of that loss, which is a claim about its far end
        needed_by_fit[0] = _SEARCH_FACTOR * b.runs.flops.max()
    [of_a], [of_b] = _places(a, budget), _places(b, needed_by_fit)
    reason = of_a.no_interval or of_b.no_interval
    if reason:
        raise Unfit(f"at {flops:.3g} FLOPs, {reason}")

    multipliers = []
    for ours, theirs in product(a.draws_for(of_a.extrapolated), b.draws_for(of_b.extrapolated)):
        loss = ours.optimum(budget)[2]
        multipliers.append(theirs.flops_to_reach(loss)[0] / flops)
    multiplier = FittedValue.of(multipliers)
    assert multiplier.low is not None and multiplier.high is not None
    budgets, gaps = _gaps(a, b, flops)
    return LawComparison(
        flops=flops,
        loss=float(loss[0, 0]),
        multiplier=multiplier,
        leader="a" if multiplier.low > 1 else "b" if multiplier.high < 1 else None,
        extrapolated=of_a.extrapolated or of_b.extrapolated,
        corpora=(a.corpora, b.corpora),
        crossings=_crossings(a, b, budgets, gaps),
        searched=(float(budgets[0]), float(budgets[-1])) if budgets.size else (flops, flops),
        apart=bool(budgets.size and _is_clear(gaps).all()),
    )


def _flops_to_match(a: ScalingLaw, b: ScalingLaw, budgets: Floats) -> Floats:
    """Return the FLOPs with which the best fit of `b` reaches the loss that `a` has at each budget."""
    return b.draws.point.flops_to_reach(a.draws.point.optimum(budgets)[2])[:, 0]


def _places(law: ScalingLaw, budgets: Floats) -> list[_Place]:
    sizes, tokens, _ = law.draws.point.optimum(budgets)
    places = []
    for size, count, flops in zip(sizes[:, 0], tokens[:, 0], budgets, strict=True):
        beyond = law.scales_beyond(size, count, flops)
        reason = law.why_repeats_are_unknown(count) or law.form.why_no_interval(beyond)
        places.append(_Place(bool(beyond), reason))
    return places


def _largest_budget_within(a: ScalingLaw, b: ScalingLaw) -> float:
    """Find the largest budget that needs no extrapolation, or else the largest that both have reached."""
    largest = min(a.runs.flops.max(), b.runs.flops.max())
    budgets = np.geomspace(largest, a.runs.flops.min(), _BUDGETS)
    needed = np.minimum(_flops_to_match(a, b, budgets), _SEARCH_FACTOR * b.runs.flops.max())
    for flops, of_a, of_b in zip(budgets, _places(a, budgets), _places(b, needed), strict=True):
        if not of_a.extrapolated and not of_b.extrapolated:
            return float(flops)
    return float(largest)


def _gaps(a: ScalingLaw, b: ScalingLaw, flops: float) -> tuple[Floats, Floats]:
    """Return the budgets at which both curves have an interval, and a's loss less b's at those.

    The gaps are [2, budgets, draws]: first by luck alone, and then with the doubt of any extrapolation.
    """
    spent = np.r_[a.runs.flops, b.runs.flops]
    within = np.geomspace(spent.min(), spent.max(), _BUDGETS)
    beyond = np.geomspace(spent.max(), max(_SEARCH_FACTOR * spent.max(), flops), _BUDGETS)
    budgets = np.r_[within, beyond[1:]]
    of_a, of_b = _places(a, budgets), _places(b, budgets)
    kept = np.array(
        [not (one.no_interval or other.no_interval) for one, other in zip(of_a, of_b, strict=True)]
    )

    def curve(law: ScalingLaw, places: list[_Place]) -> Floats:
        far = np.array([place.extrapolated for place in places])[kept]
        losses = np.stack([law.draws.optimum(budgets[kept])[2]] * 2)
        losses[1, far] = law.far_draws.optimum(budgets[kept][far])[2]
        return losses

    return budgets[kept], curve(a, of_a) - curve(b, of_b)


def _is_clear(gaps: Floats) -> NDArray[np.bool_]:
    low, high = interval(gaps)
    return np.asarray(((low > 0) | (high < 0)).all(0))


def _crossings(a: ScalingLaw, b: ScalingLaw, budgets: Floats, gaps: Floats) -> tuple[Crossing, ...]:
    def loss(law: ScalingLaw, flops: float) -> float:
        return float(law.draws.point.optimum(np.array([flops]))[2].item())

    if not budgets.size:
        return ()
    clear = _is_clear(gaps)
    changes = np.flatnonzero(np.diff(gaps[0, :, 0] > 0)) + 1
    stretches = np.split(np.arange(len(budgets)), changes)  # within each, the same curve is the lower
    crossings = []
    for before, after in pairwise(stretches):
        ends = budgets[before[-1]], budgets[after[0]]
        flops = brentq(lambda each: loss(a, each) - loss(b, each), *ends, rtol=1e-6)
        high = min(budgets[after[clear[after]]].tolist(), default=None)
        lower_above: Side = "b" if gaps[0, after[0], 0] > 0 else "a"
        places = [*_places(a, np.array([flops])), *_places(b, np.array([flops]))]
        crossings.append(
            Crossing(
                flops,
                low=max(budgets[before[clear[before]]].tolist(), default=None),
                high=high,
                loss=loss(a, flops),
                better_above=lower_above if high else None,
                extrapolated=any(place.extrapolated for place in places),
            )
        )
    return tuple(crossings)

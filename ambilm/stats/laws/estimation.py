"""From runs to a law's values: the best fit, its resamples, and the check of its form."""

from dataclasses import dataclass, replace

import numpy as np

from ambilm.stats.laws.draws import LawDraws, TokenCost
from ambilm.stats.laws.form import FormCheck, check_form
from ambilm.stats.laws.luck import draw_luck
from ambilm.stats.laws.repeats import DECAY_BOUNDS, FASTEST_PLAUSIBLE_DECAY, PUBLISHED_DECAY, Floats
from ambilm.stats.laws.resampling import RESAMPLES, interval, resample_items, resample_runs
from ambilm.stats.laws.runs import Runs, Unfit
from ambilm.stats.laws.solver import EXPONENT_BOUNDS, Solver

_LEAST_FALL = 1e-4  # as a share of the loss, across all the sizes or all the token counts
_LEAST_SQUARES = 10.0  # a delta for Huber's loss that no error reaches


@dataclass(frozen=True, eq=False)
class Estimate:
    """A law's values. The two sets of draws have the same best fit, and the same resamples of the items."""

    within: LawDraws
    """The draws for the runs' own range, which differ by luck."""
    beyond: LawDraws
    """The draws for an extrapolation, which also differ by what the check of the form leaves open."""
    form: FormCheck


def estimate_law(runs: Runs, stream: int) -> Estimate:
    """Fit the runs and their resamples. Raises `Unfit` if they do not determine a law.

    `stream` picks the random numbers for the luck of training. They are fixed, so that a report is a function
    of its runs, and laws that are to be compared need different ones.
    """
    rng = np.random.default_rng([1, stream])
    solver, log_loss = _centred(runs)
    best = solver.best_fit(log_loss)
    [fitted], [slopes] = solver.linearised(best[None])
    lowest, highest = solver.bounds()
    slopes = slopes[(lowest < best) & (best < highest)].T  # a value at its bound cannot bend the fit
    residuals = log_loss - fitted
    luck = draw_luck(runs, residuals, slopes, rng)
    if luck is None:
        raise Unfit("it has too few runs that share no training to measure their luck. Add a size or a seed")

    # Slight repeats are fitted at the published R*, and each resample supposes another plausible one.
    decays = np.r_[PUBLISHED_DECAY, rng.uniform(DECAY_BOUNDS[0], FASTEST_PLAUSIBLE_DECAY, RESAMPLES)]
    shared = resample_items(runs) - _effect_of_other_decays(runs, best, decays[1:])
    counts = resample_runs(runs, rng)
    if counts is None:
        others = solver.refit(fitted + luck.total + shared, np.ones_like(shared))
    else:
        others = solver.refit(log_loss + luck.of_seeds + shared, counts)
    within = _uncentred(runs, np.vstack([best, others]), decays)
    _check_terms(runs, within)
    if runs.fits_decay:
        _check_decay(runs, within)

    form = check_form(runs, residuals, slopes, shared, rng)
    if form.rejection or not form.doubt.any():
        return Estimate(within, within, form)
    # Huber's loss would take the largest runs' departure for outliers, and not follow it.
    departed = solver.log_loss(others) + form.doubt
    bent = replace(solver, delta=_LEAST_SQUARES).refit(departed, np.ones_like(departed), starts=others)
    return Estimate(within, _uncentred(runs, np.vstack([best, bent]), decays), form)


def best_fit(runs: Runs) -> LawDraws:
    """Fit the runs, without resamples."""
    solver, log_loss = _centred(runs)
    return _uncentred(runs, solver.best_fit(log_loss)[None], np.array([PUBLISHED_DECAY]))


def _centred(runs: Runs) -> tuple[Solver, Floats]:
    """Return a solver for the runs, and their log losses. Both take logarithms less their means."""
    x, log_loss = np.log(runs.axes), np.log(runs.loss)
    x -= x.mean(1, keepdims=True)
    if not runs.fixed_tokens and not runs.fits_decay:
        x[1] += np.log(runs.repeats.worth(PUBLISHED_DECAY))
    return Solver(x, runs.repeats if runs.fits_decay else None), log_loss - log_loss.mean()


def _uncentred(runs: Runs, values: Floats, supposed_decays: Floats) -> LawDraws:
    """Undo the centring of the solver's `values`."""
    unit, centres = np.exp(np.log(runs.loss).mean()), np.log(runs.axes).mean(1, keepdims=True)
    coefficients, exponents = np.split(values.T[1 : 1 + 2 * len(centres)], 2)
    coefficients = unit * coefficients * np.exp(exponents * centres)
    none = np.zeros(len(values))
    return LawDraws(
        E=unit * values[:, 0],
        A=coefficients[0],
        B=none if runs.fixed_tokens else coefficients[1],
        alpha=exponents[0],
        beta=none if runs.fixed_tokens else exponents[1],
        decay=values[:, -1] if runs.fits_decay else supposed_decays,
        cost=TokenCost.of(runs),
        fixed_tokens=runs.fixed_tokens,
    )


def _effect_of_other_decays(runs: Runs, best: Floats, decays: Floats) -> Floats | float:
    """Return how much higher each run's log loss would be at each of the `decays`: [decays, runs]."""
    if runs.fixed_tokens or runs.fits_decay:
        return 0.0
    law = _uncentred(runs, best[None], np.array([PUBLISHED_DECAY]))
    published = law.loss(runs.parameters, runs.tokens * runs.repeats.worth(PUBLISHED_DECAY))
    other = law.loss(runs.parameters, runs.tokens * runs.repeats.worth(decays[:, None]))
    return np.log(other / published)


def _check_terms(runs: Runs, draws: LawDraws) -> None:
    """Raise `Unfit` unless the loss clearly falls along each axis, and as a power does."""
    terms = ("size", "alpha", draws.A, draws.alpha), ("tokens", "beta", draws.B, draws.beta)
    for axis, (what, name, coefficient, exponent) in zip(runs.axes, terms, strict=False):
        fall = coefficient * (axis.min() ** -exponent - axis.max() ** -exponent) / runs.loss.mean()
        if fall[0] < _LEAST_FALL:
            raise Unfit(f"the loss does not fall with {what}. A law needs one that does")
        if interval(fall)[0] < _LEAST_FALL:
            raise Unfit(
                f"the loss does not fall with {what} by more than its noise. "
                "It needs a wider range, or more seeds"
            )
        if not EXPONENT_BOUNDS[0] < exponent[0] < EXPONENT_BOUNDS[1]:
            shape = "drops at once and then stays level" if exponent[0] > 1 else "barely falls"
            raise Unfit(
                f"{name} is at its bound of {exponent[0]:g}: with {what}, the loss {shape}. "
                "It needs runs in a range where the loss falls steadily"
            )


def _check_decay(runs: Runs, draws: LawDraws) -> None:
    """Raise `Unfit` unless the runs bound R* from below, where it matters most."""
    if interval(draws.decay)[1] >= DECAY_BOUNDS[1]:
        raise Unfit(
            f"its runs read their data up to {runs.repeats.passes.max():.3g} times, and cannot tell what "
            f"that is worth: R* may be {1 / DECAY_BOUNDS[1]:g} or less. It needs more seeds, the same token "
            "counts on a corpus of another size, or a corpus that no run reads more than twice"
        )

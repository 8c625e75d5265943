"""L(N, D) = E + A / N^alpha + B / D^beta, for N parameters and D tokens: its fit, and what it predicts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ambilm.io.units import short
from ambilm.studies.analysis.fits import Unfit, count_scales, label_scales
from ambilm.studies.scaling import solver
from ambilm.studies.scaling.curves import Curves, TokenCost
from ambilm.studies.scaling.resampling import Estimate, redraw_noise, resample_runs
from ambilm.studies.scaling.runs import FEWEST_SCALES, Runs
from ambilm.studies.scaling.solver import EXPONENT_BOUNDS, Floats

_LEAST_FALL = 1e-4  # as a share of the loss, across all the sizes or all the token counts
_SAME_COUNT = 1.1  # the factor within which two token counts, or two budgets, are the same


@dataclass(frozen=True)
class Prediction:
    """What the user named has an interval of no width. That of the loss is for the mean over seeds."""

    parameters: Estimate
    tokens: Estimate
    flops: float
    loss: Estimate
    extrapolated: bool
    """Whether the size or the tokens lie outside the runs' range."""


@dataclass(frozen=True)
class HeldOut:
    """The mean loss of the largest size's runs, and what a fit to the other sizes predicts for them."""

    parameters: float
    observed: float
    predicted: float
    error: float
    """The mean over those runs of |predicted - observed| / observed."""


@dataclass(frozen=True, eq=False)
class ScalingLaw:
    """From runs at one token count, it is L(N) = E + A / N^alpha, and E includes the cost of that count."""

    E: Estimate
    A: Estimate
    B: Estimate | None
    alpha: Estimate
    beta: Estimate | None
    fixed_tokens: float | None
    """The one token count, if there is only one. Then B and beta are None."""
    held_out: HeldOut | None
    notes: tuple[str, ...]
    """Sentences that a reader of these values should see, such as why `held_out` is None."""
    runs: Runs
    curves: Curves

    def predict(
        self, parameters: float | None = None, tokens: float | None = None, flops: float | None = None
    ) -> Prediction:
        """The loss for two of the three, or for `flops` alone at the compute-optimal size and tokens.

        A law with `fixed_tokens` needs only `parameters` or `flops`. Raises `Unfit` for any other choice.
        """
        named = [each for each in (parameters, tokens, flops) if each is not None]
        if not all(0 < each < np.inf for each in named):
            raise Unfit("a prediction needs positive numbers")
        if len(named) == 3:
            raise Unfit("any two of size, tokens and FLOPs fix the third, so name at most two")
        cost, fixed = self.curves.cost, self.fixed_tokens
        if parameters and flops:
            tokens = flops / float(cost(parameters))
        if fixed and tokens and not _same(tokens, fixed):
            raise Unfit(f"every run has {short(fixed)} tokens, which says nothing about {short(tokens)}")
        tokens = tokens or fixed
        if tokens and flops and not parameters:
            parameters = cost.size_at(flops / tokens)
        if parameters and tokens:
            flops = flops or float(cost(parameters)) * tokens
            loss = self.curves.loss(parameters, tokens)
            sizes, counts = np.full_like(loss, parameters), np.full_like(loss, tokens)
        elif flops:
            sizes, counts, loss = self.curves.optimum(flops)
        else:
            raise Unfit(f"a prediction needs a size{'' if fixed else ' and tokens'}, or a FLOP budget")
        beyond = not self.runs.cover(sizes[0], counts[0])
        return Prediction(Estimate.of(sizes), Estimate.of(counts), flops, Estimate.of(loss), beyond)

    def isoflop_minimum(self, flops: float) -> Prediction:
        """The optimum for a budget at which several sizes were trained. Raises `Unfit` at the grid's edge.

        It comes from the law, since a parabola through the runs is biased when the grid is off centre.
        """
        grid = self.runs[_same(self.runs.flops, flops)]
        if (sizes := count_scales(grid.parameters)) < FEWEST_SCALES:
            raise Unfit(f"it needs {FEWEST_SCALES} sizes trained with {flops:.3g} FLOPs, and has {sizes}")
        labels, optimum = label_scales(grid.parameters), self.predict(flops=flops)
        best = np.argmin(np.bincount(labels, grid.loss) / np.bincount(labels))
        smallest, largest = grid.parameters.min(), grid.parameters.max()
        if best == 0 or optimum.parameters.value <= smallest:
            raise Unfit(f"the minimum is at the grid's edge. It needs a size below {short(smallest)}")
        if best == sizes - 1 or optimum.parameters.value >= largest:
            raise Unfit(f"the minimum is at the grid's edge. It needs a size above {short(largest)}")
        return optimum


def fit_law(
    parameters: ArrayLike,
    tokens: ArrayLike,
    loss: ArrayLike,
    flops: ArrayLike | None = None,
    *,
    trunks: ArrayLike | None = None,
) -> ScalingLaw:
    """Fit the law to one value of each argument for a run. Raises `Unfit`, with what the runs lack.

    Give each seed as a run of its own. Without `flops`, a token costs 6N. Runs that share part of their
    training, as budgets cut from one learning-rate plateau do, need the same label in `trunks`: they are not
    independent, and counting them so would make the intervals too narrow.
    """
    runs = Runs.of(parameters, tokens, loss, flops, trunks)
    runs.check_spread()
    runs.check_count()
    x, log_loss = _centred(runs)
    best = solver.best_fit(x, log_loss)
    rng = np.random.default_rng(0)  # fixed, so that a report is a function of its runs
    if (counts := resample_runs(runs, rng)) is not None:
        others = solver.refit(x, np.broadcast_to(log_loss, counts.shape), counts)
    else:
        fitted = np.log(solver.predicted(best[None], x)[0])
        redrawn = fitted + redraw_noise(runs, log_loss - fitted, rng)
        others = solver.refit(x, redrawn, np.ones_like(redrawn))
    curves = _curves(runs, np.vstack([best, others]))
    _check_terms(runs, curves)

    notes = _cautions(runs, curves)
    if flops is None:
        notes.append("No FLOPs were given, so a token counts as 6N.")
    try:
        held_out = _hold_out_largest(runs)
    except Unfit as reason:
        held_out = None
        notes.append(f"The largest size cannot be held out to check the fit: without it, {reason}.")
    e, a, b, alpha, beta = map(Estimate.of, (curves.E, curves.A, curves.B, curves.alpha, curves.beta))
    fixed = curves.fixed_tokens
    return ScalingLaw(
        e,
        a,
        None if fixed else b,
        alpha,
        None if fixed else beta,
        fixed,
        held_out,
        tuple(notes),
        runs,
        curves,
    )


def _same(a: Floats | float, b: float) -> NDArray[np.bool_]:
    return np.asarray(np.abs(np.log(a / b)) < np.log(_SAME_COUNT))


def _centred(runs: Runs) -> tuple[Floats, Floats]:
    """The logarithms of the axes and of the loss, less their means, as the solver takes them."""
    x, log_loss = np.log(runs.axes), np.log(runs.loss)
    return x - x.mean(1, keepdims=True), log_loss - log_loss.mean()


def _curves(runs: Runs, values: Floats) -> Curves:
    """The solver's `values`, with the centring undone."""
    unit, centres = np.exp(np.log(runs.loss).mean()), np.log(runs.axes).mean(1, keepdims=True)
    coefficients, exponents = np.split(values.T[1:], 2)
    coefficients = unit * coefficients * np.exp(exponents * centres)
    e, a, alpha, cost = unit * values[:, 0], coefficients[0], exponents[0], TokenCost.of(runs)
    if len(centres) == 2:
        return Curves(e, a, coefficients[1], alpha, exponents[1], cost, None)
    return Curves(e, a, np.zeros_like(e), alpha, np.zeros_like(e), cost, float(np.median(runs.tokens)))


def _check_terms(runs: Runs, curves: Curves) -> None:
    """Raise `Unfit` unless the loss clearly falls along each axis, and as a power does."""
    terms = ("size", "alpha", curves.A, curves.alpha), ("tokens", "beta", curves.B, curves.beta)
    for axis, (what, name, coefficient, exponent) in zip(runs.axes, terms, strict=False):
        fall = Estimate.of(
            coefficient * (axis.min() ** -exponent - axis.max() ** -exponent) / runs.loss.mean()
        )
        if fall.value < _LEAST_FALL:
            raise Unfit(f"the loss does not fall with {what}. A law needs one that does")
        if fall.low < _LEAST_FALL:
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


def _cautions(runs: Runs, curves: Curves) -> list[str]:
    notes = []
    if curves.fixed_tokens:
        notes.append(
            f"Every run has about {short(curves.fixed_tokens)} tokens, so the law holds for that count "
            "alone, and E is what an unlimited model would reach with it."
        )
    if curves.E[0] == 0:
        notes.append(
            "E is at its bound of 0: the loss does not level off yet, so far predictions may be low."
        )
    for name, exponent in (("alpha", curves.alpha), ("beta", curves.beta)):
        estimate = Estimate.of(exponent)
        if bounds := [f"{end:g}" for end in (estimate.low, estimate.high) if end in EXPONENT_BOUNDS]:
            notes.append(
                f"The interval of {name} ends at {' and '.join(bounds)} only because the search does."
            )
    off = np.abs(np.log(runs.flops / runs.tokens / curves.cost(runs.parameters))).max()
    if off > np.log(_SAME_COUNT):
        notes.append(
            f"FLOPs a token do not follow from the size: one run is off by a factor of {np.exp(off):.3g}. "
            "Figures in FLOPs are as rough."
        )
    return notes


def _hold_out_largest(runs: Runs) -> HeldOut:
    labels = label_scales(runs.parameters)
    rest, largest = runs[labels < labels.max()], runs[labels == labels.max()]
    rest.check_spread()
    if len(rest.axes) < len(runs.axes):
        raise Unfit("every run has the same token count")
    curve = _curves(rest, solver.best_fit(*_centred(rest))[None])
    predicted, observed = curve.loss(largest.parameters, largest.tokens), largest.loss
    error = np.mean(np.abs(predicted - observed) / observed)
    return HeldOut(*map(float, (largest.parameters.max(), observed.mean(), predicted.mean(), error)))

"""L(N, D) = E + A / N^alpha + B / D^beta, for N parameters and D tokens: its fit, and what it predicts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ambilm.io.units import short
from ambilm.stats.laws import solver
from ambilm.stats.laws.draws import LawDraws, TokenCost
from ambilm.stats.laws.resampling import FittedValue, redraw_noise, resample_runs
from ambilm.stats.laws.runs import FEWEST_SCALES, Runs, Unfit
from ambilm.stats.laws.scales import DISTINCT, count_scales, label_scales, same_scale
from ambilm.stats.laws.solver import EXPONENT_BOUNDS, Floats

VALUE_NAMES = ("E", "A", "B", "alpha", "beta")
_LEAST_FALL = 1e-4  # as a share of the loss, across all the sizes or all the token counts


@dataclass(frozen=True)
class Prediction:
    """A point on a law. A count that was given has no interval, and the loss is the mean over seeds."""

    parameters: FittedValue
    tokens: FittedValue
    flops: float
    loss: FittedValue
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
    """A fitted law. Runs at one token count give L(N) = E + A / N^alpha, with that count's cost in E."""

    E: FittedValue
    A: FittedValue
    B: FittedValue | None
    alpha: FittedValue
    beta: FittedValue | None
    fixed_tokens: float | None
    """The one token count, if there is only one. Then B and beta are None."""
    held_out: HeldOut | None
    notes: tuple[str, ...]
    """Sentences that a reader of these values should see, such as why `held_out` is None."""
    runs: Runs
    draws: LawDraws

    @property
    def values(self) -> dict[str, FittedValue | None]:
        """The five values of the formula, by name."""
        return {name: getattr(self, name) for name in VALUE_NAMES}

    def optimum_at_largest_budget(self) -> Prediction | None:
        """Predict the best use of the largest run's FLOPs. A law at one token count has no choice to make."""
        return None if self.fixed_tokens else self.predict(flops=float(self.runs.flops.max()))

    def predict(
        self, parameters: float | None = None, tokens: float | None = None, flops: float | None = None
    ) -> Prediction:
        """Predict the loss for two of the three, or for `flops` alone at the compute-optimal size and tokens.

        A law with `fixed_tokens` needs only `parameters` or `flops`. Raises `Unfit` for any other choice.
        """
        named = [each for each in (parameters, tokens, flops) if each is not None]
        if not all(0 < each < np.inf for each in named):
            raise Unfit("a prediction needs positive numbers")
        if len(named) == 3:
            raise Unfit("any two of size, tokens and FLOPs fix the third, so name at most two")
        cost, fixed = self.draws.cost, self.fixed_tokens
        if parameters and flops:
            tokens = flops / float(cost(parameters))
        if fixed and tokens and not same_scale(tokens, fixed):
            raise Unfit(f"every run has {short(fixed)} tokens, which says nothing about {short(tokens)}")
        tokens = tokens or fixed
        if tokens and flops and not parameters:
            parameters = cost.size_at(flops / tokens)
        if parameters and tokens:
            flops = flops or float(cost(parameters)) * tokens
            loss = self.draws.loss(parameters, tokens)
            sizes, counts = np.full_like(loss, parameters), np.full_like(loss, tokens)
        elif flops:
            sizes, counts, loss = self.draws.optimum(flops)
        else:
            raise Unfit(f"a prediction needs a size{'' if fixed else ' and tokens'}, or a FLOP budget")
        beyond = not self.runs.cover(sizes[0], counts[0])
        return Prediction(FittedValue.of(sizes), FittedValue.of(counts), flops, FittedValue.of(loss), beyond)

    def isoflop_minimum(self, flops: float) -> Prediction:
        """Predict the optimum of a budget that several sizes were trained at. Raises `Unfit` at the edge.

        It comes from the law, since a parabola through the runs is biased when the grid is off centre.
        """
        grid = self.runs[same_scale(self.runs.flops, flops)]
        sizes = count_scales(grid.parameters)
        if sizes < FEWEST_SCALES:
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
    counts = resample_runs(runs, rng)
    if counts is not None:
        others = solver.refit(x, np.broadcast_to(log_loss, counts.shape), counts)
    else:
        fitted = np.log(solver.predicted(best[None], x)[0])
        redrawn = fitted + redraw_noise(runs, log_loss - fitted, rng)
        others = solver.refit(x, redrawn, np.ones_like(redrawn))
    draws = _uncentred(runs, np.vstack([best, others]))
    _check_terms(runs, draws)

    notes = _cautions(runs, draws)
    if flops is None:
        notes.append("No FLOPs were given, so a token counts as 6N.")
    try:
        held_out = _hold_out_largest(runs)
    except Unfit as reason:
        held_out = None
        notes.append(f"The largest size cannot be held out to check the fit: without it, {reason}.")
    return ScalingLaw(
        E=FittedValue.of(draws.E),
        A=FittedValue.of(draws.A),
        B=None if draws.fixed_tokens else FittedValue.of(draws.B),
        alpha=FittedValue.of(draws.alpha),
        beta=None if draws.fixed_tokens else FittedValue.of(draws.beta),
        fixed_tokens=draws.fixed_tokens,
        held_out=held_out,
        notes=tuple(notes),
        runs=runs,
        draws=draws,
    )


def _centred(runs: Runs) -> tuple[Floats, Floats]:
    """The logarithms of the axes and of the loss, less their means, as the solver takes them."""
    x, log_loss = np.log(runs.axes), np.log(runs.loss)
    return x - x.mean(1, keepdims=True), log_loss - log_loss.mean()


def _uncentred(runs: Runs, values: Floats) -> LawDraws:
    """Undo the centring of the solver's `values`."""
    unit, centres = np.exp(np.log(runs.loss).mean()), np.log(runs.axes).mean(1, keepdims=True)
    coefficients, exponents = np.split(values.T[1:], 2)
    coefficients = unit * coefficients * np.exp(exponents * centres)
    e, a, alpha, cost = unit * values[:, 0], coefficients[0], exponents[0], TokenCost.of(runs)
    if len(centres) == 2:
        return LawDraws(e, a, coefficients[1], alpha, exponents[1], cost, None)
    return LawDraws(e, a, np.zeros_like(e), alpha, np.zeros_like(e), cost, float(np.median(runs.tokens)))


def _check_terms(runs: Runs, draws: LawDraws) -> None:
    """Raise `Unfit` unless the loss clearly falls along each axis, and as a power does."""
    terms = ("size", "alpha", draws.A, draws.alpha), ("tokens", "beta", draws.B, draws.beta)
    for axis, (what, name, coefficient, exponent) in zip(runs.axes, terms, strict=False):
        fall = FittedValue.of(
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


def _cautions(runs: Runs, draws: LawDraws) -> list[str]:
    notes = []
    if draws.fixed_tokens:
        notes.append(
            f"Every run has about {short(draws.fixed_tokens)} tokens, so the law holds for that count "
            "alone, and E is what an unlimited model would reach with it."
        )
    if draws.E[0] == 0:
        notes.append(
            "E is at its bound of 0: the loss does not level off yet, so far predictions may be low."
        )
    for name, exponent in (("alpha", draws.alpha), ("beta", draws.beta)):
        estimate = FittedValue.of(exponent)
        bounds = [f"{end:g}" for end in (estimate.low, estimate.high) if end in EXPONENT_BOUNDS]
        if bounds:
            notes.append(
                f"The interval of {name} ends at {' and '.join(bounds)} only because the search does."
            )
    off = np.abs(np.log(runs.flops / runs.tokens / draws.cost(runs.parameters))).max()
    if off > np.log(DISTINCT):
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
    curve = _uncentred(rest, solver.best_fit(*_centred(rest))[None])
    predicted, observed = curve.loss(largest.parameters, largest.tokens), largest.loss
    error = np.mean(np.abs(predicted - observed) / observed)
    return HeldOut(*map(float, (largest.parameters.max(), observed.mean(), predicted.mean(), error)))

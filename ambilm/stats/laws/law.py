"""L(N, D) = E + A / N^alpha + B / D^beta, for N parameters and D tokens: its fit, and what it predicts.

D counts a repeated token at its worth, which `repeats.py` gives. `estimation.py` finds the values, and
`form.py` decides where they earn an interval.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ambilm.io.units import short
from ambilm.stats.laws.draws import LawDraws
from ambilm.stats.laws.estimation import best_fit, estimate_law
from ambilm.stats.laws.form import FormCheck
from ambilm.stats.laws.repeats import (
    DECAY_BOUNDS,
    FASTEST_PLAUSIBLE_DECAY,
    Corpora,
    Repeats,
    Source,
    describe_data,
)
from ambilm.stats.laws.resampling import FittedValue
from ambilm.stats.laws.runs import FEWEST_SCALES, Observations, Runs, Scale, Unfit
from ambilm.stats.laws.scales import DISTINCT, count_scales, label_scales, same_scale
from ambilm.stats.laws.solver import EXPONENT_BOUNDS

VALUE_NAMES = ("E", "A", "B", "alpha", "beta", "R_star")
_MARGIN = 1.01  # the factor by which a point may lie outside the runs' range, and count as within it
_POINTS_PER_UNKNOWN = 10


@dataclass(frozen=True)
class Prediction:
    """A point on a law. A count that was given has no interval, and the loss is the mean over seeds."""

    parameters: FittedValue
    tokens: FittedValue
    flops: float
    loss: FittedValue
    corpora: Corpora
    """The data that the tokens are taken from."""
    extrapolated: bool
    """Whether the size, the tokens, the FLOPs or the passes lie outside the runs' range."""
    no_interval: str | None
    """Why nothing here has an interval, if nothing does."""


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
    """A fitted law. Runs at one token count give L(N) = E + A / N^alpha, with that count's cost in E.

    The values say how the curve goes on beyond the runs, so their intervals are those of an extrapolation.
    """

    E: FittedValue
    A: FittedValue
    B: FittedValue | None
    alpha: FittedValue
    beta: FittedValue | None
    R_star: FittedValue | None
    """The repeats after which a token is worth 1/e of a new one. None if the runs need no fit of it."""
    fixed_tokens: float | None
    """The one token count, if there is only one. Then B and beta are None."""
    held_out: HeldOut | None
    notes: tuple[str, ...]
    """Sentences that a reader of these values should see, such as why some have no interval."""
    runs: Runs
    form: FormCheck
    draws: LawDraws
    """The draws for the runs' own range."""
    far_draws: LawDraws
    """The draws for an extrapolation."""

    @property
    def values(self) -> dict[str, FittedValue | None]:
        """The values of the formula, by name."""
        return {name: getattr(self, name) for name in VALUE_NAMES}

    @property
    def corpora(self) -> Corpora:
        """The data that its predictions are for, which is like its runs' unless `on` says otherwise.

        If they read a corpus more than twice, it is that corpus. If not, it is text that is never repeated.
        """
        return self.draws.corpora

    def on(self, corpora: Corpora) -> Self:
        """Return the law that predicts for other data."""
        draws, far_draws = (replace(each, corpora=corpora) for each in (self.draws, self.far_draws))
        return replace(self, draws=draws, far_draws=far_draws)

    def on_corpus(self, unique_tokens: float | None) -> Self:
        """Return the law that predicts for a corpus of that many tokens, or with None the law as it is."""
        return self if unique_tokens is None else self.on((Source(1.0, unique_tokens),))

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
            parameters = float(cost.size_at(flops / tokens))
        if parameters and tokens:
            return self._predict_at(parameters, tokens, flops or float(cost(parameters)) * tokens)
        if flops:
            return self._predict_optimum(flops)
        raise Unfit(f"a prediction needs a size{'' if fixed else ' and tokens'}, or a FLOP budget")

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

    def scales_beyond(self, parameters: float, tokens: float, flops: float) -> set[Scale]:
        """Return the scales along which a point lies outside the runs' range."""
        point: dict[Scale, float] = {"size": parameters, "token count": tokens, "FLOP budget": flops}
        point["number of passes"] = float(Repeats.on(self.corpora, tokens).passes)
        beyond: set[Scale] = set()
        for scale, places in self.runs.scales.items():
            if not places.min() / _MARGIN <= point[scale] <= places.max() * _MARGIN:
                beyond.add(scale)
        if self.R_star:  # on a larger corpus, the same tokens are worth more than any run had
            worths = self.runs.tokens * self.runs.repeats.worth(1 / self.R_star.value)
            if np.max(self.draws.point.worth(tokens)) > worths.max() * _MARGIN:
                beyond.add("token count")
        return beyond

    def why_repeats_are_unknown(self, tokens: float) -> str | None:
        """Say why the runs do not show what so many tokens of `corpora` are worth, if they do not."""
        repeats = Repeats.on(self.corpora, tokens)
        if self.R_star or (repeats.are_slight and self.runs.repeats.are_slight):
            return None
        worths = self.runs.repeats.worth(FASTEST_PLAUSIBLE_DECAY)
        if self.fixed_tokens and same_scale(worths, float(repeats.worth(FASTEST_PLAUSIBLE_DECAY))).all():
            return None
        return (
            f"{short(tokens)} tokens are {float(repeats.passes):.3g} passes over "
            f"{describe_data(self.corpora)}, and the runs do not show what repeats are worth. That needs "
            "four token counts, with more than two passes at the largest"
        )

    def draws_for(self, extrapolated: bool) -> list[LawDraws]:
        """List the sets of draws that an interval must hold.

        An extrapolation takes both, since a bound on a value can push all the far draws to one side.
        """
        return [self.draws, self.far_draws] if extrapolated else [self.draws]

    def _predict_at(self, parameters: float, tokens: float, flops: float) -> Prediction:
        extrapolated, no_interval = self._place(parameters, tokens, flops)
        losses = [draws.loss(parameters, tokens) for draws in self.draws_for(extrapolated)]
        return Prediction(
            parameters=FittedValue(parameters, parameters, parameters),
            tokens=FittedValue(tokens, tokens, tokens),
            flops=flops,
            loss=FittedValue.of(losses, not no_interval),
            corpora=self.corpora,
            extrapolated=extrapolated,
            no_interval=no_interval,
        )

    def _predict_optimum(self, flops: float) -> Prediction:
        budget = np.array([flops])
        size, count, _ = self.draws.point.optimum(budget)
        extrapolated, no_interval = self._place(size.item(), count.item(), flops)
        optima = [draws.optimum(budget) for draws in self.draws_for(extrapolated)]
        parameters, tokens, loss = (
            FittedValue.of([each[0] for each in sets], not no_interval) for sets in zip(*optima, strict=True)
        )
        return Prediction(parameters, tokens, flops, loss, self.corpora, extrapolated, no_interval)

    def _place(self, parameters: float, tokens: float, flops: float) -> tuple[bool, str | None]:
        """Tell whether a point is an extrapolation, and why it gets no interval if it gets none."""
        unknown = self.why_repeats_are_unknown(tokens)
        if unknown:
            raise Unfit(unknown)
        beyond = self.scales_beyond(parameters, tokens, flops)
        return bool(beyond), self.form.why_no_interval(beyond)


def fit_law(observed: Observations, stream: int = 0) -> ScalingLaw:
    """Fit the law to one objective's runs, with each seed as a run. Raises `Unfit`, with what they lack.

    Laws that are to be compared need different values of `stream`, which picks their random numbers.
    """
    runs = Runs.of(observed)
    runs.check_spread()
    runs.check_count()
    estimate = estimate_law(runs, stream)
    form = estimate.form
    corpora = () if runs.repeats.are_slight else runs.largest_corpora
    draws, far = (replace(each, corpora=corpora) for each in (estimate.within, estimate.beyond))

    of_closest_curve = _describes_closest_curve(runs, form)
    in_size = of_closest_curve or not form.why_no_interval({"size"})
    in_tokens = of_closest_curve or not form.why_no_interval({"token count", "number of passes"})
    law = ScalingLaw(
        E=FittedValue.of([draws.E, far.E], in_size and in_tokens),
        A=FittedValue.of([draws.A, far.A], in_size),
        B=None if runs.fixed_tokens else FittedValue.of([draws.B, far.B], in_tokens),
        alpha=FittedValue.of([draws.alpha, far.alpha], in_size),
        beta=None if runs.fixed_tokens else FittedValue.of([draws.beta, far.beta], in_tokens),
        R_star=FittedValue.of([1 / draws.decay, 1 / far.decay], in_tokens) if runs.fits_decay else None,
        fixed_tokens=runs.fixed_tokens,
        held_out=_hold_out_largest(runs),
        notes=(),
        runs=runs,
        form=form,
        draws=draws,
        far_draws=far,
    )
    return replace(law, notes=(*_notes_on_values(law), *_notes_on_runs(law, observed)))


def _describes_closest_curve(runs: Runs, form: FormCheck) -> bool:
    """Tell whether the values of a rejected form keep intervals, as those of the curve closest to the runs.

    Resampling runs at many different points also varies where the form misses. A few points do not show that.
    """
    return bool(form.rejection and runs.cells.max() + 1 >= _POINTS_PER_UNKNOWN * runs.unknowns)


def _notes_on_values(law: ScalingLaw) -> list[str]:
    notes = []
    reason = law.form.why_no_interval(law.runs.scales.keys())
    if law.form.rejection:
        notes.append(f"The form is rejected: {law.form.rejection}.")
        if _describes_closest_curve(law.runs, law.form):
            notes.append(
                "So the values and their intervals only describe the curve that is closest to the runs."
            )
        else:
            notes.append("So nothing has an interval. A size that was tuned less well can cause that.")
    elif reason:
        notes.append(f"Some intervals are withheld, since {reason}.")
    if law.E.value == 0:
        notes.append("E is at its bound of 0: the loss does not level off within the runs.")
    searched = {"alpha": EXPONENT_BOUNDS, "beta": EXPONENT_BOUNDS}
    searched["R_star"] = (1 / DECAY_BOUNDS[1], 1 / DECAY_BOUNDS[0])
    for name, bounds in searched.items():
        fitted = law.values[name]
        ends = [f"{end:g}" for end in bounds if fitted and end in (fitted.low, fitted.high)]
        if ends:
            notes.append(f"The interval of {name} ends at {' and '.join(ends)} only because the search does.")
    return notes


def _notes_on_runs(law: ScalingLaw, observed: Observations) -> list[str]:
    runs, notes = law.runs, []
    if law.fixed_tokens:
        notes.append(
            f"Every run has about {short(law.fixed_tokens)} tokens, so the law holds for that count "
            "alone, and E is what an unlimited model would reach with it."
        )
    elif observed.corpora is None:
        notes.append("No unique tokens were given, so the runs are taken not to have repeated their data.")
    off = np.abs(np.log(runs.flops / runs.tokens / law.draws.cost(runs.parameters))).max()
    if off > np.log(DISTINCT):
        notes.append(
            f"FLOPs a token do not follow from the size: one run is off by a factor of {np.exp(off):.3g}. "
            "Figures in FLOPs are as rough."
        )
    if observed.flops is None:
        notes.append("No FLOPs were given, so a token counts as 6N.")
    return notes


def _hold_out_largest(runs: Runs) -> HeldOut | None:
    """Predict the largest size from the others. Returns None if those give no law of the same kind."""
    labels = label_scales(runs.parameters)
    rest, largest = runs[labels < labels.max()], runs[labels == labels.max()]
    try:
        rest.check_spread()
    except Unfit:
        return None
    if rest.unknowns < runs.unknowns:
        return None
    curve = best_fit(rest)
    predicted = curve.loss(largest.parameters, largest.tokens * largest.repeats.worth(curve.decay))
    error = np.mean(np.abs(predicted - largest.loss) / largest.loss)
    return HeldOut(*map(float, (largest.parameters.max(), largest.loss.mean(), predicted.mean(), error)))

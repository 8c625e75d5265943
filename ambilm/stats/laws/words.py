"""A law, its predictions and its comparisons in words, for the terminal and for the report's page alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ambilm.io.units import short
from ambilm.stats.laws.comparison import Crossing, LawComparison
from ambilm.stats.laws.law import HeldOut, Prediction, ScalingLaw
from ambilm.stats.laws.resampling import FittedValue
from ambilm.stats.laws.runs import Unfit

BRACKETS = "In brackets: 95% intervals."


def _four_digits(number: float) -> str:
    return f"{number:,.0f}" if 1e3 <= number < 1e7 else f"{number:#.4g}"


def spell(fitted: FittedValue, number: Callable[[float], str] = _four_digits) -> str:
    """Write a value with its interval, as in `0.3473 [0.3173 to 0.3729]`. A value that was given has none."""
    texts = []
    for each in (fitted.value, fitted.low, fitted.high):
        texts.append("infinity" if math.isinf(each) else number(each))
    value, low, high = texts
    return value if fitted.low == fitted.high else f"{value} [{low} to {high}]"


def formula(law: ScalingLaw) -> str:
    return "L(N) = E + A / N^alpha" if law.fixed_tokens else "L(N, D) = E + A / N^alpha + B / D^beta"


def describe_held_out(check: HeldOut) -> str:
    """Say how well a fit to the smaller sizes predicts the largest."""
    return (
        f"With the largest size ({short(check.parameters)}) held out, the fit misses its runs by "
        f"{check.error:.2%} on average: {check.predicted:#.4g} against {check.observed:#.4g}."
    )


class PredictionText(NamedTuple):
    """The parts of a prediction, for a sentence or for a row of a table."""

    heading: str
    parameters: str
    tokens: str
    score: str


def describe_prediction(
    title: str, prediction: Prediction, from_loss: Callable[[float], float] = float
) -> PredictionText:
    """Put a prediction in words. `from_loss` turns the fitted loss into the score that a reader knows."""
    return PredictionText(
        heading=f"{title} at {prediction.flops:.3g} FLOPs{_mark(prediction.extrapolated)}",
        parameters=spell(prediction.parameters, short),
        tokens=spell(prediction.tokens, short),
        score=spell(prediction.loss.transformed(from_loss)),
    )


def describe_comparison(
    a: str,
    b: str,
    comparison: LawComparison | Unfit,
    quantity: str = "loss",
    from_loss: Callable[[float], float] = float,
) -> list[str]:
    """Return sentences on how much compute `b` needs to match `a`, and on where their curves cross."""
    if isinstance(comparison, Unfit):
        return [f"Cannot compare {a} and {b}: {comparison}."]
    multiplier = comparison.multiplier
    if math.isfinite(multiplier.value):
        needs = f"needs {spell(multiplier, '{:.3g}'.format)} times as many to get there"
    elif math.isfinite(multiplier.low):
        needs = f"levels off short of that, or at best needs {multiplier.low:.3g} times as many"
    else:
        needs = "levels off short of that"
    reached = f"{a} reaches {quantity} {from_loss(comparison.loss):.4g} with {comparison.flops:.3g} FLOPs"
    sentences = [f"{reached}, and {b} {needs}{_mark(comparison.extrapolated)}."]
    if multiplier.low <= 1 <= multiplier.high:
        sentences.append("These runs cannot tell which needs fewer.")
    for crossing in comparison.crossings:
        sentences.append(_describe_crossing(crossing, a if crossing.better_above == "a" else b))
    if not comparison.crossings:
        first, last = comparison.searched
        sentences.append(f"The fitted curves do not cross between {first:.2g} and {last:.2g} FLOPs.")
    return sentences


def _describe_crossing(crossing: Crossing, better_above: str) -> str:
    mark = _mark(crossing.extrapolated)
    if crossing.low and crossing.high:
        certainty = f" [{crossing.low:.2g} to {crossing.high:.2g}]{mark}"
    else:
        certainty = f"{mark}, but within the noise they may not cross at all"
    return (
        f"The fitted curves cross at {crossing.flops:.2g} FLOPs{certainty}. Above that, {better_above} leads."
    )


def _mark(extrapolated: bool) -> str:
    return " (an extrapolation)" if extrapolated else ""

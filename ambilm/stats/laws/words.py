"""A law, its predictions and its comparisons in words, for the terminal and for the report's page alike."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ambilm.io.units import short
from ambilm.stats.laws.comparison import Crossing, LawComparison
from ambilm.stats.laws.law import HeldOut, Prediction, ScalingLaw
from ambilm.stats.laws.repeats import describe_data
from ambilm.stats.laws.resampling import FittedValue
from ambilm.stats.laws.runs import Unfit

BRACKETS = "In brackets: 95% intervals."


def _four_digits(number: float) -> str:
    return f"{number:,.0f}" if 1e3 <= number < 1e7 else f"{number:#.4g}"


def spell(fitted: FittedValue, number: Callable[[float], str] = _four_digits) -> str:
    """Write a value with its interval, as in `0.3473 [0.3173 to 0.3729]`. A value that was given has none."""

    def text(each: float) -> str:
        return "infinity" if math.isinf(each) else number(each)

    if fitted.low is None or fitted.high is None or fitted.low == fitted.high:
        return text(fitted.value)
    return f"{text(fitted.value)} [{text(fitted.low)} to {text(fitted.high)}]"


def formula(law: ScalingLaw) -> str:
    if law.fixed_tokens:
        return "L(N) = E + A / N^alpha"
    repeats = " with repeated tokens discounted by R_star" if law.R_star else ""
    return f"L(N, D) = E + A / N^alpha + B / D^beta{repeats}"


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
    """The score with its interval, or with the reason why it has none."""


def describe_prediction(
    title: str, prediction: Prediction, from_loss: Callable[[float], float] = float
) -> PredictionText:
    """Put a prediction in words. `from_loss` turns the fitted loss into the score that a reader knows."""
    score = spell(prediction.loss.transformed(from_loss))
    if prediction.no_interval:
        score += f", with no interval, since {prediction.no_interval}"
    data = describe_data(prediction.corpora)
    return PredictionText(
        heading=f"{title} at {prediction.flops:.3g} FLOPs{_mark(prediction.extrapolated)}, on {data}",
        parameters=spell(prediction.parameters, short),
        tokens=spell(prediction.tokens, short),
        score=score,
    )


def describe_comparison(
    a: str,
    b: str,
    comparison: LawComparison | Unfit,
    no_verdict: str | None,
    quantity: str = "loss",
    from_loss: Callable[[float], float] = float,
) -> list[str]:
    """Return sentences on how much compute `b` needs to match `a`, and on where their curves cross.

    `no_verdict` says why the one that leads may not be called the better, if it may not.
    """
    if isinstance(comparison, Unfit):
        return [f"Cannot compare {a} and {b}: {comparison}."]
    names = {"a": a, "b": b}
    data_of_a, data_of_b = (describe_data(corpora) for corpora in comparison.corpora)
    rival = b if data_of_a == data_of_b else f"{b}, on {data_of_b},"
    sentences = [
        f"On {data_of_a}, {a} reaches {quantity} {from_loss(comparison.loss):.4g} with "
        f"{comparison.flops:.3g} FLOPs, and {rival} {_needs(comparison.multiplier)}"
        f"{_mark(comparison.extrapolated)}."
    ]
    if comparison.leader is None:
        sentences.append("These runs cannot tell which needs fewer.")
    elif no_verdict:
        sentences.append(f"That is no verdict: {no_verdict}.")
    else:
        sentences.append(f"So {names[comparison.leader]} needs fewer.")

    for crossing in comparison.crossings:
        sentences.append(_describe_crossing(crossing, names))
    first, last = comparison.searched
    if not comparison.crossings and first < last:
        doubt = "" if comparison.apart else ", but within the noise they may"
        sentences.append(f"The fitted curves do not cross between {first:.2g} and {last:.2g} FLOPs{doubt}.")
    return sentences


def _needs(multiplier: FittedValue) -> str:
    if math.isfinite(multiplier.value):
        return f"needs {spell(multiplier, '{:.3g}'.format)} times as many to get there"
    if multiplier.low is not None and math.isfinite(multiplier.low):
        return f"levels off short of that, or at best needs {multiplier.low:.3g} times as many"
    return "levels off short of that"


def _describe_crossing(crossing: Crossing, names: Mapping[str, str]) -> str:
    where, mark = f"The fitted curves cross at {crossing.flops:.2g} FLOPs", _mark(crossing.extrapolated)
    if not (crossing.low and crossing.high and crossing.better_above):
        return f"{where}{mark}, but within the noise they may not cross at all."
    return (
        f"{where} [{crossing.low:.2g} to {crossing.high:.2g}]{mark}. Above that, "
        f"{names[crossing.better_above]} leads, which is no verdict: only runs at such a budget can give one."
    )


def _mark(extrapolated: bool) -> str:
    return " (an extrapolation)" if extrapolated else ""

"""Each objective's scaling law under one column. The page, laws.csv and MLflow all show these."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ambilm.stats.laws.comparison import LawComparison
from ambilm.stats.laws.law import Prediction, ScalingLaw
from ambilm.stats.laws.law_set import Observations, fit_laws
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.report.columns import Column
from ambilm.studies.report.means import SeedMean
from ambilm.studies.report.scores import Score, group_by


@dataclass(frozen=True)
class ColumnLaws:
    """The laws of one column's loss. Each mapping is by objective, and an `Unfit` in it is a refusal."""

    column: Column
    laws: Mapping[str, ScalingLaw]
    refused: Mapping[str, str]
    comparisons: Mapping[tuple[str, str], LawComparison | Unfit]
    predictions: Mapping[str, Prediction | Unfit]
    """What each law gives for the study's `predict`."""
    optima: Mapping[str, Mapping[float, Prediction | Unfit]]
    """The size that each law finds best at each of the study's `budgets`."""


def fit_column(column: Column, means: Sequence[SeedMean], target: Mapping[str, float]) -> ColumnLaws:
    """Fit a law for each objective to its runs that are clear of the baseline. `target` is `predict`."""
    at_baseline = {score.run.name for mean in means if mean.at_baseline for score in mean.scores}
    observed = {}
    refused = {}
    left_out = {}
    for objective, scores in group_by(column.scores, lambda score: score.run.law).items():
        usable = [each for each in scores if each.run.name not in at_baseline and math.isfinite(each.value)]
        left_out[objective] = len(scores) - len(usable)
        if usable:
            observed[objective] = _observations(column, usable)
        else:
            refused[objective] = "it needs runs that are clear of the baseline, with finite scores"

    fitted = fit_laws(observed, target.get("flops"))
    for objective, reason in fitted.refused.items():
        count = left_out[objective]
        refused[objective] = f"{reason} ({count} runs are at the baseline or not finite)" if count else reason

    budgets = sorted({score.run.budget for score in column.scores if score.run.budget})
    predictions = {name: _predict(law, target) for name, law in fitted.laws.items() if target}
    optima = {name: {flops: _optimum(law, flops) for flops in budgets} for name, law in fitted.laws.items()}
    return ColumnLaws(column, fitted.laws, refused, fitted.comparisons, predictions, optima)


def law_numbers(law: ScalingLaw) -> dict[str, float | None]:
    """Return a law's numbers under the names that laws.csv and MLflow give them."""
    numbers: dict[str, float | None] = {"runs": len(law.runs)}
    for name, fitted in law.values.items():
        numbers[name] = fitted.value if fitted else None
        numbers[f"{name}_low"] = fitted.low if fitted else None
        numbers[f"{name}_high"] = fitted.high if fitted else None
    numbers["held_out_error"] = law.held_out.error if law.held_out else None
    return numbers


def law_metrics(every: Sequence[ColumnLaws]) -> Iterator[tuple[str, float]]:
    """Yield the laws as named numbers for MLflow, such as `perplexity/nxtuni/alpha`."""
    for found in every:
        for objective, law in found.laws.items():
            for name, number in law_numbers(law).items():
                if number is not None:
                    yield f"{found.column.slug}/{objective}/{name}", number


def _observations(column: Column, scores: Sequence[Score]) -> Observations:
    # The runs of a size and seed may share a plateau, and start from the same weights and rows anyway.
    trunks = list(dict.fromkeys((score.run.size, score.run.seed) for score in scores))
    return Observations(
        parameters=[score.amounts.parameters for score in scores],
        tokens=[score.amounts.tokens for score in scores],
        loss=[column.to_loss(score.value) for score in scores],
        flops=[score.amounts.flops for score in scores],
        trunks=[trunks.index((score.run.size, score.run.seed)) for score in scores],
    )


def _predict(law: ScalingLaw, target: Mapping[str, float]) -> Prediction | Unfit:
    try:
        return law.predict(**target)
    except Unfit as reason:
        return reason


def _optimum(law: ScalingLaw, flops: float) -> Prediction | Unfit:
    try:
        return law.isoflop_minimum(flops)
    except Unfit as reason:
        return reason

"""A column's means as curves against size or compute, for the report's figures and for MLflow alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ambilm.studies.report.columns import Column
from ambilm.studies.report.means import SeedMean
from ambilm.studies.report.scores import Axis, group_by

# The first six are Okabe and Ito's, for the colour-blind.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#7F3C8D", "#8C564B", "#7F7F7F")
CONTROL_COLOUR = "#333333"


@dataclass(frozen=True)
class Curve:
    """One objective's line in one chart."""

    objective: str
    budget: float | None
    """The budget that all its points share, in a study with `budgets`. A curve against FLOPs has none."""
    points: Sequence[SeedMean]
    """The means, in rising order along the chart's axis."""


def curves_of(column: Column, means: Sequence[SeedMean], axis: Axis) -> list[Curve]:
    """Make each objective's curve, or with budgets one for each. Against FLOPs, a budget is its best size."""
    if axis == "flops":
        points = [mean for mean in means if not mean.run.budget] + best_sizes(column, means)
        groups = group_by(points, lambda mean: (mean.run.objective, 0.0))
    else:
        groups = group_by(means, lambda mean: (mean.run.objective, mean.run.budget or 0.0))
    curves = []
    for (objective, budget), own in groups.items():
        curves.append(Curve(objective, budget or None, sorted(own, key=lambda mean: mean.at(axis))))
    return curves


def best_sizes(column: Column, means: Sequence[SeedMean]) -> list[SeedMean]:
    """Pick each objective's best size at each budget, by its mean."""
    budgeted = [mean for mean in means if mean.run.budget]
    chosen = []
    for sizes in group_by(budgeted, lambda mean: (mean.run.objective, mean.run.budget)).values():
        best = best_of(column, sizes)
        if best:
            chosen.append(best)
    return chosen


def best_of(column: Column, means: Sequence[SeedMean]) -> SeedMean | None:
    """Pick the best mean. Several have no best if nothing says which way is better."""
    if len(means) > 1 and column.higher_is_better is None:
        return None
    return best_first(column, means)[0]


def best_first(column: Column, means: Sequence[SeedMean]) -> list[SeedMean]:
    """Sort the means from the best to the worst. Equal ones keep their order."""
    return sorted(means, key=lambda mean: mean.value, reverse=bool(column.higher_is_better))


def colour_of(objective: str, objectives: Sequence[str]) -> str:
    """Return the colour that an objective has in every figure and in MLflow."""
    return _COLOURS[objectives.index(objective) % len(_COLOURS)]

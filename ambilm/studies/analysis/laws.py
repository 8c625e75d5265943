"""The scaling law of each objective under each column, what it predicts, and how two of them compare."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

from ambilm.stats.laws.comparison import LawComparison, compare_laws
from ambilm.stats.laws.law import Prediction, ScalingLaw, fit_law
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.analysis.results import AT_BASELINE, AXES, Column
from ambilm.studies.analysis.scores import Score
from ambilm.studies.cells import Cell
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Laws:
    """Of `column.fitted`. Each mapping is by objective, and a string in it is the reason for a refusal."""

    column: Column
    laws: Mapping[str, ScalingLaw]
    refused: Mapping[str, str]
    predictions: Mapping[str, Prediction | str] = field(default_factory=dict)
    """For the study's `predict`."""
    optima: Mapping[str, Mapping[float, Prediction | str]] = field(default_factory=dict)
    """For each of the study's `budgets`."""
    comparisons: Mapping[tuple[str, str], LawComparison] = field(default_factory=dict)


def laws_of(study: Study, column: Column, at_baseline: Collection[Score]) -> Laws:
    cells, laws, refused = {cell.name: cell for cell in study.cells}, {}, {}
    for objective in dict.fromkeys(_law_of(cells[score.run]) for score in column.scores):
        every = [score for score in column.scores if _law_of(cells[score.run]) == objective]
        own = [score for score in every if score not in at_baseline and math.isfinite(score.value)]
        try:
            if not own:
                raise Unfit(f"{AT_BASELINE}, with finite scores")
            parameters, tokens, flops = ([getattr(score, axis) for score in own] for axis in AXES)
            loss = [column.to_fitted(score.value) for score in own]
            # A size and seed's runs may share a plateau, and start from the same weights and rows anyway.
            trunks = [f"{score.size} {score.seed}" for score in own]
            laws[objective] = fit_law(parameters, tokens, loss, flops, trunks=trunks)
        except Unfit as reason:
            left_out = f" ({len(every) - len(own)} runs are at the baseline or not finite)"
            refused[objective] = f"{reason}{left_out if 0 < len(own) < len(every) else ''}"
    target = study.config.predict.model_dump(exclude_none=True) if study.config.predict else {}
    comparisons = {}
    for a, b in combinations(laws, 2):
        with suppress(Unfit):  # one has a single token count, and the other several
            comparisons[a, b] = compare_laws(laws[a], laws[b], target.get("flops"))
    return Laws(
        column,
        laws,
        refused,
        {name: _or_reason(law.predict, **target) for name, law in laws.items() if target},
        {
            name: {
                flops: _or_reason(law.isoflop_minimum, flops=flops) for flops in sorted(study.config.budgets)
            }
            for name, law in laws.items()
            if study.config.budgets
        },
        comparisons,
    )


def _law_of(cell: Cell) -> str:
    """An ending that changes only the budget is one more point of its trunk's law."""
    if cell.trunk and cell.is_ending:
        rest = [each.config.model_dump(include={"objective", "optimizer"}) for each in (cell, cell.trunk)]
        if rest[0] == rest[1] and not cell.competes:
            return cell.trunk.objective
    return cell.objective


def _or_reason(predict: Callable[..., Prediction], **named: float) -> Prediction | str:
    try:
        return predict(**named)
    except Unfit as reason:
        return str(reason)

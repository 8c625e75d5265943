"""All that a report says, worked out from a study's folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ambilm.studies.analysis.exclusion import Exclusion
from ambilm.studies.analysis.laws import Laws, laws_of
from ambilm.studies.analysis.results import Column, Fit, arrange, arrange_along, fit_columns
from ambilm.studies.analysis.scores import Score, read_scores
from ambilm.studies.analysis.spending import Spending, spending
from ambilm.studies.analysis.verdicts import Contest, contests, frontier, scores_at_baseline
from ambilm.studies.planning.workload import unequal_repeats
from ambilm.studies.study import Study
from ambilm.studies.tuning.cautions import tuning_warnings


@dataclass(frozen=True)
class Findings:
    scores: Sequence[Score]
    columns: Sequence[Column]
    along: Sequence[Column]
    """With the scores along training."""
    contests: list[Contest]
    frontier: list[Contest]
    """With `budgets` and several sizes: each budget's, with every objective at its best size."""
    fits: Sequence[Fit]
    """Plain power laws."""
    laws: Sequence[Laws]
    """For each column with scores, in a study of several scales."""
    spent: Sequence[Spending]
    cautions: Sequence[str]

    @classmethod
    def of(cls, study: Study, exclusion: Exclusion | None = None) -> Self:
        scores, spent = read_scores(study), spending(study)
        if exclusion:
            scores = exclusion.apply(scores)
        held = contests(study, columns := arrange(study, scores))
        stuck, scaled = scores_at_baseline(held), len({cell.scale for cell in study.cells}) > 1
        laws = [laws_of(study, column, stuck) for column in columns if column.scores and scaled]
        best_sizes = frontier(held) if len(study.config.sizes) > 1 else []
        repeats = unequal_repeats((each.size, each.objective, each.passes) for each in spent)
        cautions = [*(exclusion.notes if exclusion else ()), *repeats, *tuning_warnings(study)]
        along, fits = arrange_along(study, scores), fit_columns(columns, stuck)
        return cls(scores, columns, along, held, best_sizes, fits, laws, spent, cautions)

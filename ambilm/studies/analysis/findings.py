"""All that a report says, worked out from a study's folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ambilm.studies.analysis.laws import Laws, laws_of
from ambilm.studies.analysis.results import (
    Column,
    Fit,
    Score,
    arrange,
    arrange_along,
    fit_columns,
    read_scores,
)
from ambilm.studies.analysis.spending import Spending, spending
from ambilm.studies.analysis.verdicts import Contest, clear_of_baseline, contests
from ambilm.studies.planning.workload import unequal_repeats
from ambilm.studies.study import Study
from ambilm.studies.tuning.cautions import tuning_warnings


@dataclass(frozen=True)
class Findings:
    scores: Sequence[Score]
    columns: Sequence[Column]
    along: Sequence[Column]
    """With the scores along training."""
    contests: Sequence[Contest]
    fits: Sequence[Fit]
    """Plain power laws."""
    laws: Sequence[Laws]
    """For each column with scores, in a study of several scales."""
    spent: Sequence[Spending]
    cautions: Sequence[str]

    @classmethod
    def of(cls, study: Study) -> Self:
        scores, spent = read_scores(study), spending(study)
        held = contests(columns := arrange(study, scores))
        usable = [clear_of_baseline(column, held) for column in columns]
        scaled = len({cell.scale for cell in study.cells}) > 1
        laws = [
            laws_of(study, a, b.scores) for a, b in zip(columns, usable, strict=True) if a.scores and scaled
        ]
        repeats = unequal_repeats((each.size, each.objective, each.passes) for each in spent)
        cautions = [*repeats, *tuning_warnings(study)]
        return cls(
            scores, columns, arrange_along(study, scores), held, fit_columns(usable), laws, spent, cautions
        )

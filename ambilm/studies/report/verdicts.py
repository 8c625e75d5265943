"""Who wins: the objectives of one column and scale in order, and the paired test of every two.

`Ranking` holds the rules of a verdict. The terminal, the page, LaTeX and the CSV files only ask it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import overload

from ambilm.stats.items import ItemScores
from ambilm.stats.paired import Difference, compare_objectives
from ambilm.studies.report.columns import Column
from ambilm.studies.report.curves import best_first, best_sizes
from ambilm.studies.report.means import SeedMean, read_items, why_unpaired
from ambilm.studies.report.scores import Scale, Score, ScoreTable, group_by


@dataclass(frozen=True)
class Ranking:
    """The objectives that compete at one scale, under one column."""

    column: Column
    scale: Scale
    means: Mapping[str, SeedMean]
    """Each objective's mean, the best first."""
    differences: Mapping[tuple[str, str], Difference]
    """The paired test of each two objectives, of which the first has the better mean."""
    unpaired: str | None
    """Why there are no `differences`, although there are several objectives."""
    missing: Sequence[str]
    """A clause for each objective that lacks a finite score in some seed."""

    @property
    def leader(self) -> str | None:
        """The objective with the best mean among those that are clear of the baseline."""
        return next((name for name, mean in self.means.items() if not mean.at_baseline), None)

    @property
    def rivals(self) -> list[str]:
        """The objectives that the leader has not been shown to beat."""
        leader = self.leader
        beaten = {b for (a, b), each in self.differences.items() if a == leader and each.verdict == "a"}
        return [name for name in self.means if name != leader and name not in beaten]

    @property
    def winner(self) -> str | None:
        """The leader, if it beats every other objective and none is missing."""
        earned = bool(self.differences) and not self.rivals and not self.missing
        return self.leader if earned else None


def rank_each_scale(
    table: ScoreTable, column: Column, means: Sequence[SeedMean], scored_runs: set[str]
) -> list[Ranking]:
    """Rank the objectives at each scale that has any. `scored_runs` have a score of the evaluation."""
    competing = [mean for mean in means if mean.run.competes]
    rankings = []
    for scale, of_scale in group_by(competing, lambda mean: mean.run.scale).items():
        rankings.append(_rank(column, scale, of_scale, _missing(table, column, scale, scored_runs)))
    return rankings


def rank_each_budget(
    table: ScoreTable, column: Column, means: Sequence[SeedMean], scored_runs: set[str]
) -> list[Ranking]:
    """Rank the objectives at each budget, with every one at its own best size."""
    best = best_sizes(column, [mean for mean in means if mean.run.competes])
    rankings = []
    for budget, of_budget in group_by(best, lambda mean: mean.run.budget).items():
        missing = []
        for scale in table.scales:
            if scale.budget == budget:
                missing += [f"at {scale}, {clause}" for clause in _missing(table, column, scale, scored_runs)]
        rankings.append(_rank(column, Scale(None, budget), of_budget, missing))
    return rankings


def _missing(table: ScoreTable, column: Column, scale: Scale, scored_runs: set[str]) -> list[str]:
    due = [run for run in table.runs if run.scale == scale and run.competes]
    due = [run for run in due if run.name in column.evaluation.runs]
    clauses = []
    for objective, seeds in group_by(due, lambda run: run.objective).items():
        lacking = sum(run.name not in scored_runs for run in seeds)
        if lacking and len(seeds) > 1:
            clauses.append(f"{objective} has no score in {lacking} of {len(seeds)} seeds")
        elif lacking:
            clauses.append(f"{objective} has no score")
    of_scale = [score for score in column.scores if score.run.scale == scale]
    for objective, scores in group_by(of_scale, lambda score: score.run.objective).items():
        if not SeedMean(scores).is_finite:
            clauses.append(f"{objective} has a score that is not finite")
    return clauses


def _rank(column: Column, scale: Scale, means: Sequence[SeedMean], missing: Sequence[str]) -> Ranking:
    ranked = {mean.run.objective: mean for mean in best_first(column, means)}
    if len(ranked) == 1:
        return Ranking(column, scale, ranked, {}, None, missing)
    unpaired = next((mean.unpaired for mean in ranked.values() if mean.unpaired), None)
    unpaired = unpaired or why_unpaired([mean.scores[0] for mean in ranked.values()])
    if unpaired:
        return Ranking(column, scale, ranked, {}, unpaired, missing)

    items = {objective: _ItemsOnDisk(mean.scores) for objective, mean in ranked.items()}
    differences = compare_objectives(items, higher_is_better=bool(column.higher_is_better))
    for (a, b), difference in differences.items():
        better = b if difference.verdict == "b" else a
        if ranked[better].at_baseline:
            differences[a, b] = replace(difference, verdict="undecided")
    return Ranking(column, scale, ranked, differences, None, missing)


class _ItemsOnDisk(Sequence[ItemScores]):
    """The item scores of some seeds, each read when it is asked for, so that few are in memory at once."""

    def __init__(self, scores: Sequence[Score]) -> None:
        self._scores = scores

    def __len__(self) -> int:
        return len(self._scores)

    @overload
    def __getitem__(self, index: int) -> ItemScores: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[ItemScores]: ...
    def __getitem__(self, index: int | slice) -> ItemScores | Sequence[ItemScores]:
        if isinstance(index, slice):
            return _ItemsOnDisk(self._scores[index])
        return read_items(self._scores[index])

"""All that a report concludes from a table of scores: its means, its verdicts and its laws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ambilm.studies.report.columns import (
    Column,
    columns_along_training,
    final_columns,
    require_direction,
    require_shown_metrics,
)
from ambilm.studies.report.laws import ColumnLaws, fit_column
from ambilm.studies.report.means import SeedMean, seed_means, with_interval
from ambilm.studies.report.obstacles import Rules
from ambilm.studies.report.scores import Scale, ScoreTable
from ambilm.studies.report.trend import Lead, leads_along
from ambilm.studies.report.verdicts import Ranking, decide, rank_each_budget, rank_each_scale


@dataclass(frozen=True)
class Findings:
    """What every output of a report is written from. It holds no item scores."""

    table: ScoreTable
    columns: Sequence[Column]
    """The columns of the scores at the end of training."""
    along: Sequence[Column]
    """The columns that have scores along training."""
    means: Mapping[Column, Sequence[SeedMean]]
    """The means of each of those columns, with their intervals."""
    leads: Mapping[Column, Sequence[Lead]]
    """For each column along training, the paired lead of the objective that ends best over each other."""
    by_scale: Sequence[Ranking]
    by_budget: Sequence[Ranking]
    """The rankings with every objective at its best size, in a study with `budgets` and several sizes."""
    laws: Sequence[ColumnLaws]
    """The laws of each column that has scores, in a study of several scales."""

    @property
    def rankings(self) -> list[Ranking]:
        return [*self.by_budget, *self.by_scale]

    def winner(self, column: Column, scale: Scale) -> str | None:
        """Return the objective that wins a column at one scale, if any does."""
        for ranking in self.by_scale:
            if ranking.column is column and ranking.scale == scale:
                return ranking.winner
        return None

    @property
    def intervals_over(self) -> str:
        """What the 95% intervals cover."""
        if len({run.seed for run in self.table.runs}) == 1:
            is_finetuned = any(score.result.kind == "finetuned" for score in self.table.scores)
            return "items and any fine-tuning seeds" if is_finetuned else "items"
        if any(mean.unpaired for means in self.means.values() for mean in means):
            return "seeds and items (without item scores: over seeds, or with one seed over items)"
        return "seeds and items"


def analyse(table: ScoreTable, target: Mapping[str, float]) -> Findings:
    """Work out the findings. `target` has the counts that the laws are to predict the score at, if any."""
    require_shown_metrics(table)
    columns = final_columns(table)
    along = columns_along_training(table)
    means = {}
    for column in (*columns, *along):
        require_direction(column)
        means[column] = [with_interval(mean) for mean in seed_means(column)]
    leads = {column: leads_along(column, means[column]) for column in along}

    rankings = _rank(table, columns, along, means)
    by_scale = [ranking for ranking in rankings if ranking.scale.size is not None]
    by_budget = [ranking for ranking in rankings if ranking.scale.size is None]
    laws = []
    for column in columns:
        if column.scores and len(table.scales) > 1:
            laws.append(fit_column(column, means[column], target, rankings))
    return Findings(table, columns, along, means, leads, by_scale, by_budget, laws)


def _rank(
    table: ScoreTable,
    columns: Sequence[Column],
    along: Sequence[Column],
    means: Mapping[Column, Sequence[SeedMean]],
) -> list[Ranking]:
    """Rank the objectives under every column, and decide all the verdicts together."""
    several_sizes = len({run.size for run in table.runs}) > 1
    means_along = {(column.measure, column.information): means[column] for column in along}
    rankings: list[Ranking] = []
    for column in columns:
        # A run that is in another column of the evaluation has a score of another kind, and is not missing.
        siblings = [each for each in columns if each.evaluation == column.evaluation]
        scored_runs = {score.run.name for each in siblings for score in each.scores}
        rules = Rules(table, column, means_along.get((column.measure, column.information), []))
        rankings += rank_each_scale(rules, means[column], scored_runs)
        if several_sizes:
            rankings += rank_each_budget(rules, means[column], scored_runs)
    return decide(rankings)

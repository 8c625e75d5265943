"""A study's scores, sorted into columns whose scores may be compared with one another."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ambilm.errors import UserError, suggest
from ambilm.studies.report.scores import EvaluationLabel, Score, ScoreTable, group_by

INEXACT = {
    "bound": "a bound",
    "given_length": "the likelihood given the length",
    "pseudo": "pseudo-likelihood",
    "within_word": "within-word pseudo-likelihood",
}
"""The kinds of likelihood that get columns of their own, since none compares with a left-to-right one."""


@dataclass(frozen=True, eq=False)
class Column:
    """One metric of one evaluation, for the runs whose scores are of one kind and had equal information."""

    evaluation: EvaluationLabel
    metric: str
    """Empty for an evaluation that has no result yet."""
    inexact: str
    """A key of `INEXACT` for the scores that rest on one, and otherwise empty."""
    scores: tuple[Score, ...]
    qualifier: str = ""
    """The information that its models had, where another column has this metric with other information."""

    @property
    def information(self) -> tuple[str, ...]:
        """What all its models were given beyond the whole questions, or short of them."""
        return self.scores[0].result.information if self.scores else ()

    @property
    def measure(self) -> tuple[str, str, str]:
        """What it measures, whatever the models' information and whether or not along training."""
        return self.evaluation.name, self.metric, self.inexact

    @property
    def title(self) -> str:
        metric = self.metric.replace("_", " ")
        if self._unnamed_kind:
            metric += f", by {INEXACT[self.inexact]}"
        if self.qualifier:
            metric += f", {self.qualifier}"
        if self._is_named_after_metric:  # `perplexity: perplexity` would say it twice
            return metric
        return f"{self.evaluation.name}: {metric}" if metric else self.evaluation.name

    @property
    def short_title(self) -> str:
        """The name of the column's charts in MLflow, where a slash would start another group of charts."""
        evaluation = "" if self._is_named_after_metric else self.evaluation.name
        parts = filter(None, (evaluation, self._unnamed_kind, self.metric, self.qualifier))
        return " ".join(parts).replace("/", " ")

    @property
    def slug(self) -> str:
        """The name of the column's files, and of its laws in MLflow."""
        parts = filter(None, (self.evaluation.name, self._unnamed_kind, self.metric, self.qualifier))
        return re.sub(r"[^\w.-]", "_", "-".join(dict.fromkeys(parts)))

    @property
    def higher_is_better(self) -> bool | None:
        """The direction that all the scores agree on, or None if they do not say or do not agree."""
        directions = {score.measured.higher_is_better for score in self.scores}
        return directions.pop() if len(directions) == 1 else None

    @property
    def is_perplexity(self) -> bool:
        """Whether the metric is the exponential of a loss, so that its logarithm is fitted and drawn."""
        return any(score.measured.log_scale for score in self.scores)

    @property
    def loss_name(self) -> str:
        """The quantity that a law is fitted to, which falls towards zero as models improve."""
        if self.is_perplexity:
            return f"ln {self.metric}"
        return f"1 − {self.metric}" if self.higher_is_better else self.metric

    def to_loss(self, value: float) -> float:
        if self.is_perplexity:
            return math.log(value)
        return 1 - value if self.higher_is_better else value

    def from_loss(self, loss: float) -> float:
        if self.is_perplexity:
            return math.exp(loss) if loss < _LARGEST_LOG else math.inf
        return 1 - loss if self.higher_is_better else loss

    @property
    def _unnamed_kind(self) -> str:
        """The inexact kind, unless the metric's name says it already."""
        return "" if self.inexact in self.metric else self.inexact

    @property
    def _is_named_after_metric(self) -> bool:
        return self.evaluation.name == _plain_metric(self.metric)


_LARGEST_LOG = 709.0  # of a float. The end of an extrapolated interval can lie beyond it.


def final_columns(table: ScoreTable) -> list[Column]:
    """Make the columns of the scores at the end of training. An evaluation with none gets an empty one."""
    columns = []
    for evaluation in table.evaluations:
        if evaluation.share == 1:
            scores = [score for score in table.scores if score.evaluation.name == evaluation.name]
            columns += _columns(evaluation, scores) or [Column(evaluation, "", "", ())]
    return columns


def columns_along_training(table: ScoreTable) -> list[Column]:
    """Make columns that have the earlier scores too, for the evaluations that have any."""
    columns = []
    for evaluation in table.evaluations:
        scores = [score for score in table.scores if score.evaluation.base == evaluation.name]
        for column in _columns(evaluation, scores):
            if any(score.evaluation.share < 1 for score in column.scores):
                columns.append(column)
    return columns


def require_shown_metrics(table: ScoreTable) -> None:
    """Refuse a `show` that names a metric which none of its evaluation's results has."""
    for evaluation, scores in group_by(table.scores, lambda score: score.evaluation).items():
        metrics = {score.metric for score in scores}
        for wanted in evaluation.shown if evaluation.share == 1 else ():
            if _plain_metric(wanted) not in map(_plain_metric, metrics):
                advice = suggest(wanted, metrics)
                raise UserError(
                    f"The evaluation '{evaluation.name}' has no metric '{wanted}' to show. {advice}"
                )


def require_direction(column: Column) -> None:
    """Refuse a column that cannot be ranked, since its scores do not agree on which way is better."""
    directions = {score.measured.higher_is_better for score in column.scores}
    subject = f"'{column.metric}' in the evaluation '{column.evaluation.name}'"
    if None in directions:
        raise UserError(
            f"Nothing says whether a higher {subject} is better. `show` another metric, or give the task a "
            "`higher_is_better` and the evaluation a new label."
        )
    if len(directions) > 1:
        raise UserError(
            f"The stored results disagree on whether a higher {subject} is better. Give the evaluation a new "
            "label, and submit again."
        )


def _columns(evaluation: EvaluationLabel, scores: Sequence[Score]) -> list[Column]:
    """Make a column of each shown metric, kind and information, with the exact kinds first."""
    groups = group_by(_shown(scores, evaluation.shown), lambda score: (_inexact_kind(score), score.metric))
    columns = []
    for (kind, metric), group in groups.items():
        by_information = group_by(group, lambda score: score.result.information)
        for information, alike in by_information.items():
            qualifier = " and ".join(information) if len(by_information) > 1 else ""
            columns.append(Column(evaluation, metric, kind, tuple(alike), qualifier))
    return sorted(columns, key=lambda column: (column.inexact, column.qualifier))


def _inexact_kind(score: Score) -> str:
    """Accuracies of every kind share a column, since they answer the same questions."""
    return score.result.kind if score.result.kind in INEXACT and not score.measured.is_accuracy else ""


def _shown(scores: Sequence[Score], wanted: Sequence[str]) -> list[Score]:
    """Pick the scores of the `wanted` metrics, or if there are none each result's headline."""
    if not wanted:
        return [score for score in scores if score.metric == score.result.headline]
    shown = []
    for metric in dict.fromkeys(map(_plain_metric, wanted)):
        shown += [score for score in scores if _plain_metric(score.metric) == metric]
    return shown


def _plain_metric(metric: str) -> str:
    """Turn `pseudo_perplexity` and `perplexity_bound` into `perplexity`, so that `show` finds every kind."""
    return re.sub(r"(within_word_)?pseudo_|_(bound|given_length)$", "", metric)

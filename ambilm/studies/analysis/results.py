"""A study's scores, arranged as the columns of a table and the curves of a figure."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, TypeVar, get_args

from ambilm.errors import UserError, suggest
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.analysis.fits import PowerLaw, fit_power_law
from ambilm.studies.analysis.scores import Score
from ambilm.studies.evaluations import Entry
from ambilm.studies.study import Study

_Item = TypeVar("_Item")
Axis = Literal["parameters", "tokens", "flops"]
AXES: tuple[Axis, ...] = get_args(Axis)
AT_BASELINE = "it needs runs that are clear of the baseline"
# These kinds get columns of their own, since none compares with a left-to-right likelihood. Both of
# diffusion's are for a text whose length is given.
INEXACT = {
    "bound": "a bound",
    "given_length": "the likelihood given the length",
    "pseudo": "pseudo-likelihood",
    "within_word": "within-word pseudo-likelihood",
}


@dataclass(frozen=True)
class Column:
    """Scores that may be compared with one another."""

    evaluation: str
    metric: str
    inexact: str
    """A key of `INEXACT` for the scores that rest on one, and otherwise empty."""
    scores: tuple[Score, ...]

    @property
    def title(self) -> str:
        metric = self.metric.replace("_", " ")
        if self.inexact not in self.metric:
            metric += f", by {INEXACT[self.inexact]}"
        if self.evaluation == plain_metric(self.metric):  # `perplexity: perplexity` would say it twice
            return metric
        return f"{self.evaluation}: {metric}" if metric else self.evaluation

    @property
    def slug(self) -> str:
        """A name for its files and its MLflow metrics."""
        parts = (self.evaluation, "" if self.inexact in self.metric else self.inexact, self.metric)
        return re.sub(r"[^\w.-]", "_", "-".join(dict.fromkeys(filter(None, parts))))

    @property
    def is_perplexity(self) -> bool:
        """Whether the metric is the exponential of a loss, so that its logarithm is fitted and drawn."""
        return any(score.log_scale for score in self.scores)

    @property
    def lower_is_better(self) -> bool:
        return any(not score.higher_is_better for score in self.scores)

    @property
    def fitted(self) -> str:
        """The quantity that a power law is fitted to: one that falls towards zero as models improve."""
        if self.is_perplexity:
            return f"ln {self.metric}"
        return self.metric if self.lower_is_better else f"1 − {self.metric}"

    def to_fitted(self, value: float) -> float:
        if self.is_perplexity:
            return math.log(value)
        return value if self.lower_is_better else 1 - value

    def from_fitted(self, value: float) -> float:
        if self.is_perplexity:
            return math.exp(value)
        return value if self.lower_is_better else 1 - value


@dataclass(frozen=True)
class Fit:
    column: Column
    objective: str
    axis: Axis
    points: int
    law: PowerLaw | None
    refusal: str | None


def arrange(study: Study, scores: Sequence[Score], *, split_accuracies: bool = False) -> list[Column]:
    """A column for each shown metric and kind. An evaluation with no result gets one for its failures."""
    columns = []
    for label in study.config.evaluations:
        own = [score for score in scores if score.evaluation == label]
        columns += _columns(study.evaluations[label], own, split_accuracies) or [Column(label, "", "", ())]
    return columns


def arrange_along(study: Study, scores: Sequence[Score]) -> list[Column]:
    """For the evaluations with an `at`: columns that have the earlier scores too."""
    return [
        column
        for entry in study.evaluations.values()
        if entry.at
        for column in _columns(
            entry, [s for s in scores if study.evaluations[s.evaluation].base == entry.label]
        )
        if any(score.share < 1 for score in column.scores)
    ]


def _columns(entry: Entry, scores: Sequence[Score], split_accuracies: bool = False) -> list[Column]:
    """Unless they are split, accuracies of any kind share one, since they answer the same questions."""
    groups: dict[tuple[str, str], list[Score]] = {}
    for score in _shown(scores, entry.shown, entry.label):
        apart = split_accuracies or not score.result.metrics[score.metric].is_accuracy
        inexact = score.kind if score.kind in INEXACT and apart else ""
        groups.setdefault((inexact, score.metric), []).append(score)
    for group in groups.values():
        _require_direction(group)
    exact_first = sorted(groups.items(), key=lambda group: group[0][0])
    return [Column(entry.label, metric, inexact, tuple(group)) for (inexact, metric), group in exact_first]


def _require_direction(scores: Sequence[Score]) -> None:
    """A column is ranked, so its scores must agree on which way is better."""
    directions = {score.higher_is_better for score in scores}
    subject = f"'{scores[0].metric}' in the evaluation '{scores[0].evaluation}'"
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


def fit_columns(columns: Sequence[Column], at_baseline: Collection[Score]) -> list[Fit]:
    """A power law for each column, objective and axis, or the reason why there is none."""
    fits = []
    for column in columns:
        for objective, every in group_by(column.scores, "objective").items():
            scores = [score for score in every if score not in at_baseline]
            y = [column.to_fitted(score.value) for score in scores]
            for axis in AXES:
                try:
                    if not scores:
                        raise Unfit(AT_BASELINE)
                    law, refusal = fit_power_law([getattr(score, axis) for score in scores], y), None
                except Unfit as error:
                    law, refusal = None, str(error)
                fits.append(Fit(column, objective, axis, len(scores), law, refusal))
    return fits


def group_by(items: Iterable[_Item], name: str) -> dict[Any, list[_Item]]:
    """By the value of an attribute, in order of first appearance."""
    groups: dict[Any, list[_Item]] = {}
    for item in items:
        groups.setdefault(getattr(item, name), []).append(item)
    return groups


def _shown(scores: Sequence[Score], wanted: Sequence[str], label: str) -> Iterator[Score]:
    """The scores of the `wanted` metrics, or if there are none each run's headline."""
    for metric in wanted if scores else ():
        if not (
            matching := [score for score in scores if plain_metric(score.metric) == plain_metric(metric)]
        ):
            advice = suggest(metric, {score.metric for score in scores})
            raise UserError(f"The evaluation '{label}' has no metric '{metric}' to show. {advice}")
        yield from matching
    if not wanted:
        yield from (next(group) for _, group in groupby(scores, lambda score: (score.run, score.evaluation)))


def plain_metric(metric: str) -> str:
    """`perplexity` for `pseudo_perplexity` and `perplexity_bound`, so that `show` finds every kind."""
    return re.sub(r"(within_word_)?pseudo_|_(bound|given_length)$", "", metric)

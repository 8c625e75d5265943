"""A study's evaluation results, arranged as the columns of a table and the curves of a figure."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, TypeVar, get_args

from ambilm.errors import UserError, suggest
from ambilm.evaluation.item_scores import KEY
from ambilm.evaluation.results import stored_baseline
from ambilm.io.progress import say
from ambilm.models.parameters import count_parameters
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.studies.analysis.fits import PowerLaw, Unfit, fit_power_law
from ambilm.studies.cells import Cell
from ambilm.studies.evaluations import Entry
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.checks import refuse_changes
from ambilm.studies.outcomes import outcomes
from ambilm.studies.study import Study

_Item = TypeVar("_Item")
Axis = Literal["parameters", "tokens", "flops"]
AXES: tuple[Axis, ...] = get_args(Axis)
AT_BASELINE = "it needs runs that are clear of the baseline"
# These kinds get columns of their own, since neither compares with an exact likelihood. Diffusion's bound
# is for a text whose length is given.
INEXACT = {"bound": "a bound", "pseudo": "pseudo-likelihood"}


@dataclass(frozen=True)
class Score:
    """One metric of one run's evaluation. An ending's tokens and FLOPs include its trunk's."""

    run: str
    size: str
    objective: str
    seed: int
    parameters: int
    tokens: int
    flops: int
    evaluation: str
    kind: str
    metric: str
    value: float
    stderr: float | None
    higher_is_better: bool | None
    """None if the result does not say."""
    log_scale: bool
    scale: str
    """Its size, and any budget."""
    budget: float | None
    share: float
    """Of the run's budget that had been spent."""
    result: dict[str, Any] = field(repr=False, compare=False)

    @property
    def baseline(self) -> float | None:
        """What a model that ignores the context gets on the same items."""
        return found[0] if (found := stored_baseline(self.result, self.metric)) else None

    @property
    def baseline_name(self) -> str | None:
        return found[1] if (found := stored_baseline(self.result, self.metric)) else None

    @property
    def has_items(self) -> bool:
        return self.metric in self.result.get(KEY, {}).get("metrics", ())


@dataclass(frozen=True)
class Column:
    """Scores that may be compared with one another."""

    evaluation: str
    metric: str
    inexact: str
    """`bound` or `pseudo` for the scores that rest on one, and otherwise empty."""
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


def read_scores(study: Study) -> list[Score]:
    """Every metric of every finished evaluation, with each one's headline first."""
    scores, finished = list[Score](), outcomes(study)
    checked: dict[str, set[bool]] = {}
    corpora: dict[object, tuple[str, list[str]]] = {}  # by the study's sources, a run and what it read
    for cell in study.cells:
        if not (outcome := finished.get(cell.name)):
            continue
        refuse_changes(study, cell, TRAIN)
        final = outcome.record
        if (
            final.data
            and (first := corpora.setdefault(cell.config.data.sources, (cell.name, final.data)))[1]
            != final.data
        ):
            raise UserError(
                f"{first[0]} and {cell.name} were trained on different preparations of one corpus."
            )
        for label in (*outcome.stale, *outcome.results):
            refuse_changes(study, cell, label)
        for label, reason in outcome.stale.items():
            raise UserError(
                f"The evaluation '{label}' of {cell.name} is stale: {reason}. Submit the study again."
            )
        for label, result in outcome.results.items():
            checked.setdefault(label, set()).add("provenance" in result)
        for label, result in sorted(outcome.results.items()):
            scores += _scores_in(result, cell, study.evaluations[label], final)
    for label in (label for label, kinds in checked.items() if len(kinds) > 1):
        say(
            f"warning: some results of '{label}' are from a release that kept no provenance, so they may "
            "not compare with the rest. Remove those, and submit again."
        )
    return scores


def _scores_in(result: dict[str, Any], cell: Cell, entry: Entry, final: CheckpointRecord) -> Iterator[Score]:
    spent = cell.run.line_at(result["step"]) if entry.share < 1 else final.counters.model_dump()
    if not spent:
        raise UserError(f"{cell.run.metrics_file} has no line for step {result['step']}. Restore it.")
    numbers, parameters = result["metrics"], count_parameters(final.spec)
    names = [name for name in numbers if not name.endswith("_stderr")]
    declared = result if "higher_is_better" in result else _directions_of_old_result(names)
    for name in names:
        yield Score(
            run=cell.name,
            size=cell.size,
            objective=cell.objective,
            seed=cell.seed,
            parameters=parameters,
            tokens=spent["tokens"],
            flops=spent["flops"],
            evaluation=entry.label,
            kind=result.get("kind", "none"),
            metric=name,
            value=math.nan if numbers[name] is None else numbers[name],
            stderr=numbers.get(f"{name}_stderr"),
            higher_is_better=declared["higher_is_better"].get(name),
            log_scale=name in declared["log_scale"],
            scale=cell.scale,
            budget=cell.budget,
            share=entry.share,
            result=result,
        )


def _directions_of_old_result(names: Sequence[str]) -> dict[str, Any]:
    """`higher_is_better` and `log_scale` for a result of the first release, which stored neither.

    That release had only its own metrics and lm-eval's, of which these are the ones that should be low.
    """
    lower = re.compile("perplexity|bits_per|loss|rmse|brier|(^|/)ter$")
    return {
        "higher_is_better": {name: not lower.search(name) for name in names},
        "log_scale": [name for name in names if "perplexity" in name],
    }


def arrange(study: Study, scores: Sequence[Score]) -> list[Column]:
    """A column for each shown metric and kind. An evaluation with no result gets one for its failures."""
    columns = []
    for label in study.config.evaluations:
        found = _columns(study.evaluations[label], [score for score in scores if score.evaluation == label])
        columns += found or [Column(label, "", "", ())]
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


def _columns(entry: Entry, scores: Sequence[Score]) -> list[Column]:
    """Accuracies of any kind share one, since they answer the same questions."""
    groups: dict[tuple[str, str], list[Score]] = {}
    for score in _shown(scores, entry.shown, entry.label):
        inexact = score.kind if score.kind in INEXACT and not is_accuracy(score.result, score.metric) else ""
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


def is_accuracy(result: Mapping[str, Any], metric: str) -> bool:
    """Whether it judges answers, so that it compares however they were scored. Old results go by its name."""
    if stored := result.get(KEY, {}).get("metrics", {}).get(metric):
        return bool(stored["accuracy"])
    return bool(
        re.fullmatch(r"(.*/)?(acc|acc_norm|acc_bytes|acc_mutual_info|accuracy|exact_match|f1|mcc)", metric)
    )


def plain_metric(metric: str) -> str:
    """`perplexity` for `pseudo_perplexity` and `perplexity_bound`, so that `show` finds all three."""
    return metric.replace("pseudo_", "").removesuffix("_bound")

"""The table of a study's scores. The page, MLflow, the CSV files and `results()` all read this one.

The table holds only the results' headers. Item scores stay on disk until `Score.item_scores` is called.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar, get_args

from ambilm.records.result import Result, StoredMetric
from ambilm.stats.items import Array, ItemScores
from ambilm.stats.laws.repeats import Corpora, describe_unique_tokens
from ambilm.studies.config import budget_label
from ambilm.studies.design import Cost, Obstacle, Side

Axis = Literal["parameters", "tokens", "flops"]
AXES: tuple[Axis, ...] = get_args(Axis)

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Scale(NamedTuple):
    """What the runs that are compared with one another share: a size, and any budget in FLOPs."""

    size: str | None
    """None where every objective is taken at its own best size."""
    budget: float | None

    def __str__(self) -> str:
        if not self.budget:
            return self.size or ""
        flops = f"{budget_label(self.budget)} FLOPs"
        return f"{self.size} ({flops})" if self.size else flops


@dataclass(frozen=True)
class RunLabel:
    """A run's place in its study's grid."""

    name: str
    size: str
    objective: str
    seed: int
    budget: float | None
    """The run's entry of the study's `budgets`."""
    competes: bool
    """False for an ending with a budget of its own, which is shown and not compared."""
    law: str
    """The objective whose scaling law the run is a point of: its own, or else its trunk's."""
    earlier_rules: bool = False
    """Whether it began under release 0.1.0."""
    superseded: bool = False
    """Whether that gave it other settings than it would get today."""
    inherits_tuning: bool = False
    """Whether it took settings from another size's trials, with no rule to carry them."""
    tuned_to_edge: tuple[str, ...] = ()
    """The tuned keys whose best value may lie beyond those that its trials tried."""

    @property
    def side(self) -> Side:
        return Side(self.size, self.objective, self.budget)

    @property
    def scale(self) -> Scale:
        return Scale(self.size, self.budget)


@dataclass(frozen=True)
class EvaluationLabel:
    """One of a study's evaluations, at one point of training."""

    name: str
    base: str
    """The name of the same evaluation at the end of training."""
    share: float
    """The share of a run's budget that has been spent at that point."""
    shown: tuple[str, ...]
    """The metrics that are ranked and drawn. Empty means each result's headline."""
    runs: frozenset[str]
    """The names of the runs that it applies to."""


@dataclass(frozen=True)
class Amounts:
    """The size of a scored model and what its training had spent. An ending's includes its trunk's."""

    parameters: int
    tokens: int
    flops: int
    corpora: Corpora | None = ()
    """The data that the tokens were taken from. None if that can no longer be read."""


@dataclass(frozen=True)
class Score:
    """One metric of one run's evaluation."""

    run: RunLabel
    evaluation: EvaluationLabel
    amounts: Amounts
    metric: str
    measured: StoredMetric
    result: Result = field(repr=False, compare=False)
    dropped_items: Array | None = field(default=None, repr=False, compare=False)
    """The indices of the result's items that `measured` leaves out, since the corpus holds them."""
    stuck: bool = False
    """Whether the run was stuck at the unigram loss when it was scored."""
    needs_control: bool = False
    """Whether a model that has learnt nothing could score above the baseline."""
    control: "Score | None" = field(default=None, repr=False, compare=False)
    """That model's score, once it has one. Its run's `objective` says what it is, such as `untrained`."""

    @property
    def value(self) -> float:
        return self.measured.value

    def at(self, axis: Axis) -> int:
        """Return the model's parameters, or the tokens or FLOPs that it had spent."""
        amount: int = getattr(self.amounts, axis)
        return amount

    def item_scores(self) -> ItemScores | None:
        """Read the item scores behind the value from disk, if the result has any."""
        items = self.result.item_scores(self.metric)
        if items is None or self.dropped_items is None:
            return items
        return items.without(self.dropped_items)

    def as_row(self) -> dict[str, object]:
        """Return the score as scores.csv and `results()` have it."""
        baseline = self.measured.baseline
        return {
            **run_fields(self.run),
            "share": self.evaluation.share,
            "parameters": self.amounts.parameters,
            "tokens": self.amounts.tokens,
            "flops": self.amounts.flops,
            "unique_tokens": describe_unique_tokens(self.amounts.corpora or ()),
            "evaluation": self.evaluation.name,
            "kind": self.result.kind,
            "metric": self.metric,
            "value": self.value,
            "stderr": self.measured.stderr,
            "baseline": baseline.value if baseline else None,
            "higher_is_better": self.measured.higher_is_better,
            "control": self.control.value if self.control else None,
            "information": "; ".join(self.result.information),
            "stuck": self.stuck,
            "outdated": self.result.outdated is not None,
        }


@dataclass(frozen=True)
class ScoreTable:
    """Every run and evaluation that a study asks for, and the scores that stand so far. It has no trials."""

    runs: Sequence[RunLabel]
    evaluations: Sequence[EvaluationLabel]
    scores: Sequence[Score]
    """The scores of one result follow one another, with its headline first."""
    design_obstacles: Callable[[Side, Side], Sequence[Obstacle]] = lambda first, second: ()
    """Lists what in the study's design keeps two sides from a verdict."""
    costs: Mapping[str, Cost] = field(default_factory=dict)
    """What each finished run took to train, by its name."""

    @property
    def objectives(self) -> list[str]:
        """The objectives' labels in the study's order, with each ending after its trunk."""
        return list(dict.fromkeys(run.objective for run in self.runs))

    @property
    def scales(self) -> list[Scale]:
        return list(dict.fromkeys(run.scale for run in self.runs))


def scores_in(
    result: Result, run: RunLabel, evaluation: EvaluationLabel, amounts: Amounts, stuck: bool = False
) -> list[Score]:
    """Make a row of each of a result's metrics."""
    metrics = result.metrics.items()
    return [Score(run, evaluation, amounts, name, metric, result, stuck=stuck) for name, metric in metrics]


def with_control(scores: Sequence[Score], of_control: Sequence[Score]) -> list[Score]:
    """Set beside each of one result's `scores` the same metric of its control, which may have none yet."""
    usable = {score.metric: score for score in of_control if not score.result.why_no_verdict}
    return [replace(score, needs_control=True, control=usable.get(score.metric)) for score in scores]


def run_fields(run: RunLabel) -> dict[str, object]:
    """Return the fields of a row that say which run it is about."""
    return {
        "run": run.name,
        "size": run.size,
        "objective": run.objective,
        "seed": run.seed,
        "budget": run.budget,
    }


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Group the items by their key, in the order in which the keys first appear."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups

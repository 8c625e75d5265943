"""The trials of one objective at one size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.runs.config import RunConfig, TrainConfig
from ambilm.runs.presets import undotted
from ambilm.studies.config import Layer, TuneConfig
from ambilm.studies.evaluations import Entry
from ambilm.studies.tuning.grid import (
    TRIAL,
    Grid,
    Point,
    beyond_edges,
    changes_the_task,
    label_of,
    points_of,
    settings_at,
)

Budget = tuple[str, float]
"""A unit and an amount, as in `TrainConfig.budget`."""


@dataclass(frozen=True, kw_only=True)
class Search:
    """The trials that choose some settings for one objective at one size."""

    objective: str
    size: str
    tune: TuneConfig
    merge: Callable[[Sequence[Layer]], RunConfig]
    layers: Sequence[Layer]
    """The objective's settings at that size, with the trials' budget and seed."""
    grid: Grid
    by: Entry | None
    """The evaluation that chooses. None if the validation loss does."""
    reference: str
    """The objective whose FLOPs the trials match, in a study that matches FLOPs."""
    reference_layers: Sequence[Layer]
    given_by: Mapping[str, str] = field(default_factory=dict)
    """The keys that are the same in all its trials, each with the label of the search that chooses it."""
    given: Point = field(default_factory=dict)
    """The values of those keys, as far as they have been chosen."""
    suffix: str = ""
    """What sets its trials' names apart from those that release 0.1.0 ran."""
    only: Collection[str] | None = None
    """For a search of release 0.1.0 that no new run may use, the names of the trials that had begun."""

    @property
    def base(self) -> RunConfig:
        """The config that its trials share."""
        return self.merge(self.layers)

    @property
    def is_ready(self) -> bool:
        """Whether the searches before it have chosen, so that its trials can start."""
        return self.given.keys() == self.given_by.keys()

    def config_at(self, point: Point) -> RunConfig:
        return self.merge([*self.layers, *undotted(settings_at(self.given | point, self.base))])

    def open_edges(self, best: Point, tried: Sequence[Point]) -> dict[str, Any]:
        """Find the next value beyond each edge at which `best` lies, unless that is no valid setting."""
        further = {}
        for key, value in beyond_edges(best, tried).items():
            with suppress(UserError):
                self.config_at(best | {key: value})
                further[key] = value
        return further

    @property
    def measure(self) -> str | None:
        """What chooses among its trials, and how that scores them. None stands for the validation loss."""
        if self.by is None:
            return None
        way = self.by.config.scored_as(self.base.objective.abilities())
        return f"{self.by.method} (scored {way})" if way else self.by.method

    def trial_name(self, point: Point) -> str:
        return f"{TRIAL}{self.size}-{self.objective}-{label_of(point)}{self.suffix}"

    def may_try(self, point: Point) -> bool:
        return self.only is None or self.trial_name(point) in self.only

    def first_points(self) -> list[Point]:
        """List the values that it tries before its grid is widened."""
        return [point for point in points_of(self.grid) if self.may_try(point)]

    def identity(self) -> dict[str, Any]:
        """Describe what a recorded choice must have been made with. Input files may move."""
        by = None
        if self.by:
            settings, files = self.by.config.settings(), self.by.config.input_files
            by = {"method": self.by.method, "show": list(self.by.shown[:1])}
            by |= {key: Path(value).name if key in files else value for key, value in settings.items()}
        grid = {key: list(values) for key, values in self.grid.items()}
        identity = {"size": self.size, "share": self.tune.share, "widen": self.tune.widen}
        return identity | {"search": grid, "by": by, "given": self.given or None}

    def with_effort(self, had: Budget, would_have: Budget) -> "Search":
        """Give its trials the budget that another search's `had`, where those now `would_have` another."""

        def scaled(layers: Sequence[Layer]) -> list[Layer]:
            unit, amount = self.merge(layers).train.budget
            if unit == would_have[0]:  # in proportion, since another batch takes other steps
                unit, amount = had[0], max(round(amount / would_have[1] * had[1]), 1)
            return [*layers, {"train": {unit: amount}}]

        if had == would_have:
            return self
        return replace(self, layers=scaled(self.layers), reference_layers=scaled(self.reference_layers))

    def with_usable_measure(self) -> "Search":
        """Have the validation loss choose, if the objective cannot give the evaluation that `by` names."""
        configs = [self.config_at(point) for point in points_of(self.grid)]
        refusal = None
        if self.by:
            refusals = [self.by.config.refusal(config.objective.abilities()) for config in configs]
            refusal = next(filter(None, refusals), None)
            if refusal is None:
                return self
        for key in filter(changes_the_task, self.grid):
            fix = "Give tune.by an evaluation, such as infill."
            if self.by:
                fix = f"Nor can '{self.by.label}', which tune.by names: {refusal}"
            raise NoMeasure(f"{key} changes the task, so the validation loss cannot choose it. {fix}")
        return replace(self, by=None)


class NoMeasure(UserError):
    """Nothing that an objective can be scored on would compare its trials."""


def trial_settings(train: TrainConfig, share: float, seed: int) -> list[Layer]:
    """Make the layers that turn a run, whose `train` section this is, into a trial."""
    unit, amount = train.budget
    rows = train.validate_rows or TrainConfig.model_fields["validate_rows"].default
    budget = max(round(share * amount), 1)
    short = {unit: budget, "seed": seed, "validate_rows": rows, "validate_on": "validation"}
    return [{"train": short}, {"checkpoint": {"milestones": []}}]

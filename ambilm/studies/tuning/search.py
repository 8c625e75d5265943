"""What a study's `tune` asks of each objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix, suggest
from ambilm.runs.config import RunConfig, TrainConfig
from ambilm.runs.presets import undotted
from ambilm.settings import flatten
from ambilm.studies.config import TRIAL_SEED, Layer, StudyConfig, TuneConfig
from ambilm.studies.evaluations import Entry
from ambilm.studies.layers import Layers
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.fairness import choosing_entry
from ambilm.studies.tuning.grid import Grid, Point, changes_the_task, grid_for, points_of, settings_at


@dataclass(frozen=True)
class Search:
    """The trials that one objective is to run."""

    tune: TuneConfig
    merge: Callable[[Sequence[Layer]], RunConfig]
    layers: Sequence[Layer]
    """The objective's settings at the trials' size."""
    base: RunConfig
    """The config that those make, with the trials' budget."""
    grid: Grid
    by: Entry | None
    """None if its own validation loss decides."""

    def config_at(self, point: Point) -> RunConfig:
        return self.merge([*self.layers, *undotted(settings_at(point, self.base))])

    def identity(self) -> dict[str, Any]:
        """Describe what a recorded choice must have been made with. Input files may move."""
        by = None
        if self.by:
            settings, files = self.by.config.settings(), self.by.config.input_files
            by = {"method": self.by.method, "show": list(self.by.shown[:1])}
            by |= {key: Path(value).name if key in files else value for key, value in settings.items()}
        grid = {key: list(values) for key, values in self.grid.items()}
        return self.tune.model_dump(include={"size", "share", "widen"}) | {"search": grid, "by": by}


def searches_of(study: StudyConfig, layers: Layers) -> dict[str, Search]:
    """Make each objective's search. An objective with nothing to try is left out."""
    assert study.tune
    tune, by = study.tune, choosing_entry(study)
    every = {}
    for objective in study.objectives:
        with error_prefix(f"In the trials of {objective}"):
            every[objective] = _search_of(objective, study, tune, layers, by)
    searches = {objective: search for objective, search in every.items() if search.grid}
    for key in tune.search:
        if not any(key in search.grid for search in searches.values()):
            known = flatten(next(iter(every.values())).base.model_dump(mode="json"))
            advice = suggest(key, known) if key not in known else "Remove it."
            if key.startswith("optimizer.") and "optimizer.name" in tune.search:
                advice = "Name the optimizer that has it under `set`."
            raise UserError(f"tune.search has {key}, which no objective both uses and leaves open. {advice}")
    if by and not any(search.by for search in searches.values()):
        raise UserError(
            f"No objective can give the evaluation '{by.label}', which tune.by names. Remove that."
        )
    return searches


def with_effort_of(searches: Mapping[str, Search], choices: Mapping[str, Choice]) -> dict[str, Search]:
    """Give the trials of every objective the budget and the seed that those of the first choice had."""
    if not choices:
        return dict(searches)
    first = next(iter(choices))
    before, now = TrainConfig.parse(choices[first].config["train"]), searches[first].base.train
    if (before.budget, before.seed) == (now.budget, now.seed):
        return dict(searches)
    alike = {}
    for objective, search in searches.items():
        unit, amount = search.base.train.budget
        if unit == now.budget[0]:  # in proportion, since another batch takes other steps
            unit, amount = before.budget[0], max(round(amount / now.budget[1] * before.budget[1]), 1)
        layers = [*search.layers, {"train": {unit: amount, "seed": before.seed}}]
        alike[objective] = replace(search, layers=layers, base=search.merge(layers))
    return alike


def _search_of(
    objective: str, study: StudyConfig, tune: TuneConfig, layers: Layers, by: Entry | None
) -> Search:
    budget = max(study.budgets, default=None)
    own = [*layers.of(str(tune.size), objective, budget), {"train": {"seed": TRIAL_SEED}}]
    short = _trial_settings(layers.merge(own).train, tune.share, TRIAL_SEED)
    own += [{"train": short}, {"checkpoint": {"milestones": []}}]
    base = layers.merge(own)
    grid = grid_for(tune.search, base, layers.written_by_user(study.objectives[objective]))
    search = Search(tune, layers.merge, own, base, grid, by)
    configs = [search.config_at(point) for point in points_of(grid)]
    refusals = [by.config.refusal(config.objective.abilities()) for config in configs] if by else []
    return search if by and not any(refusals) else _without_by(search, refusals)


def _trial_settings(train: TrainConfig, share: float, seed: int) -> dict[str, Any]:
    unit, amount = train.budget
    rows = train.validate_rows or TrainConfig.model_fields["validate_rows"].default
    budget = max(round(share * amount), 1)
    return {unit: budget, "seed": seed, "validate_rows": rows, "validate_on": "validation"}


def _without_by(search: Search, refusals: Sequence[str | None]) -> Search:
    """Have the validation loss choose, for an objective that cannot give the evaluation."""
    for key in filter(changes_the_task, search.grid):
        fix = "Give tune.by an evaluation, such as infill."
        if search.by:
            fix = f"Nor can '{search.by.label}', which tune.by names: {next(filter(None, refusals))}"
        raise UserError(f"{key} changes the task, so the validation loss cannot choose it. {fix}")
    return replace(search, by=None)

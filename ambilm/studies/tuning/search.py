"""What a study's `tune` asks of each objective."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix, suggest
from ambilm.runs.config import RunConfig, TrainConfig
from ambilm.runs.presets import load_config, undotted
from ambilm.settings import flatten, read_yaml
from ambilm.studies.config import Layer, StudyConfig, TuneConfig
from ambilm.studies.evaluations import Entry
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.fairness import choosing_entry
from ambilm.studies.tuning.grid import Grid, Point, changes_the_task, grid_for, points_of, settings_at


@dataclass(frozen=True)
class Search:
    """One objective's."""

    tune: TuneConfig
    layers: Sequence[Layer]
    """Its settings at the trials' size."""
    base: RunConfig
    """What those make, with the trials' budget."""
    grid: Grid
    by: Entry | None
    """None if its own validation loss decides."""

    def config_at(self, point: Point) -> RunConfig:
        return load_config(*self.layers, *undotted(settings_at(point, self.base)))

    def identity(self) -> dict[str, Any]:
        """What a recorded choice must have been made with. Input files may move."""
        by = None
        if self.by:
            settings, files = self.by.config.settings(), self.by.config.input_files
            by = {"method": self.by.method, "show": list(self.by.shown[:1])}
            by |= {key: Path(value).name if key in files else value for key, value in settings.items()}
        grid = {key: list(values) for key, values in self.grid.items()}
        return self.tune.model_dump(include={"size", "share", "widen"}) | {"search": grid, "by": by}


def searches_of(study: StudyConfig, layers: Mapping[str, Sequence[Layer]]) -> dict[str, Search]:
    """`layers` has each objective's settings at the trials' size. One with nothing to try is left out."""
    assert study.tune
    tune, by, searches = study.tune, choosing_entry(study), {}
    for objective, own in layers.items():
        with error_prefix(f"In the trials of {objective}"):
            own = [*own, {"train": _trial_settings(load_config(*own).train, tune.share, study.seeds[0])}]
            own += [{"checkpoint": {"milestones": []}}]
            base = load_config(*own)
            written = list(_written(study.objectives[objective]))
            search = Search(tune, own, base, grid_for(tune.search, base, written), by)
            configs = list(map(search.config_at, points_of(search.grid)))
            refusals = (
                [by.config.refusal(each.objective.abilities()) for each in configs] if by else ["unset"]
            )
            if configs:
                searches[objective] = _without_by(search, refusals) if any(refusals) else search
    for key in tune.search:
        if not any(key in search.grid for search in searches.values()):
            known = flatten(load_config(*next(iter(layers.values()))).model_dump(mode="json"))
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
    """The trials of a later objective get the budget and the seed that those of the first choice had."""
    if not (first := next(iter(choices), None)):
        return dict(searches)
    before, now = TrainConfig.parse(choices[first].config["train"]), searches[first].base.train
    alike = {}
    for objective, search in searches.items():
        unit, amount = search.base.train.budget
        if unit == now.budget[0]:  # in proportion, since another batch takes other steps
            unit, amount = before.budget[0], max(round(amount / now.budget[1] * before.budget[1]), 1)
        layers = [*search.layers, {"train": {unit: amount, "seed": before.seed}}]
        alike[objective] = replace(search, layers=layers, base=load_config(*layers))
    return alike


def _written(layers: Sequence[Layer]) -> Iterator[Mapping[str, Any]]:
    """The settings that the user wrote, in the study or in a file, as against a preset's."""
    for layer in layers:
        if not isinstance(layer, str):
            yield layer
        elif (file := Path(layer).expanduser()).is_file():
            yield read_yaml(file)


def _trial_settings(train: TrainConfig, share: float, seed: int) -> dict[str, Any]:
    unit, amount = train.budget
    rows = train.validate_rows or TrainConfig.model_fields["validate_rows"].default
    budget = max(round(share * amount), 1)
    return {unit: budget, "seed": seed, "validate_rows": rows, "validate_on": "validation"}


def _without_by(search: Search, refusals: Sequence[str | None]) -> Search:
    if key := next(filter(changes_the_task, search.grid), None):
        fix = "Give tune.by an evaluation, such as infill."
        if search.by:
            fix = f"Nor can '{search.by.label}', which tune.by names: {next(filter(None, refusals))}"
        raise UserError(f"{key} changes the task, so the validation loss cannot choose it. {fix}")
    return replace(search, by=None)

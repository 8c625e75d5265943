"""What a study's `tune` asks of each objective, and the text that its choice may be made on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix, suggest
from ambilm.evaluation.texts import TextEvaluation
from ambilm.finetuning.config import FinetuneConfig
from ambilm.runs.config import RunConfig, TrainConfig
from ambilm.runs.presets import load_config, undotted
from ambilm.settings import flatten
from ambilm.studies.config import Layer, StudyConfig, TuneConfig
from ambilm.studies.evaluations import Entry, parse_entry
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
            by |= {key: value for key, value in settings.items() if key not in files}
        grid = {key: list(values) for key, values in self.grid.items()}
        return self.tune.model_dump(include={"size", "share", "widen"}) | {"search": grid, "by": by}


def searches_of(study: StudyConfig, layers: Mapping[str, Sequence[Layer]]) -> dict[str, Search]:
    """`layers` has each objective's settings at the trials' size. One with nothing to try is left out."""
    assert study.tune
    tune, by, searches = study.tune, _choosing_entry(study), {}
    for objective, own in layers.items():
        with error_prefix(f"In the trials of {objective}"):
            own = [*own, {"train": _trial_settings(load_config(*own).train, tune.share, study.seeds[0])}]
            own += [{"checkpoint": {"milestones": []}}]
            base = load_config(*own)
            written = [layer for layer in study.objectives[objective] if not isinstance(layer, str)]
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
            advice = "Remove it." if key in known else suggest(key, known)
            raise UserError(f"tune.search has {key}, which no objective both uses and leaves open. {advice}")
    if by and not any(search.by for search in searches.values()):
        raise UserError(
            f"No objective can give the evaluation '{by.label}', which tune.by names. Remove that."
        )
    return searches


def reported_settings(study: StudyConfig, label: str) -> dict[str, Any]:
    """An evaluation's entry. With `tune`, one on the text that chooses gets its test part."""
    entry = study.evaluations[label]
    if study.tune and isinstance(config := parse_entry(label, entry).config, TextEvaluation):
        chosen_on = [source.path for source in study.data]
        if (by := _choosing_entry(study)) and isinstance(by.config, TextEvaluation) and by.config.data:
            chosen_on.append(by.config.data)
        if not config.data or _place(config.data) in map(_place, chosen_on):
            return {"part": "test"} | entry
    return entry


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


def _choosing_entry(study: StudyConfig) -> Entry | None:
    """What `tune.by` names, made to read other items than any evaluation that is reported."""
    if not (study.tune and (by := study.tune.by)):
        return None
    label, values = (by, study.evaluations.get(by, {})) if isinstance(by, str) else ("by", by)
    with error_prefix("In tune.by"):
        entry = parse_entry(label, values)
        if entry.second_model() in study.objectives:
            raise UserError(f"It needs the run of {entry.second_model()}, which follows the trials.")
        if isinstance(entry.config, TextEvaluation):
            return parse_entry(label, {**values, "part": "validation"})
        if isinstance(entry.config, FinetuneConfig) and values.get("test"):
            return parse_entry(label, {key: value for key, value in values.items() if key != "test"})
        for reported in map(parse_entry, study.evaluations, study.evaluations.values()):
            if _items(reported) == _items(entry) and not reported.values.get("test"):
                fix = "Give it data of its own, as in `by: {method: zeroshot, data: dev.jsonl}`."
                if isinstance(entry.config, FinetuneConfig):
                    fix = "Give that a `test` file."
                raise UserError(f"It would choose on the items that '{reported.label}' reports. {fix}")
    return entry


def _items(entry: Entry) -> tuple[Any, ...]:
    """Equal for two evaluations of one benchmark."""
    places = {key: _place(each) for key, each in entry.config.input_locations().items()}
    return entry.method, places, *(getattr(entry.config, key, None) for key in ("task", "tasks"))


def _place(location: str) -> Path:
    return Path(location).expanduser().resolve()

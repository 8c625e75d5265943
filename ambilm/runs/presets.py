"""How presets, files and overrides merge into a run's settings. Nothing here imports torch."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, suggest
from ambilm.io.yaml import parse_yaml
from ambilm.objectives import OBJECTIVES, Objective, objective_from
from ambilm.optimizers.config import inherited_keys
from ambilm.records import migrate
from ambilm.records.run import FORMAT
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.dependent_keys import without_outdone_keys
from ambilm.settings import flatten, read_yaml, require_format

_PRESETS = Path(__file__).parent.parent / "presets"


class Preset(dict[str, Any]):
    """The settings of one of ambilm's presets. Unlike a user's own, they give way to keys that undo them."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.name = name


def load_config(
    *layers: str | Path | Mapping[str, Any],
    data: str | Path | Sequence[str | Path] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> RunConfig:
    """Merge presets, YAML files and mappings from left to right, then `data`, then dotted `overrides`."""
    mappings = [layer if isinstance(layer, Mapping) else read_layer(layer) for layer in layers]
    if data:
        paths = [data] if isinstance(data, str | Path) else data
        mappings.append({"data": {"sources": [str(path) for path in paths]}})
    mappings += undotted(overrides or {})
    config = _config_of(mappings)

    earlier = [as_released(layer) for layer in mappings]
    if earlier != mappings:
        with suppress(UserError):  # then these layers began no run under that release
            config = config.with_earlier_meaning(_config_of(earlier))
    return config


def as_released(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings that a layer stood for in release 0.1.0. Only a preset's can have changed."""
    if isinstance(layer, Preset) and layer.name in migrate.RELEASED_PRESETS:
        return Preset(layer.name, migrate.RELEASED_PRESETS[layer.name])
    return layer


def _config_of(layers: Sequence[Mapping[str, Any]]) -> RunConfig:
    values: dict[str, Any] = {}
    from_presets: set[str] = set()
    for layer in layers:
        values = _merge(values, layer)
        keys = set(flatten(layer))
        from_presets = from_presets | keys if isinstance(layer, Preset) else from_presets - keys
    values = without_outdone_keys(values, from_presets)
    if isinstance(values.get("init_from"), str) and not _is_whole(values.get("model", {})):
        from ambilm.runs.stored_model import open_model  # slow to import, and seldom needed

        values = _overlay({"model": open_model(values["init_from"]).spec.config.model_dump()}, values)
    if "model" not in values:
        raise UserError("No model size was given. Name a preset, such as `tiny` or `125m`, or set init_from.")
    return RunConfig.parse({"train": {}} | values)


def load_objective(given: str | Objective, overrides: Mapping[str, Any]) -> Objective:
    """The objective that a name, a preset or a file gives. The keys of `overrides` may omit `objective.`."""
    layer = read_layer(given) if isinstance(given, str) else {"objective": given}
    if "objective" not in layer:
        raise UserError(f"{given} sets no objective. Name one, such as hybpre.")
    objective = objective_from(layer["objective"])
    if not overrides:
        return objective
    keys = {f"objective.{key.removeprefix('objective.')}": value for key, value in overrides.items()}
    if "objective.name" in keys:
        raise UserError("Cannot set name: name the objective itself instead of its name key.")
    values = {"objective": objective.model_dump(mode="json")}
    return objective_from(functools.reduce(_merge, undotted(keys), values)["objective"])


def undotted(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A layer for each key: `{"train.steps": 5}` gives `{"train": {"steps": 5}}`."""
    # An objective's or optimizer's name goes first, since it discards the own keys of the one before it.
    for key in sorted(
        values, key=lambda key: not key.endswith(("objective", "objective.name", "optimizer.name"))
    ):
        layer = values[key]
        for part in reversed(key.split(".")):
            layer = {part: layer}
        yield layer


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` strings, whose values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key:
            raise UserError(f"--set takes KEY=VALUE, such as train.steps=20, not '{assignment}'.")
        overrides[key] = parse_yaml(value, f"--set {key}")
    return overrides


def preset_names() -> list[str]:
    return sorted({path.stem for path in _PRESETS.glob("*.yaml")} | set(OBJECTIVES.names()))


def _is_whole(model: object) -> bool:
    """Whether a `model` section is a stored one, so that `init_from` need not be opened to fill it in.

    A run's own config.yaml does, so a run still resumes after its starting model has gone.
    """
    return not isinstance(model, Mapping) or model.keys() >= migrate.MODEL_KEYS


@functools.cache
def _preset_file(name: str) -> Preset | None:
    path = _PRESETS / f"{Path(name).name}.yaml"
    return Preset(name, read_yaml(path)) if name == path.stem and path.is_file() else None


def read_layer(layer: str | Path) -> Mapping[str, Any]:
    """Read the settings of a preset, an objective's name or a YAML file."""
    if isinstance(layer, str) and (preset := _preset_file(layer)):
        return preset
    if isinstance(layer, str) and (layer in OBJECTIVES.names() or _names_a_class(layer)):
        return {"objective": layer}
    if not (path := Path(layer).expanduser()).is_file():
        raise UserError(f"'{layer}' is neither a preset nor a file. {suggest(str(layer), preset_names())}")
    values = read_yaml(path)
    require_format(values.get("format", FORMAT), FORMAT, path)
    return values


def _names_a_class(layer: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", layer)) and not Path(layer).is_file()


def _merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Merge key by key, except that a new objective or a new budget replaces the old one whole."""
    base = {"objective": "nxtuni", **base}
    train = layer.get("train")
    new_budget = isinstance(train, Mapping) and any(train.get(key) is not None for key in BUDGETS)
    if new_budget and isinstance(base.get("train"), Mapping):
        base["train"] = {**base["train"], **dict.fromkeys(BUDGETS)}
    return _overlay(base, layer)


def _overlay(base: Mapping[str, Any], layer: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    merged = dict(base)
    for key, value in layer.items():
        before, here = merged.get(key), f"{path}{key}."
        is_objective = key == "objective" and here.startswith("objective.")  # a mixture's parts have them too
        if is_objective:
            before, value = ({"name": each} if isinstance(each, str) else each for each in (before, value))
        if isinstance(before, Mapping) and isinstance(value, Mapping):
            if here == "optimizer.":
                before = inherited_keys(before, value)
            renamed = is_objective and value.get("name", before.get("name")) != before.get("name")
            value = value if renamed else _overlay(before, value, here)
        merged[key] = value
    return merged

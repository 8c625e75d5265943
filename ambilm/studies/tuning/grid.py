"""The values that an objective tries: which keys apply to it, how they are set, and how its grid widens."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from pydantic import ValidationError

from ambilm.objectives import objective_from
from ambilm.objectives.base import NoEffect
from ambilm.objectives.combined.mixture import Mixture
from ambilm.objectives.combined.schedule import Schedule
from ambilm.runs.config import RunConfig
from ambilm.settings import flatten

Grid = Mapping[str, Sequence[Any]]
"""The values to try, by dotted key."""
Point = dict[str, Any]
"""One value for each key of a grid."""

TRIAL = "trial-"
"""What the name of every trial's run starts with."""


def grid_for(search: Grid, config: RunConfig, own_settings: Sequence[Mapping[str, Any]]) -> Grid:
    """The keys of `search` that a run has a use for, and that its objective's `own_settings` leave open."""
    present, written = flatten(config.model_dump(mode="json")), json.dumps(list(map(flatten, own_settings)))

    def is_open(key: str, values: Sequence[Any]) -> bool:
        if parameter := _objective_parameter(key):  # it may be written deep in a mixture's part
            used = all(_set_parameter(_objective_of(config), parameter, value) for value in values)
            return used and not re.search(rf'[".]{re.escape(parameter)}":', written)
        return any(f"{each}.".startswith(f"{key}.") for each in present) and f'"{key}":' not in written

    return {key: values for key, values in search.items() if is_open(key, values)}


def points_of(grid: Grid) -> list[Point]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())] if grid else []


def settings_at(point: Point, config: RunConfig) -> dict[str, Any]:
    """The dotted settings that move `config` to `point`. Another batch size keeps the budget's tokens."""
    settings, objective = {}, _objective_of(config)
    for key, value in point.items():
        if not (parameter := _objective_parameter(key)):
            settings[key] = value
        elif _set_parameter(objective, parameter, value):
            settings["objective"] = objective
    if isinstance(rows := point.get("train.global_batch"), int) and rows > 0 and config.train.steps:
        settings["train.steps"] = max(round(config.train.steps * config.train.global_batch / rows), 1)
    return settings


def changes_the_task(key: str) -> bool:
    """Whether the losses at two of its values measure different things."""
    return key.startswith(("objective.", "data."))


def label_of(point: Point) -> str:
    """For a folder's name, as in `lr0.002-mask_rate0.3`."""

    def text(value: Any) -> str:
        plain = re.fullmatch(r"[\w.+-]{1,20}", written := json.dumps(value).strip('"'), re.ASCII)
        return written if plain else f"{zlib.crc32(written.encode()):08x}"

    return "-".join(f"{key.rpartition('.')[2]}{text(value)}" for key, value in point.items())


def numeric_keys(points: Sequence[Point]) -> list[str]:
    """Those that take several values, all of them numbers."""
    columns = {key: [point[key] for point in points] for key in points[0]}
    return [key for key, each in columns.items() if {*map(type, each)} <= {int, float} and len({*each}) > 1]


def beyond_edges(best: Point, tried: Sequence[Point]) -> dict[str, Any]:
    """Find the next value outwards, for each key whose best value is the least or the greatest tried.

    The grid is extended geometrically, or linearly next to 0. It never goes past 0.
    """
    further = {}
    for key in numeric_keys(tried):
        axis = sorted({point[key] for point in tried})
        if (value := best[key]) and value in (axis[0], axis[-1]):
            inner = axis[1] if value == axis[0] else axis[-2]
            outer = value * value / inner if inner else 2 * value
            whole = all(isinstance(each, int) for each in axis)
            further[key] = round(outer) if whole else float(f"{outer:.4g}")
    return further


def _objective_parameter(key: str) -> str | None:
    """`mask_rate` for `objective.mask_rate`. A longer path names one place, as any other key does."""
    section, _, parameter = key.partition(".")
    return parameter if section == "objective" and "." not in parameter else None


def _objective_of(config: RunConfig) -> dict[str, Any]:
    return config.objective.model_dump(mode="json", by_alias=True)


def _has_no_effect(settings: dict[str, Any], parameter: str, value: Any) -> bool:
    """Any other mistake in the value is named later, when the trial's config is made."""
    try:
        type(objective_from(settings)).model_validate(settings | {parameter: value})
    except ValidationError as error:
        return any(isinstance(each.get("ctx", {}).get("error"), NoEffect) for each in error.errors())
    return False


def _set_parameter(objective: dict[str, Any], parameter: str, value: Any) -> bool:
    """Set a parameter of an objective, or of each of its parts. Return whether any has a use for it."""
    if parameter in objective and objective_from(objective)._uses(parameter):
        if _has_no_effect(objective, parameter, value):
            return False
        objective[parameter] = value
        return True
    if not isinstance(objective_from(objective), Mixture | Schedule):
        return False
    parts = objective["parts"].values() if "parts" in objective else objective["phases"]
    return sum(_set_parameter(part["objective"], parameter, value) for part in parts) > 0

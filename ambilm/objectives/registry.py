"""From a config section to an objective, and back."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from ambilm.objectives.base import Objective
from ambilm.registry import Registry
from ambilm.settings import Settings

OBJECTIVES = Registry[Objective](
    "objective", Objective, "ambilm.objectives", plugin_group="ambilm.objectives"
)


def objective_from(values: str | Mapping[str, Any] | Objective) -> Objective:
    """The objective that a name or a config section describes. Mistakes raise `UserError`."""
    return _Section.parse({"objective": values}, "the objective").objective


def _validate(values: object) -> Objective:
    if isinstance(values, Objective):
        if OBJECTIVES.get(values.name) is not type(values):
            raise ValueError(f"'{values.name}' names another class than {type(values).__name__}.")
        return values
    if isinstance(values, str):
        values = {"name": values}
    if not isinstance(values, Mapping) or not isinstance(values.get("name"), str):
        raise ValueError("give a name, as in `hybpre`, or a section with one, as in `{name: hybpre}`.")
    return OBJECTIVES.get(values["name"]).model_validate(values)


def _serialise(objective: Objective) -> dict[str, Any]:
    return objective.model_dump(mode="json", by_alias=True)


AnyObjective = Annotated[Objective, PlainValidator(_validate), PlainSerializer(_serialise)]
"""The type of a config field that holds any objective, and is saved with all of its parameters."""


class _Section(Settings):
    objective: AnyObjective

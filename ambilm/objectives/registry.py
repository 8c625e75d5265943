"""From a config section to an objective, and back."""

import importlib
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from importlib.metadata import entry_points
from inspect import isabstract
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from ambilm.errors import suggest
from ambilm.objectives.base import Objective
from ambilm.settings import Settings

ENTRY_POINTS = "ambilm.objectives"

# Paths rather than classes, because mixtures and schedules import this module to hold other objectives.
_BUILT_IN = {
    **dict.fromkeys(("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre"), "combined.variants:Variant"),
    "gpt2": "causal.gpt2:GPT2",
    "bert": "masked.bert:BERT",
    "unilm": "masked.unilm:UniLM",
    "spanbert": "masked.spanbert:SpanBERT",
    "xlnet": "masked.xlnet:XLNet",
    "diffusion": "masked.diffusion:Diffusion",
    "mntp": "masked.mntp:MNTP",
    "mixture": "combined.mixture:Mixture",
    "schedule": "combined.schedule:Schedule",
}
_trusted = ContextVar("trusted", default=True)


def objective_names() -> list[str]:
    """The built-in objectives, then those that installed packages register."""
    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - _BUILT_IN.keys())]


def built_in_classes() -> dict[str, type[Objective]]:
    return {name: _class_named(name) for name in _BUILT_IN}


def objective_from(values: str | Mapping[str, Any] | Objective, *, trusted: bool = True) -> Objective:
    """The objective that a name or a config section describes. Mistakes raise `UserError`.

    Pass `trusted=False` for a section that a stranger may have written, such as a checkpoint's. Then
    `module:Class` is accepted, at any depth, only if that module is imported already.
    """
    previous = _trusted.set(trusted and _trusted.get())
    try:
        return _Section.parse({"objective": values}, "the objective").objective
    finally:
        _trusted.reset(previous)


def _validate(values: object) -> Objective:
    if isinstance(values, Objective):
        if _class_named(values.name) is not type(values):
            raise ValueError(f"'{values.name}' names another class than {type(values).__name__}.")
        return values
    if isinstance(values, str):
        values = {"name": values}
    if not isinstance(values, Mapping) or not isinstance(values.get("name"), str):
        raise ValueError("give a name, as in `hybpre`, or a section with one, as in `{name: hybpre}`.")
    return _class_named(values["name"]).model_validate(values)


def _class_named(name: str) -> type[Objective]:
    if name in _BUILT_IN:
        path, may_import = f"{__package__}.{_BUILT_IN[name]}", True
    elif ":" in name:
        path, may_import = name, _trusted.get()
    elif registered := entry_points(group=ENTRY_POINTS, name=name):
        path, may_import = registered[name].value, True
    else:
        raise ValueError(f"unknown objective '{name}'. {suggest(name, objective_names())}")

    module_name, _, class_name = (part.strip() for part in path.partition(":"))
    if may_import:
        try:
            importlib.import_module(module_name)
        except (ImportError, TypeError, ValueError) as error:
            raise ValueError(
                f"cannot import '{module_name}' ({error}). Install it, or add its folder to PYTHONPATH."
            ) from None
    elif module_name not in sys.modules:
        raise ValueError(
            f"'{name}' is code that ambilm does not import on the word of a saved run. If you trust it, "
            f"import {module_name} first, or install it with an entry point in the group {ENTRY_POINTS}."
        )
    # Not getattr, on which lazy modules import.
    found = getattr(sys.modules[module_name], "__dict__", {}).get(class_name)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise ValueError(f"{module_name} has no subclass of Objective called '{class_name}'.")
    if isabstract(found):
        raise ValueError(f"{path} must implement {', '.join(sorted(found.__abstractmethods__))}().")
    return found


def _serialise(objective: Objective) -> dict[str, Any]:
    return objective.model_dump(mode="json", by_alias=True)


AnyObjective = Annotated[Objective, PlainValidator(_validate), PlainSerializer(_serialise)]
"""The type of a config field that holds any objective, and is saved with all of its parameters."""


class _Section(Settings):
    objective: AnyObjective

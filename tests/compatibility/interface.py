"""The public interface as plain data, and what makes one description incompatible with an earlier one.

A description maps each *owner* (a function, class, config section, result or command) to its *members*
(parameters, keys, fields or flags), and each member to the facts that a caller can depend on:

    "prepare()": {"out": {"required": true, "position": 1, "keyword": true}, ...}

Owners are named by the way that leads to them from `ambilm`, such as `report() -> .table`, so private modules
and classes are free to move and to be renamed.
"""

import dataclasses
import inspect
import sys
import tempfile
import types
import typing
from pathlib import Path

import numpy as np
import pydantic
import typer
from pydantic_core import to_jsonable_python

import ambilm
import ambilm.cli.main

METHODS = {
    "Example": ["of"],
    "LanguageModel": ["generate", "fill"],
    "Objective": ["example", "terms", "needs", "abilities"],
    "Predictor": ["predict", "predict_file"],
    "Targets": ["of"],
}
"""Those that docs/api.md and docs/custom-objectives.md name."""

OBJECTIVES = (
    *("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre"),
    *("gpt2", "bert", "unilm", "spanbert", "xlnet", "diffusion", "mntp"),
)
PRESETS = (
    *("tiny", "125m", "355m", "1.3b", "2.7b", "6.7b", "modern"),
    *("gpt2-small", "bert-base", "xlnet-base", "gpt-bert", *OBJECTIVES),
)

_COMBINATIONS = (
    {"name": "mixture", "parts": {"a": {"objective": "nxtuni"}, "b": {"objective": "mntp"}}},
    {"name": "schedule", "phases": [{"objective": name, "share": 0.5} for name in ("nxtuni", "mntp")]},
)
_REQUIRED_SETTINGS = {"model": {"layers": 2, "width": 64, "heads": 2}, "train": {"steps": 1}}
_MADE_BY_AMBILM = ("LanguageModel",)
"""Classes whose constructor is private."""


def incompatibilities(released, current):
    """A sentence for each change from `released` to `current` that could break a caller."""
    found = []
    for owner, members in released.items():
        if owner not in current:
            found.append(f"{owner} is gone")
            continue
        for name, facts in members.items():
            if name not in current[owner]:
                found.append(f"{owner}: {name} is gone")
                continue
            now = current[owner][name]
            for fact, value in facts.items():
                if not _fact_holds(fact, value, now):
                    found.append(f"{owner}: {name} had {fact}={value!r}, and now has {now!r}")
        for name, facts in current[owner].items():
            if name not in members and facts.get("required"):
                found.append(f"{owner}: {name} is new and required")
    return found


def _fact_holds(fact, value, now):
    if fact == "required":  # what was required may become optional
        return True
    if fact == "choices":  # they may grow, or stop being listed
        return all(choice in now.get(fact, value) for choice in value)
    return fact in now and _contains(now[fact], value)


def _contains(now, value):
    """Equal, except that a default which is a record may gain fields."""
    if isinstance(value, dict) and value and isinstance(now, dict):
        return all(key in now and _contains(now[key], each) for key, each in value.items())
    return now == value


def describe():
    owners = {"ambilm": {name: {} for name in ambilm.__all__}}
    for name in ambilm.__all__:
        owners |= _public_name(name, getattr(ambilm, name))
    owners |= _configs()
    owners["ambilm.cli.main.main()"] = _parameters(ambilm.cli.main.main)
    owners |= _command("$ ambilm", typer.main.get_command(ambilm.cli.main.app))
    return owners


def preset_values(*presets):
    """Every setting of a run with these presets, by its dotted key."""
    return dict(_flatten(ambilm.load_config(_REQUIRED_SETTINGS, *presets).model_dump(mode="json")))


def _flatten(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


# Functions and classes


def _public_name(name, value):
    if inspect.isfunction(value):
        return {f"{name}()": _parameters(value)} | _results(f"{name}() -> ", _annotation(value, "return"))
    if not inspect.isclass(value):
        return {}
    if issubclass(value, Exception):
        bases = [each for each in ambilm.__all__ if getattr(ambilm, each) in value.__mro__[1:]]
        return {name: {"exit_code": {"default": value.exit_code}} | {f"base {each}": {} for each in bases}}
    owners = {}
    if value is ambilm.Objective:  # a new abstract method would break every user's subclass
        owners["subclass of Objective"] = {each: {"required": True} for each in value.__abstractmethods__}
    if not issubclass(value, pydantic.BaseModel) and name not in _MADE_BY_AMBILM:
        owners[f"{name}()"] = _parameters(value)
    if dataclasses.is_dataclass(value):
        owners |= _fields(name, value)
    for method in METHODS.get(name, ()):
        if hasattr(value, method):
            owners[f"{name}.{method}()"] = _parameters(getattr(value, method))
    return owners


def _parameters(function):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {each.name: each.default_factory for each in fields if callable(each.default_factory)}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    members = {}
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            members["*"] = {"position": position}
        elif each.kind is each.VAR_KEYWORD:
            members["**"] = {}
        else:
            default = factories[each.name]() if each.name in factories else each.default
            facts = {"required": True} if default is each.empty else {"default": _plain(default)}
            if each.kind is not each.KEYWORD_ONLY:
                facts["position"] = position
            if each.kind is not each.POSITIONAL_ONLY:
                facts["keyword"] = True
            members[each.name] = facts
    return members


def _results(owner, annotation, within=()):
    """The dataclasses in a type. Those with a public name are described under that name."""
    public = [getattr(ambilm, name) for name in ambilm.__all__]
    owners = {}
    for kind in _classes_in(annotation):
        if dataclasses.is_dataclass(kind) and kind not in (*public, *within):
            owners |= _fields(owner, kind, within)
    return owners


def _fields(owner, kind, within=()):
    """Callers only read these, so their order and defaults are free."""
    names = [field.name for field in dataclasses.fields(kind)]
    owners = {owner.strip(): {name: {} for name in names}}
    for name in names:
        defining = next(each for each in kind.__mro__ if name in inspect.get_annotations(each))
        owners |= _results(f"{owner}.{name}", _annotation(defining, name), (*within, kind))
    return owners


def _annotation(holder, name):
    """One annotation, resolved alone, since another may name a type that only a type checker imports."""
    alone = types.SimpleNamespace(__annotations__={name: inspect.get_annotations(holder).get(name)})
    return typing.get_type_hints(alone, vars(sys.modules[holder.__module__]))[name]


def _classes_in(annotation):
    if typing.get_origin(annotation) is None and inspect.isclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _classes_in(argument)


def _plain(value):
    return to_jsonable_python(value.tolist() if isinstance(value, np.ndarray) else value, fallback=repr)


# Configs


def _configs():
    owners = {}
    for name in ambilm.__all__:
        if inspect.isclass(kind := getattr(ambilm, name)) and issubclass(kind, pydantic.BaseModel):
            owners |= _section(name, kind)
    owners |= _section("RunConfig", ambilm.RunConfig, ambilm.load_config("tiny"))
    for settings in (*OBJECTIVES, *_COMBINATIONS):
        objective = ambilm.load_config("tiny", {"objective": settings}).objective
        owners |= _section(f"objective {objective.name}", type(objective), objective)
    with tempfile.TemporaryDirectory() as folder:
        study, cluster = Path(folder, "study.yaml"), Path(folder, "cluster.yaml")
        study.write_text("{data: corpus, sizes: tiny, objectives: nxtuni}")
        cluster.write_text("{}")
        files = {
            "study file": ambilm.load_study(study).config,
            "cluster profile": ambilm.load_cluster(cluster),
        }
    for name, config in files.items():
        owners |= _section(name, type(config), config)
    return owners


def _section(owner, kind, sample=None):
    """The keys of a config and of the sections in it. A section that `sample` holds is taken from there."""
    owners = {owner: {}}
    for name, field in kind.model_fields.items():
        key, value = field.alias or name, getattr(sample, name, None)
        if field.is_required():
            facts = {"required": True}
        else:
            default = field.get_default(call_default_factory=True)
            if isinstance(default, ambilm.Objective):
                default = default.name
            elif isinstance(default, pydantic.BaseModel):  # its keys are described one by one
                default = {}
            facts = {"default": _plain(default)}
        if choices := _choices(field.annotation):
            facts["choices"] = choices
        owners[owner][key] = facts
        inner = [type(value)] if isinstance(value, pydantic.BaseModel) else _classes_in(field.annotation)
        for section in inner:
            if issubclass(section, pydantic.BaseModel) and not issubclass(section, ambilm.Objective):
                owners |= _section(f"{owner}.{key}", section, value if isinstance(value, section) else None)
    return owners


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


# Commands


def _command(owner, command):
    members = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = {"required": True} if each.required else {"default": _plain(each.default)}
        facts["values"] = 0 if getattr(each, "is_flag", False) else each.nargs
        if each.multiple:
            facts["repeats"] = True
        if choices := _flag_choices(each):
            facts["choices"] = choices
        if each in arguments:  # its name appears only in the help
            members[f"argument {arguments.index(each) + 1}"] = facts
            continue
        first, *aliases = [*each.opts, *each.secondary_opts]
        members[first] = facts
        for alias in aliases:  # another spelling of a required flag is no further requirement
            members[alias] = {fact: value for fact, value in facts.items() if fact != "required"}
    owners = {owner: members}
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for name in command.list_commands(context):
            owners |= _command(f"{owner} {name}", command.get_command(context, name))
    return owners


def _flag_choices(parameter):
    if hasattr(parameter, "type_descriptor"):
        return _choices(parameter.type_descriptor.annotation)
    return list(getattr(parameter.type, "choices", ()))  # a typer that is built on click's types

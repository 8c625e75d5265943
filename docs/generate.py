"""Write reference/configuration.md from the settings classes. A test fails when the page is out of date."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from ambilm.cli.flags import field_docstring
from ambilm.cluster.profile import Cluster
from ambilm.objectives import Objective
from ambilm.objectives.base import OBJECTIVES
from ambilm.optimizers.config import OPTIMIZERS, OptimizerConfig
from ambilm.runs.config import RunConfig
from ambilm.settings import Settings
from ambilm.studies.config import StudyConfig

PAGE = Path(__file__).parent / "reference" / "configuration.md"
INTRODUCTION = """\
<!-- `make docs` writes this page from the source. -->
# Configuration

Files are YAML 1.2: `1e-4` is a number, and `12:00:00` and `no` are text. Where a key wants text, `1.10` and
`007` stay as typed. An unknown or repeated key is refused, and so is a key that would have no effect.

A run's presets and files merge key by key from left to right, and `--set KEY=VALUE` comes last.
Naming another objective drops the parameters of the one before.
Naming another optimizer drops the keys of the one before, but keeps those that all optimizers share.

The settings of [evaluations](../guides/evaluation.md) and [fine-tuning](../guides/finetuning.md)
are their commands' flags.

| Limit | |
|---|---|
| A YAML file | 250,000 characters, 32 levels, and 100,000 values or 10M characters with aliases expanded |
| A model | 1,024 layers, heads or segment types; a width of 65,536; an MLP of 2²⁰; 2²⁴ positions or tokens |
| A step | 2²⁰ rows |
| A study | 10,000 runs, and an `assume.seq_len` of 131,072 |
"""
KINDS = {bool: "true, false", int: "integer", float: "number", str: "text", dict: "mapping"}
KINDS |= {list: "list", tuple: "list"}


def kind(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (Union, UnionType):
        return " or ".join(kind(each) for each in arguments if each is not NoneType)
    return "objective" if annotation is Objective else KINDS.get(origin or annotation, "mapping")


def sections_in(annotation: Any) -> Iterator[tuple[str, type[Settings]]]:
    """The settings classes inside a field's type, each with what stands between its keys and the field."""
    origin, is_class = get_origin(annotation), isinstance(annotation, type)
    if is_class and issubclass(annotation, Settings) and annotation is not Objective:
        yield ".", annotation
    for argument in get_args(annotation):
        step = {list: "[]", tuple: "[]", dict: ".NAME"}.get(origin, "")
        yield from ((step + path, section) for path, section in sections_in(argument))


def rows(section: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        key, inner = prefix + (field.alias or name), list(sections_in(field.annotation))
        if name == "name" and issubclass(section, Objective):
            continue
        if section in OPTIMIZERS.built_in.values() and name in OptimizerConfig.model_fields:
            continue  # the run's table has the shared keys
        description = field_docstring(section, name)
        if description or not inner:
            assert description, f"{section.__name__}.{name} needs a docstring"
            value = None if field.is_required() else field.get_default(call_default_factory=True)
            value = value.name if isinstance(value, Objective) else value
            plain = "" if isinstance(value, Settings) else to_jsonable_python(value)
            default = "" if plain in (None, "", [], {}) else f"`{json.dumps(plain).strip(chr(34))}`"
            default = "required" if field.is_required() and "Unset" not in description else default
            meaning = " ".join(description.split()).replace("|", "\\|")
            yield f"| `{key}` | {kind(field.annotation)} | {default} | {meaning} |"
        for path, each in inner:
            yield from rows(each, key + path)


def table(title: str, section: type[Settings], prefix: str = "", note: str = "") -> str:
    lines = list(rows(section, prefix))
    head = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    return "\n".join([f"{title}\n", *([f"{note}\n"] if note else []), *head, *lines, ""]) if lines else ""


def page() -> str:
    names: dict[type[Objective], list[str]] = {}
    for name, objective in OBJECTIVES.built_in.items():
        names.setdefault(objective, []).append(f"`{name}`")
    shared = "The name sets the defaults: see [the six variants](objectives.md#the-six-variants)."
    parts = [
        INTRODUCTION,
        table("## A run", RunConfig),
        "## An optimizer\n",
        *(table(f"### `{name}`", each, "optimizer.") for name, each in OPTIMIZERS.built_in.items()),
        "## An objective\n",
        *(
            table(f"### {', '.join(each)}", objective, "objective.", shared if len(each) > 1 else "")
            for objective, each in names.items()
        ),
        table("## A study", StudyConfig),
        table("## A cluster profile", Cluster),
    ]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page())

"""Frozen, strict settings, and the YAML and JSON that they are written in."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ambilm.errors import UserError, suggest
from ambilm.io.text import read_text


class Settings(BaseModel):
    """A config section. Docstrings under its fields become the configuration reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: object, source: str = "the config") -> Self:
        """Validate `values`, reporting every mistake in one `UserError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            mistakes = "".join(f"\n  {_describe(mistake)}" for mistake in error.errors())
            raise UserError(f"Cannot use {source}:{mistakes}") from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in values:
                if key not in known:
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name is not None:
            annotation = cls.model_fields[info.field_name].annotation
            kinds = get_args(annotation) or (annotation,)
            if not any(kind is bool or kind is Any or isinstance(kind, bool) for kind in kinds):
                raise ValueError(f"{str(value).lower()} is not a value for this key, which is not a switch")
        return value


def _describe(mistake: Mapping[str, Any]) -> str:
    key = ".".join(map(str, mistake["loc"]))
    message: str = mistake["msg"].removeprefix("Value error, ")
    if mistake["type"] not in ("value_error", "missing"):
        message += f" (got {mistake['input']!r})"
    return f"{key}: {message}" if key else message


def parse_yaml(text: str, source: str) -> Any:
    """YAML 1.2, where `1e-4` is a number, `12:00:00` and `no` are text, and a repeated key is an error."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Bad YAML in {source}{line}: {error.problem}.") from None
    except (YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"Bad YAML in {source}: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds. An empty file is an empty mapping."""
    values = parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, not a {type(values).__name__}.")
    return values or {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def dump_yaml(values: Mapping[str, Any]) -> str:
    """Block-style YAML with the keys in their given order."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(dict(values), text)
    return text.getvalue()


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def require_format(found: object, newest: int, source: object) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if not isinstance(found, int):
        raise UserError(f"{source} has no format version, so ambilm did not write it.")
    if found > newest:
        raise UserError(f"{source} has format {found}, but this ambilm reads up to {newest}. Upgrade ambilm.")

"""Frozen, strict settings, and the YAML and JSON that they are written in."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from ambilm.errors import UserError, suggest, without_secrets
from ambilm.io.text import read_text
from ambilm.io.yaml import MOST_CHARACTERS, parse_yaml


class Settings(BaseModel):
    """A config section. Docstrings under its fields become the configuration reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, coerce_numbers_to_str=True
    )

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
        message += f" (got {without_secrets(repr(mistake['input'])):.200})"
    return f"{key}: {message}" if key else message


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds. An empty file is an empty mapping."""
    path = path.expanduser()
    if path.is_file() and path.stat().st_size > 4 * MOST_CHARACTERS:  # a corpus named by mistake, perhaps
        raise UserError(f"{path} is too long to be settings: the limit is {MOST_CHARACTERS:,} characters.")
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


def read_record(path: Path, newest: int, keys: Collection[str], fix: str) -> dict[str, Any]:
    """A JSON object that ambilm stored, of a format up to `newest`. If it is damaged, `fix` is the advice."""
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). {fix}") from None
    require_format(values.get("format") if isinstance(values, dict) else None, newest, path)
    if missing := [key for key in keys if key not in values]:
        raise UserError(f"{path} is damaged: it has no `{missing[0]}`. {fix}")
    return dict(values)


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

"""Which settings may change when. Each config field carries its own mark, and every check reads that."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ambilm.records import migrate


class MayChange(IntEnum):
    """The mildest kind of restart at which a setting may change. It may at the more drastic ones too.

    Write it as `workers: Annotated[int, MayChange.ALWAYS]`. A field without a mark has its section's, and
    failing that `NEVER`.
    """

    ALWAYS = 0
    """It moves no result, so even a finished job of a study still stands."""
    ON_RESUME = 1
    """It moves the result, but the work in the same folder can go on."""
    IN_A_FORK = 2
    """A new run can go on from a checkpoint, with its optimizer state and its place in the data."""
    WITH_INIT_FROM = 3
    """A new run can start from the weights."""
    NEVER = 4


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key}: was {self.before}, now {self.now}"


def changeable_keys(section: type[BaseModel], occasion: MayChange) -> set[str]:
    """The fields of `section` itself that may change on this occasion."""
    return {name for name, field in section.model_fields.items() if _mark(field, MayChange.NEVER) <= occasion}


def forbidden_changes(
    stored: Mapping[str, Any], config: BaseModel, occasion: MayChange, section: str = ""
) -> list[Change]:
    """Where `config` differs from the stored dump of an earlier one, and may not on this occasion.

    `section` is put before the keys, if `config` is part of a larger one.
    """

    def compare(key: str, before: Any, now: Any, typed: Any, mark: MayChange) -> Iterator[Change]:
        """`before` and `now` are JSON. `typed` is what `now` was dumped from, which knows its fields."""
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            fields = type(typed).model_fields if isinstance(typed, BaseModel) else {}
            parts = dict(typed) if isinstance(typed, BaseModel | Mapping) else {}
            for name in {**before, **now}:
                field = fields.get(name, FieldInfo())
                was = before[name] if name in before else migrate.value_of_later_setting(field)
                yield from compare(f"{key}.{name}", was, now.get(name), parts.get(name), _mark(field, mark))
        elif _are_sections(typed) and isinstance(before, list) and len(before) == len(now):
            for index, entries in enumerate(zip(before, now, typed, strict=True)):
                yield from compare(f"{key}[{index}]", *entries, mark)
        elif before != now and mark > occasion:
            yield Change(key.lstrip("."), before, now)

    return list(
        compare(section, stored, config.model_dump(mode="json", by_alias=True), config, MayChange.NEVER)
    )


def non_default(section: BaseModel, *keys: str) -> list[str]:
    """Those of `keys` that were set to something other than their defaults."""
    return [key for key in keys if getattr(section, key) != type(section).model_fields[key].default]


def _mark(field: FieldInfo, inherited: MayChange) -> MayChange:
    return next((each for each in field.metadata if isinstance(each, MayChange)), inherited)


def _are_sections(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, BaseModel) for each in value)

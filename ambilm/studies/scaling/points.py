"""A user's table of runs, from a file or from Python, as columns of numbers for each objective."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.texts import read_records

Points = str | PathLike[str] | Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_REQUIRED, _OPTIONAL = ("parameters", "tokens", "loss"), ("flops", "objective")
_SMALLEST_COUNT = 1000  # below it, a column is in millions or billions, and 6ND would be wrong
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?:([,\s'’])\d{3}(?:\1\d{3})*(?:\.\d+)?|([.\s])\d{3}(?:\2\d{3})+(?:,\d+)?)"
)
"""1,250,000 or 1 250 000.5, or else 1.250.000,5."""


def read_points(points: Points, encoding: str | None) -> dict[str, dict[str, list[float]]]:
    """Objective -> column -> values. A table that names no objectives has one, called ""."""
    records = _records(points, encoding)
    names = [*_REQUIRED, *(name for name in _OPTIONAL if any(name in record for record in records))]
    for name in (each for each in _OPTIONAL if each not in names):
        for near in difflib.get_close_matches(
            name, [field.casefold() for field in records[0].fields], 1, 0.8
        ):
            say(f"The column '{near}' is not used. If it holds each run's {name}, call it '{name}'.")
    columns = {name: _numbers(records, name) for name in names if name != "objective"}
    objectives = _objectives(records) if "objective" in names else [""] * len(records)
    return {
        objective: {
            name: [value for value, owner in zip(values, objectives, strict=True) if owner == objective]
            for name, values in columns.items()
        }
        for objective in dict.fromkeys(objectives)
    }


def read_count(value: object, what: str) -> float:
    """A count of parameters, tokens or FLOPs, as in 1300000000, 1,300,000,000, 1.3e9, 1,3E+09 or 1.3B."""
    text = str(value).strip()
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1] or grouped[2], "")
    if unit := _SUFFIXES.get(text[-1:].upper()):
        text = text[:-1].strip()
        if "," in text and _GROUPED.fullmatch(text):
            raise UserError(f"{what} is '{value}', whose comma could mean two things. Write it as in 1.3e9.")
    count = _positive(text.replace(",", "."), value, what, "1.3e9") * (unit or 1)
    if count < _SMALLEST_COUNT:
        raise UserError(f"{what} is only {count:g}. Give the whole count, as in 125000000, 1.25e8 or 125M.")
    return count


def _records(points: Points, encoding: str | None) -> list[Record]:
    if isinstance(points, str | PathLike):
        name = str(points)
        records = list(read_records(name, fields=_REQUIRED, encoding=encoding))
        if present := [field for field in _OPTIONAL if records and field in records[0]]:
            # Only a column that is asked for by name is checked for having a namesake.
            records = list(read_records(name, fields=[*_REQUIRED, *present], encoding=encoding))
    elif encoding:
        raise UserError("--encoding is for a file, and these points are not in one.")
    else:
        name = "points"
        records = [Record(row, name, number, "row") for number, row in enumerate(_rows(points), 1)]
    if not records:
        raise UserError(f"{name} has no rows. It needs one for each run, with {', '.join(_REQUIRED)}.")
    return records


def _rows(points: Any) -> list[dict[str, Any]]:
    """From rows, or from columns as a dictionary or a pandas DataFrame holds them."""
    try:
        if hasattr(points, "keys"):
            names = list(points.keys())
            rows = zip(*(points[name] for name in names), strict=True)
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        return [{str(name): value for name, value in row.items()} for row in points]
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            "points must be a path, a DataFrame, a dict of equally long columns, or a list of dicts."
        ) from None


def _numbers(records: Sequence[Record], name: str) -> list[float]:
    cells = [(record[name], f"{record.place}: {name}") for record in records]
    if name != "loss":
        return [read_count(*cell) for cell in cells]
    # Commas are decimal marks if no loss has a point, and some comma cannot be marking thousands.
    texts = [str(value).strip() for value, _ in cells]
    if any("," in text and not _GROUPED.fullmatch(text) for text in texts) and "." not in "".join(texts):
        texts = [text.replace(",", ".") for text in texts]
    return [_positive(text, *cell, "2.85") for text, cell in zip(texts, cells, strict=True)]


def _positive(text: str, value: object, what: str, example: str) -> float:
    if value is None or not str(value).strip():
        raise UserError(f"{what} is empty.")
    try:
        number = float(text)
    except ValueError:
        problem = (
            "whose comma could mean two things" if re.fullmatch(r"\d+,\d+", text) else "which is no number"
        )
        raise UserError(f"{what} is '{str(value)[:40]}', {problem}. Write it as in {example}.") from None
    if not 0 < number < math.inf:
        raise UserError(f"{what} is {value}, and must be a finite number above 0.")
    return number


def _objectives(records: Sequence[Record]) -> list[str]:
    names, spellings = [], dict[str, str]()
    for record in records:
        value = record["objective"]
        name = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()
        name = unicodedata.normalize("NFKC", name)
        if not name:
            raise UserError(f"{record.place}: objective is empty. Name it in every row, or drop the column.")
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            raise UserError(f"{record.place}: objective is '{name}', and '{first}' above. Spell them alike.")
        names.append(name)
    return names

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
from ambilm.pipelines.readers import fields
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.texts import read_records
from ambilm.stats.laws.repeats import Corpora, Source
from ambilm.stats.laws.runs import Observations

Points = str | PathLike[str] | Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_REQUIRED = ("parameters", "tokens", "loss")
_OPTIONAL = ("flops", "objective", "seed", "unique_tokens")
_SMALLEST_COUNT = 1000  # below it, a column is in millions or billions, and 6ND would be wrong
_PART_OF_A_MIX = re.compile(r"(?P<percent>\d+(\.\d+)?(e-\d+)?) *% +from +(?P<count>.+)")


def read_points(points: Points, encoding: str | None) -> dict[str, Observations]:
    """Read each objective's runs. A table that names no objectives has one, called ""."""
    records = _records(points, encoding)
    present = {name for name in _OPTIONAL if any(name in record for record in records)}
    for name in _OPTIONAL:
        if name not in present:
            _point_out_near_miss(name, records[0])

    columns: dict[str, Sequence[Any]] = {name: _counts(records, name) for name in ("parameters", "tokens")}
    columns["loss"] = _losses(records)
    if "flops" in present:
        columns["flops"] = _counts(records, "flops")
    if "seed" in present:
        columns["seeds"] = [_filled(record, "seed") for record in records]
    # `results()` leaves the whole column empty where the corpus cannot be read.
    if "unique_tokens" in present and not all(_is_empty(record["unique_tokens"]) for record in records):
        columns["corpora"] = [_corpora(record) for record in records]
    objectives = _objectives(records) if "objective" in present else [""] * len(records)

    observed = {}
    for objective in dict.fromkeys(objectives):
        rows = [row for row, owner in enumerate(objectives) if owner == objective]
        own: dict[str, Any] = {name: [values[row] for row in rows] for name, values in columns.items()}
        observed[objective] = Observations(**own)
    return observed


def read_count(value: object, place: str) -> float:
    """Read a whole count of parameters, tokens or FLOPs. `place` names it in a message."""
    count = fields.count(_text(value, place), place)
    _require_positive(count, place)
    if count < _SMALLEST_COUNT:
        raise UserError(f"{place} is only {count:g}. Give the whole count, as in 125000000, 1.25e8 or 125M.")
    return count


def _records(points: Points, encoding: str | None) -> list[Record]:
    if isinstance(points, str | PathLike):
        name = str(points)
        records = list(read_records(name, fields=_REQUIRED, encoding=encoding))
        present = [field for field in _OPTIONAL if records and field in records[0]]
        if present:  # only a column that is asked for by name is checked for having a namesake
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
    """Make rows of a list of rows, or of columns as a dictionary or a pandas DataFrame holds them."""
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


def _point_out_near_miss(name: str, record: Record) -> None:
    columns = [field.casefold() for field in record.fields]
    for near in difflib.get_close_matches(name, columns, n=1, cutoff=0.8):
        say(f"The column '{near}' is not used. If it holds each run's {name}, call it '{name}'.")


def _counts(records: Sequence[Record], name: str) -> list[float]:
    return [read_count(record[name], f"{record.place}: {name}") for record in records]


def _losses(records: Sequence[Record]) -> list[float]:
    cells = []
    for record in records:
        place = f"{record.place}: loss"
        cells.append((place, _text(record["loss"], place)))
    losses = fields.numbers(cells)
    for (place, _), loss in zip(cells, losses, strict=True):
        _require_positive(loss, place)
    return losses


def _corpora(record: Record) -> Corpora:
    """Read a run's `unique_tokens`: a count, or a mix such as `90% from 1T and 10% from 2B`."""
    place, text = f"{record.place}: unique_tokens", _filled(record, "unique_tokens")
    if "%" not in text:
        return (Source(1.0, read_count(text, place)),)
    sources = []
    for part in text.split(" and "):
        found = _PART_OF_A_MIX.fullmatch(part.strip())
        if found is None:
            raise UserError(f"{place}: cannot read '{part}'. Write a mix as in 90% from 1T and 10% from 2B.")
        sources.append(Source(float(found["percent"]) / 100, read_count(found["count"], place)))
    total = sum(source.share for source in sources)
    if abs(total - 1) > 0.005:
        raise UserError(f"{place}: the shares add up to {total:.1%}, and not to 100%.")
    return tuple(sources)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def _filled(record: Record, name: str) -> str:
    """Return the text of a cell in an optional column, which must then be filled in every row."""
    if _is_empty(record[name]):
        raise UserError(f"{record.place}: {name} is empty. Give it in every row, or drop the column.")
    return str(record[name]).strip()


def _text(value: object, place: str) -> str:
    if value is None or not str(value).strip():
        raise UserError(f"{place} is empty.")
    return str(value)


def _require_positive(number: float, place: str) -> None:
    if number <= 0:
        raise UserError(f"{place} is {number:g}, and must be above 0.")


def _objectives(records: Sequence[Record]) -> list[str]:
    names = []
    spellings: dict[str, str] = {}
    for record in records:
        name = unicodedata.normalize("NFKC", _filled(record, "objective"))
        first = spellings.setdefault(name.casefold(), name)
        if first != name:
            raise UserError(f"{record.place}: objective is '{name}', and '{first}' above. Spell them alike.")
        names.append(name)
    return names

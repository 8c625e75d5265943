"""For tables whose columns may go by several names, and whose numbers people type in several ways."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from ambilm.errors import UserError
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.texts import read_records

NO_FIELD = "there is no field"
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class NoSuchField(UserError):
    """A file has none of the sets of fields that were tried."""


def open_with_any(
    path: str, ways: Sequence[tuple[str, ...]], encoding: str | None
) -> tuple[tuple[str, ...], Iterator[Record]]:
    """The first of `ways` whose fields the file has, and its rows. An error is about the first of them."""
    errors = []
    for names in ways:
        records = read_records(path, fields=names, encoding=encoding)
        try:
            first = next(records, None)
        except UserError as error:
            if NO_FIELD not in str(error):
                raise
            errors.append(error)
        else:
            return names, chain([first] if first else [], records)
    raise NoSuchField(str(errors[0]))


def is_number(cell: str) -> bool:
    return math.isfinite(_number(cell.replace(",", ".")))


def numbers(cells: Sequence[tuple[str, str]]) -> list[float]:
    """From each cell's place, for messages, and its text.

    Commas are decimal marks if no cell has a point, and some comma cannot be marking thousands.
    """
    decimal_comma = any("," in cell and not _THOUSANDS.fullmatch(cell) for _, cell in cells)
    commas = decimal_comma and not any("." in cell for _, cell in cells)
    found = []
    for place, cell in cells:
        if not math.isfinite(number := _number(cell.replace(",", ".") if commas else cell)):
            problem = "has a comma that could mean two things" if "," in cell else "is not a number"
            raise UserError(f"{place}: '{cell[:40]}' {problem}. Write every label as in 1234.5.")
        found.append(number)
    return found


def _number(cell: str) -> float:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan

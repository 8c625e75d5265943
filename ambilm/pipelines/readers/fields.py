"""For tables whose columns may go by several names, and whose numbers people type in several ways."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from ambilm.errors import UserError
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.texts import read_records

NO_FIELD = "there is no field"
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_FIRST_GROUP = r"[-+−]?[1-9]\d{0,2}"
_GROUPED = (
    re.compile(_FIRST_GROUP + r"(?P<mark>[,\s'’])\d{3}((?P=mark)\d{3})*(\.\d+)?"),  # 1,250,000.5
    re.compile(_FIRST_GROUP + r"(?P<mark>[.\s'’])\d{3}((?P=mark)\d{3})*,\d+"),  # 1.250.000,5
    re.compile(_FIRST_GROUP + r"(?P<mark>\.)\d{3}(\.\d{3})+"),  # 1.250.000
)
_EITHER_WAY = re.compile(_FIRST_GROUP + r",\d{3}")
"""A number such as 1,250, whose comma may mark decimals or thousands."""
_AMBIGUOUS = "has a comma that could mean two things"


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
    """A column's finite numbers, from each cell's place (for messages) and its text.

    Digits may be grouped. Other commas are decimal marks if no cell has a point, and some comma cannot be
    marking thousands.
    """
    texts = [_ungrouped(text.strip()) for _, text in cells]
    has_point = any("." in text for text in texts)
    has_decimal_comma = any("," in text and not _EITHER_WAY.fullmatch(text) for text in texts)
    decimal_comma = has_decimal_comma and not has_point
    found = []
    for (place, _), text in zip(cells, texts, strict=True):
        number = _number(text.replace(",", ".") if decimal_comma else text)
        if not math.isfinite(number):
            problem = _AMBIGUOUS if "," in text and is_number(text) else "is not a number"
            raise UserError(f"{place}: '{text[:40]}' {problem}. Write every number as in 1234.5.")
        found.append(number)
    return found


def count(text: str, place: str) -> float:
    """A large count, as in 1300000000, 1,300,000,000, 1.3e9, 1,3E+09 or 1.3B. `place` is for messages.

    A count is whole, so a comma before three last digits marks thousands, unless a suffix follows.
    """
    digits, unit = text.strip(), 1.0
    if digits[-1:].upper() in _SUFFIXES:
        digits, unit = digits[:-1].strip(), _SUFFIXES[digits[-1].upper()]
        if _EITHER_WAY.fullmatch(digits):
            raise UserError(f"{place}: '{text[:40]}' {_AMBIGUOUS}. Write it as in 1.3e9.")
    digits = digits.replace(",", "") if _EITHER_WAY.fullmatch(digits) else _ungrouped(digits)
    number = _number(digits.replace(",", ".")) * unit
    if not math.isfinite(number):
        raise UserError(f"{place}: '{text[:40]}' is not a number. Write it as in 1.3e9.")
    return number


def _ungrouped(text: str) -> str:
    """`text` without the marks between its groups of three digits, where they can be nothing else."""
    if not _EITHER_WAY.fullmatch(text):
        for pattern in _GROUPED:
            grouped = pattern.fullmatch(text)
            if grouped:
                return text.replace(grouped["mark"], "")
    return text


def _number(cell: str) -> float:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan

"""The options that parsers take, the rows that they yield, and how field names are matched."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, get_args

from ambilm.errors import UserError, suggest
from ambilm.io.progress import say
from ambilm.io.text import check_encoding, is_unicode

Unit = Literal["file", "line", "paragraph"]
Format = Literal["text", "json", "csv", "tsv"]

LONGEST = 1 << 26
"""The most characters in a document, a line or a cell."""
TOO_LONG = f"is longer than the limit of {LONGEST:,} characters"

_MISSING = object()


@dataclass(frozen=True)
class Reading:
    """The user's options for reading sources, as the flags of `prepare`. None stands for the default."""

    text_field: str | None = None
    split: Unit | None = None
    format: Format | None = None
    encoding: str | None = None
    skip_bad: bool = False

    def __post_init__(self) -> None:
        for name, value, kind in (("split", self.split, Unit), ("format", self.format, Format)):
            if value is not None and value not in get_args(kind):
                raise UserError(f"There is no {name} '{value}'. {suggest(value, get_args(kind))}")
        if self.encoding is not None:
            object.__setattr__(self, "encoding", check_encoding(self.encoding))


@dataclass
class Trace:
    """Running totals and notices, shared by the parsers while they read."""

    consumed: int = 0
    """Bytes taken from the current source."""
    inflated: int = 0
    """Bytes that those have been decompressed to."""
    plain: bool = False
    """Whether any file was plain text, to which `--split` applies."""
    structured: bool = False
    """Whether any file had fields, to which `--text-field` applies."""
    said: set[str] = field(default_factory=set)

    def note(self, kind: str, message: str) -> None:
        """Print `message`, unless one of this `kind` has been printed."""
        if kind not in self.said:
            self.said.add(kind)
            say(message)


@dataclass(frozen=True)
class Request:
    """The user's options, what the calling code needs from each file, and the totals so far."""

    reading: Reading
    trace: Trace
    fields: tuple[str, ...] = ()
    """The fields that are required. A table's header is the line that names them."""
    documents: bool = False
    """Whether only the text is wanted. Then a file may be plain text, and other columns are left unread."""
    columns: tuple[str, ...] | None = None
    """The names of a table that has no header."""
    quoted: bool | None = None
    """Whether quotation marks enclose a table's cells. None: yes in CSV, and by the content in TSV."""
    flags: bool = False
    """Whether the command has the flags of `prepare`, so that messages may suggest them."""
    has_encoding: bool = True
    """Whether the caller passes on an `--encoding`, so that messages may suggest that flag."""
    lines: bool = False
    """Whether plain text gives a `Line` for each line. Unless `documents` is set, a table does so too."""
    class_names: bool = False
    """Whether numbered classes are replaced by their names, where a dataset from the hub stores those."""

    def offer(self, advice: str) -> str:
        """`advice` about a flag, or "" if the command has no such flags."""
        return advice if self.flags else ""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that gives no document."""

    place: str
    reason: str
    bad: bool = True
    """False if the row is merely empty, so that nothing is lost."""


@dataclass(slots=True)
class Record:
    """One row. Names match whatever their case, and `a.b` reaches into a nested object."""

    fields: Mapping[str, Any]
    """Cells of a CSV or TSV file are strings. JSON and Parquet values keep their types."""
    file: str
    line: int
    unit: str = "line"
    _matched: dict[str, str | None] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def __contains__(self, name: str) -> bool:
        return self.get(name, _MISSING) is not _MISSING

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name, _MISSING)) is _MISSING:
            raise UserError(f"{self.place}: {no_field(name, self.fields)}.")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        key = name if name in self.fields else self._loose_match(name)
        if key is not None:
            return self.fields[key]
        outer, dot, inner = name.partition(".")
        if dot and isinstance(nested := self.get(outer), dict):
            return Record(nested, self.file, self.line, self.unit).get(inner, default)
        return default

    def text(self, name: str) -> str:
        """A field as a string. A number is converted; null, a list or an object is refused."""
        value = self[name]
        if isinstance(value, int | float):
            return str(value)
        if problem := not_text(value):
            raise UserError(f"{self.place}: '{name}' {problem}.")
        return str(value)

    def entries(self, name: str, *, nonempty: bool = False) -> list[Any]:
        """A field that must be a list."""
        if not isinstance(values := self[name], list):
            raise UserError(f"{self.place}: '{name}' must be a list, as JSON and Parquet can hold.")
        if nonempty and not values:
            raise UserError(f"{self.place}: '{name}' must be a list with something in it.")
        return values

    def texts(self, name: str, *, nonempty: bool = False) -> list[str]:
        """A list of strings. As in `text`, a number is spelled out."""
        entries = self.entries(name, nonempty=nonempty)
        values = [str(value) if isinstance(value, int | float) else value for value in entries]
        if problem := next(filter(None, map(not_text, values)), None):
            raise UserError(f"{self.place}: an entry of '{name}' {problem}.")
        return values

    def records(self, name: str, *, nonempty: bool = False) -> list["Record"]:
        """A list of nested objects, each of which reports its mistakes at this row's place."""
        values = self.entries(name, nonempty=nonempty)
        if not all(isinstance(value, dict) for value in values):
            raise UserError(f"{self.place}: each entry of '{name}' must be an object.")
        return [Record(value, self.file, self.line, self.unit) for value in values]

    def _loose_match(self, name: str) -> str | None:
        """The field that `name` matches. It is remembered, since finding it goes through all the fields."""
        if self._matched is None:
            self._matched = {}
        if name not in self._matched:
            self._matched[name] = match_field(name, self.fields, self)
        return self._matched[name]


class Line(Record):
    """A line of plain text, blank or not, as the field `text` and without its newline."""


RecordOrSkip = Record | Skipped


@lru_cache(maxsize=1024)  # every row of a file has the same names
def fold(name: str) -> str:
    """A field's name with case and spacing normalised: `Answer Key` becomes `answer_key`."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def match_field(name: str, names: Collection[str], where: "Record | str") -> str | None:
    """The entry of `names` that equals `name`, exactly or else after `fold`. `where` is for messages."""
    if name in names:
        return name
    matches = [other for other in names if fold(other) == fold(name)]
    if len(matches) > 1:
        place = where if isinstance(where, str) else where.place
        raise UserError(f"{place}: '{name}' could be any of {_listed(matches)}. Name one exactly.")
    return matches[0] if matches else None


def refuse_namesakes(names: Iterable[str], wanted: Collection[str], place: str) -> None:
    """Refuse a table that has a `wanted` column twice. If none is wanted, every column counts."""
    counts = Counter(filter(None, names))
    for name in wanted or counts:
        if counts[match_field(name, counts, place) or ""] > 1:
            raise UserError(f"{place}: two columns are called '{name}'. Rename one.")


def no_field(name: str, names: Iterable[str]) -> str:
    return f"there is no field '{name}'. The fields are: {_listed(names) or 'none'}"


def not_text(value: object) -> str | None:
    """Why `value` cannot be a document, such as "is null, not text". None if it can be one."""
    if not isinstance(value, str):
        kinds = {type(None): "null", list: "a list", dict: "an object", int: "a number", float: "a number"}
        return f"is {kinds.get(type(value), f'of type {type(value).__name__}')}, not text"
    if len(value) > LONGEST:
        return TOO_LONG
    return None if is_unicode(value) else "holds a lone surrogate, which is half of a character"


def whole_lines(text: Iterable[str]) -> Iterator[str | None]:
    """Join fragments into lines, newline included. A line over `LONGEST` gives None, and is never held."""
    fragments = iter(text)
    for line in fragments:
        if line[-1] == "\n":
            yield line
            continue
        while line[-1] != "\n" and len(line) <= LONGEST and (more := next(fragments, "")):
            line += more
        yield line if len(line.removesuffix("\n")) <= LONGEST else None
        while line[-1] != "\n":  # pass over the rest of a line that was too long
            line = next(fragments, "\n")


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names]
    return ", ".join(shown[:30]) + (f" and {len(shown) - 30} more" if len(shown) > 30 else "")

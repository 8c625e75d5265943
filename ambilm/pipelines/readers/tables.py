"""CSV and TSV as spreadsheets and scripts write them. Cells stay strings: `007` is not made a number."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from ambilm.errors import UserError
from ambilm.io.text import TextStream
from ambilm.pipelines.readers import rows
from ambilm.pipelines.readers.rows import LONGEST, TOO_LONG, Line, Record, Request, Skipped

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\U0010ffff"
"""Stands in for the separator where there is none, so that a comma in the text stays in it."""
_HEADER_LINES = 30
"""The header is looked for in this many lines."""
_SAMPLE_LINES = 1000
"""This many lines decide whether a TSV file quotes its cells."""
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+(?:"(?![^\t\n])|\Z)')

Cells = tuple[int, int, list[str] | csv.Error]
"""A row's first and last line, and its cells or why it has none."""


class _LineTooLong(Exception):
    pass


@dataclass(frozen=True)
class _Header:
    lines: int
    """How many lines the header and any title above it take."""
    names: list[str]
    separator: str
    spaced: bool = False
    """Whether a space follows each separator."""


def recognises(start: str, fields: Sequence[str]) -> bool:
    """Whether a file's `start` looks like a table: a header that names `fields`, then a row of its width."""
    if not (fields and fields[0].casefold() in start[:4096].casefold()):
        return False
    lines = [f"{line}\n" for line in start.split("\n", _HEADER_LINES)[:_HEADER_LINES]]
    header = next((found for found in _candidates(lines[:5]) if _names_all(found, fields)), None)
    if not header or len(header.names) < 2 or header.spaced or any(" " in name for name in header.names[1:]):
        return False
    below = (cells for *_, cells in _parse(lines[header.lines :], header, 0, True) if cells != [])
    return isinstance(first := next(below, None), list) and _fits(first, header)


def read(text: TextStream, name: str, request: Request, tabs: bool) -> Iterator[Record | Skipped]:
    """The rows below the header. `tabs` says that the file's name or `--format` promises TSV."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
    lines = _lines(text)
    try:
        top = list(islice(lines, _HEADER_LINES))
        blank = not any(map(str.strip, top))
        while blank and (line := next(lines, "")):
            top.append(line)
            blank = line.isspace()
        if blank:
            return
        header = _find_header(top, name, request, text, tabs)
        if any(line.strip() for line in top[: max(header.lines - 1, 0)]):
            notice = f"Taking line {header.lines} of {name} as its header, and what is above as a title."
            request.trace.note("title", notice)
        quoted = {"csv": True, "tsv": False}.get(request.reading.format or "", request.quoted)
        body = chain(top[header.lines :], lines)
        if quoted is None and (header.separator == "\t" or (tabs and header.separator == _ONE_COLUMN)):
            parsed = _parse_tsv(body, header, name, request)
        else:
            parsed = _parse(body, header, header.lines, quoted is None or quoted)
        names = header.names
        for first, last, cells in parsed:
            if isinstance(cells, list) and not any(cell.strip() for cell in cells):
                if request.lines and (len(cells) > 1 or len(names) == 1):  # a row, and no mere blank line
                    yield Line({"text": ""}, name, first)
                continue
            place = f"{name}, line {first}" + (f" to {last}" if last > first else "")
            if isinstance(cells, csv.Error):
                unpaired = "a cell's quotation marks do not pair up"
                yield Skipped(place, f"a cell {TOO_LONG}" if "limit" in str(cells) else unpaired)
            elif fault := text.fault("".join(cells)):
                yield Skipped(f"{name}, line {first + fault[0]}", fault[1])
            elif not _fits(cells, header):
                cause = "A separator or line break in a cell needs quotation marks around it"
                yield Skipped(place, f"it has {len(cells)} cells under {len(names)} names. {cause}")
            elif len(cells) > 1 and cells[0].lstrip("\ufeff") == names[0] and cells[1:] == names[1:]:
                yield Skipped(place, "it repeats the header", bad=False)
            else:
                yield Record(dict(zip(names, cells, strict=False)), name, first)
    except _LineTooLong as error:
        yield Skipped(f"{name}, line {error} to its end", f"the line {TOO_LONG}")


def _lines(text: TextStream) -> Iterator[str]:
    for number, line in enumerate(rows.whole_lines(text), 1):
        if line is None:
            raise _LineTooLong(number)
        yield line


def _find_header(top: Sequence[str], name: str, request: Request, text: TextStream, tabs: bool) -> _Header:
    """The header among the `top` lines of a file, which may begin with a title."""
    found = list(_candidates(top, "\t" if request.reading.format == "tsv" else _SEPARATORS))
    if request.columns is not None:
        width = len(request.columns)
        fitting = (h.separator for h in found if width > 1 and len(h.names) == width)
        separator = "\t" if tabs and "\t" in "".join(top) else next(fitting, ",")
        return _Header(0, list(request.columns), separator if width > 1 else _ONE_COLUMN)
    if not found:
        raise UserError(f"{name} has no header that names its columns.")
    named = [header for header in found if _names_all(header, request.fields)]
    if request.documents and named and any(_is_header_of(earlier, named[0]) for earlier in found):
        named = []  # that was a row in which a cell happens to say "text"
    # A line with one cell may be a title or a one-column header, so prefer a wider line that the rows fit.
    wide = [h for h in named if len(h.names) > 1 and (h is named[0] or _fits_rows_below(h, top))]
    if not named:
        likely = next((h for h in found if len(h.names) > 1 and _fits_rows_below(h, top)), found[0])
        if fault := text.fault(top[likely.lines - 1]):
            raise UserError(f"{name}, line {likely.lines}: {fault[1]}.")
        missing = next((field for field in request.fields if not _names_all(likely, [field])), None)
        if missing is None:
            raise UserError(f"{name} has no header that names its columns.")
        fix = request.offer(" Choose one with --text-field, or pass --format text if there is no header.")
        raise UserError(f"{name}, line {likely.lines}: {rows.no_field(missing, likely.names)}.{fix}")
    header = (wide or named)[0]
    rows.refuse_namesakes(header.names, request.fields, f"{name}, line {header.lines}")
    return header


def _is_header_of(earlier: _Header, row: _Header) -> bool:
    """Whether `earlier` gives each of the row's columns a one-word name, as no title would."""
    words = all(name.isidentifier() for name in earlier.names[1:]) and " " not in earlier.names[0]
    return words and earlier.lines < row.lines and len(earlier.names) == len(row.names) > 1


def _candidates(lines: Sequence[str], separators: str = _SEPARATORS) -> Iterator[_Header]:
    """Each line as a header, divided by the separator that it has most of."""
    for number, line in enumerate(lines, 1):
        if not line.strip() or re.fullmatch(r'"?sep=."?\n?', line):
            continue
        bare = re.sub(r'"[^"]*"', "", line)
        separator = "\t" if "\t" in bare else max(separators, key=bare.count)
        separator = separator if separator in bare else _ONE_COLUMN
        cells = next(csv.reader([line[: 1 << 16].rstrip("\n")], delimiter=separator, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        while len(names) > 1 and not names[-1]:
            names.pop()
        spaced = separator != "\t" and 0 < bare.count(separator) == bare.count(f"{separator} ")
        yield _Header(number, names, separator, spaced)


def _names_all(header: _Header, fields: Sequence[str]) -> bool:
    return any(header.names) and set(map(rows.fold, fields)) <= set(map(rows.fold, header.names))


def _fits_rows_below(header: _Header, top: Sequence[str]) -> bool:
    """Whether most of the rows below `header` have its width."""
    below = (cells for *_, cells in _parse(top[header.lines :], header, 0, header.separator != "\t"))
    fits = [_fits(cells, header) for cells in below if isinstance(cells, list) and any(cells)]
    return 2 * sum(fits) > len(fits)


def _fits(cells: Sequence[str], header: _Header) -> bool:
    """Whether a row has a cell for each name, and nothing but empty cells beyond them."""
    return len(cells) >= len(header.names) and not any(cell.strip() for cell in cells[len(header.names) :])


def _parse(lines: Iterable[str], header: _Header, before: int, quoted: bool) -> Iterator[Cells]:
    """Parse `lines`, which follow `before` lines of the file. An error is yielded, and parsing goes on."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=header.separator, quoting=quoting, skipinitialspace=header.spaced, strict=True
    )
    while True:
        first = before + reader.line_num + 1
        try:
            cells: list[str] | csv.Error = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        yield first, before + reader.line_num, cells


def _parse_tsv(lines: Iterator[str], header: _Header, name: str, request: Request) -> Iterator[Cells]:
    """Parse TSV, in which spreadsheets quote cells and scripts do not.

    From the first quotation mark on, a sample is parsed both ways, and the way with fewer malformed rows
    wins. On a tie the cells count as quoted if every quotation mark is where a spreadsheet would put it.
    """
    for before, line in enumerate(lines, header.lines):
        if '"' not in line:
            yield before + 1, before + 1, line.removesuffix("\n").split(header.separator)
            continue
        sample = [line, *islice(lines, _SAMPLE_LINES)]
        quoted, bare = (list(_parse(sample, header, before, choice)) for choice in (True, False))
        complete = slice(-1 if len(sample) > _SAMPLE_LINES else None)  # the last row may be cut off
        misfits = [
            sum(not isinstance(c, list) or (any(c) and not _fits(c, header)) for *_, c in way[complete])
            for way in (quoted, bare)
        ]
        tidy = '"' not in _QUOTED_CELL.sub("", "".join(sample))
        if tidy and misfits == [0, 0] and len(quoted) < len(bare) and len(header.names) > 1:
            fix = request.offer(" Pass --format csv if they enclose cells, or --format tsv if they are text.")
            raise UserError(f"{name}, line {before + 1}: the quotation marks can be read in two ways.{fix}")
        is_quoted = misfits[0] < misfits[1] or (misfits[0] == misfits[1] and tidy)
        yield from _parse(chain(sample, lines), header, before, is_quoted)

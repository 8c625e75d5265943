"""The entry points: read sources as documents or as records."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from types import EllipsisType
from typing import Any

from ambilm.errors import UserError
from ambilm.pipelines.readers import rows
from ambilm.pipelines.readers.archives import Unpacker
from ambilm.pipelines.readers.columnar import read_dataset
from ambilm.pipelines.readers.rows import Line, Reading, Record, Request, Skipped, Trace
from ambilm.pipelines.readers.sources import SourceFile, find_sources
from ambilm.pipelines.readers.streams import Stream, fetch


def read_texts(sources: str | Path | Sequence[str | Path], **options: Any) -> Iterator[str]:
    """The documents that `prepare` would find with these `Reading` options, without the empty ones.

    A bad row is an error.
    """
    reading, trace = Reading(**options), Trace()
    files = find_sources([sources] if isinstance(sources, str | Path) else sources)
    items = (item for file in files for item in read_source(file, reading, trace, flags=False))
    return (item for item in items if isinstance(item, str))


def read_every_text(source: str, **options: Any) -> Iterator[str]:
    """As `read_texts`, but plain text is divided into lines unless `split` says otherwise, and an empty row
    or line gives "". So text i is always row i. Only the blank lines that end a file are left out."""
    reading, trace = Reading(**options), Trace()
    field = reading.text_field or "text"
    request = Request(reading, trace, (field,), documents=True, lines=reading.split in (None, "line"))
    for file in find_sources([source]):
        blank_lines = 0
        for row in _rows(file, request):
            if trace.plain and reading.text_field and not trace.structured:
                raise UserError(f"{file.name} is plain text, which has no fields. Leave out --text-field.")
            text = (
                _document(row, "text" if isinstance(row, Line) else field, request)
                if isinstance(row, Record)
                else row
            )
            if isinstance(text, Skipped) and text.bad:
                raise UserError(f"{text.place}: {text.reason}.")
            if isinstance(text, Skipped) and isinstance(row, Line):
                blank_lines += 1
            elif isinstance(row, Record | str) or reading.split == "file":
                yield from [""] * blank_lines
                yield text if isinstance(text, str) else ""
                blank_lines = 0
    if reading.split and trace.structured and not trace.plain:
        raise UserError(f"{source} has rows, and --split is for plain text. Leave it out.")


def read_lines_or_records(path: str, encoding: str | None = None) -> Iterator[Record]:
    """The rows of JSON or Parquet, with the names of any numbered classes, and the `Line`s of other text."""
    return _records(path, Request(Reading(encoding=encoding), Trace(), lines=True, class_names=True))


def read_records(
    path: str | Path,
    *,
    fields: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    quoted: bool | None = None,
    encoding: str | EllipsisType | None = ...,
) -> Iterator[Record]:
    """The rows of a CSV, TSV, JSON, JSONL or Parquet source. A bad row is an error.

    Every row must have `fields`, which also find a header beneath a title. `columns` names the cells of a
    table that has no header. `quoted=False` makes quotation marks ordinary text, as in GLUE's files; by
    default a TSV file's content decides. Messages suggest `--encoding` only to a caller that passes one on,
    even if it is None.
    """
    names = None if columns is None else tuple(columns)
    reading = Reading(encoding=None if encoding is ... else encoding)
    has_encoding = encoding is not ...
    request = Request(
        reading, Trace(), tuple(fields), columns=names, quoted=quoted, has_encoding=has_encoding
    )
    return _records(path, request)


def _records(path: str | Path, request: Request) -> Iterator[Record]:
    for source in find_sources([path]):
        for row in _rows(source, request):
            if isinstance(row, Record):
                if missing := [field for field in request.fields if field not in row]:
                    raise UserError(f"{row.place}: {rows.no_field(missing[0], row.fields)}.")
                yield row
            elif isinstance(row, Skipped) and row.bad:
                raise UserError(f"{row.place}: {row.reason}.")


def read_source(
    source: SourceFile, reading: Reading, trace: Trace, flags: bool = True
) -> Iterator[str | Skipped]:
    """A document or a `Skipped` for each row. A bad row is an error, unless `reading.skip_bad` is set.

    With `flags`, messages suggest the flags of `ambilm prepare`.
    """
    field = reading.text_field or "text"
    request = Request(reading, trace, (field,), documents=True, flags=flags)
    for row in _rows(source, request):
        item = _document(row, field, request) if isinstance(row, Record) else row
        if isinstance(item, Skipped) and item.bad and not reading.skip_bad:
            raise UserError(f"{item.place}: {item.reason}.{request.offer(' Or skip it with --skip-bad.')}")
        yield item


def _rows(source: SourceFile, request: Request) -> Iterator[Record | Skipped | str]:
    trace = request.trace
    trace.consumed = trace.inflated = 0
    if source.location.is_dataset:
        trace.structured = True
        yield from read_dataset(source.location.text, request)
        return
    with closing(fetch(source)) as chunks:
        path = source.location.path if source.location.is_local else None
        stream = Stream(chunks, path=path, trace=trace)
        yield from Unpacker(request).rows(stream, source.name)


def _document(record: Record, field: str, request: Request) -> str | Skipped:
    value = record.get(field)
    if value is None and field not in record:
        fix = request.offer(". Choose one with --text-field")
        return Skipped(record.place, rows.no_field(field, record.fields) + fix)
    if problem := rows.not_text(value):
        return Skipped(record.place, f"'{field}' {problem}")
    return str(value) if value and not value.isspace() else Skipped(record.place, "it has no text", bad=False)

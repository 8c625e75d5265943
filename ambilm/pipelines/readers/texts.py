"""The entry points: read sources as documents or as records."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.io.storage import is_url
from ambilm.pipelines.readers import rows
from ambilm.pipelines.readers.archives import Unpacker
from ambilm.pipelines.readers.columnar import read_dataset
from ambilm.pipelines.readers.rows import Reading, Record, Request, Skipped, Trace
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


def read_records(
    path: str | Path,
    *,
    fields: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    quoted: bool | None = None,
    encoding: str | None = None,
) -> Iterator[Record]:
    """The rows of a CSV, TSV, JSON, JSONL or Parquet source. A bad row is an error.

    Every row must have `fields`, which also find a header beneath a title. `columns` names the cells of a
    table that has no header. `quoted=False` makes quotation marks ordinary text, as in GLUE's files; by
    default a TSV file's content decides.
    """
    names = None if columns is None else tuple(columns)
    request = Request(Reading(encoding=encoding), Trace(), tuple(fields), columns=names, quoted=quoted)
    for source in find_sources([path]):
        for row in _rows(source, request):
            if isinstance(row, Record):
                if missing := [field for field in fields if field not in row]:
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
    if source.is_dataset:
        trace.structured = True
        yield from read_dataset(source.location, request)
        return
    with closing(fetch(source)) as chunks:
        stream = Stream(chunks, path=None if is_url(source.location) else Path(source.location), trace=trace)
        yield from Unpacker(request).rows(stream, source.name)


def _document(record: Record, field: str, request: Request) -> str | Skipped:
    value = record.get(field)
    if value is None and field not in record:
        fix = request.offer(". Choose one with --text-field")
        return Skipped(record.place, rows.no_field(field, record.fields) + fix)
    if problem := rows.not_text(value):
        return Skipped(record.place, f"'{field}' {problem}")
    return str(value) if value and not value.isspace() else Skipped(record.place, "it has no text", bad=False)

"""Parquet, Arrow and Hugging Face datasets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from ambilm.errors import UserError
from ambilm.pipelines.readers.rows import Record, RecordOrSkip, Request, Skipped, match_field, no_field
from ambilm.pipelines.readers.streams import Stream, check_inflation

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\x00\x00", b"\xff\xff\xff\xff"
_BATCH_ROWS = 256


def recognises(head: bytes) -> bool:
    return head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read(stream: Stream, name: str, request: Request) -> Iterator[RecordOrSkip]:
    import pyarrow

    numbers = count(1)
    try:
        for batch in _batches(stream, name, request):
            request.trace.inflated += batch.nbytes
            check_inflation(name, request.trace)
            classes = _class_names(batch.schema) if request.class_names else {}
            for fields in batch.to_pylist():
                yield Record(_named(_as_text(fields), classes), name, next(numbers), "row")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        place = f"{name}, row {next(numbers)} to its end"
        yield Skipped(place, f"the file is damaged or cut short ({error})")


def download_dataset(location: str) -> None:
    """Into the Hugging Face cache, from which it is read under HF_HUB_OFFLINE=1. Streaming keeps no copy."""
    with _named_errors(location):
        _load(location, streaming=False)


def read_dataset(location: str, request: Request) -> Iterator[RecordOrSkip]:
    """Stream `hf:NAME`, `hf:NAME:CONFIG` or `hf:NAME:CONFIG:SPLIT`. The split is `train` unless named."""
    with _named_errors(location):
        dataset = _load(location, streaming=True)
        if dataset.column_names:
            dataset = dataset.select_columns(_columns(dataset.column_names, location, request))
        classes = (
            _class_names(dataset.features.arrow_schema) if request.class_names and dataset.features else {}
        )
        for number, fields in enumerate(dataset, 1):
            yield Record(_named(_as_text(fields), classes), location, number, "row")


def _load(location: str, streaming: bool) -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError(f"Reading {location} needs an extra: pip install 'ambilm[datasets]'") from None

    _, name, config, split = [*location.split(":", 3), "", ""][:4]
    streaming &= not datasets.config.HF_HUB_OFFLINE
    return datasets.load_dataset(name, config or None, split=split or "train", streaming=streaming)


@contextmanager
def _named_errors(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the library passes on the errors of every format and filesystem
        form = "hf:NAME[:CONFIG[:SPLIT]]"
        raise UserError(f"Cannot read {location}, which should be {form}: {error}") from error


def _batches(stream: Stream, name: str, request: Request) -> Iterator[Any]:
    """Arrow record batches of at most `_BATCH_ROWS` rows, with only the columns that are needed."""
    from pyarrow import ipc, parquet

    with stream.seekable_file() as file:
        if stream.head.startswith(_PARQUET):
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_inflation(name, request.trace, coming=sum(group.total_byte_size for group in groups))
            columns = _columns(table.schema_arrow.names, name, request)
            yield from table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            return
        if stream.head.startswith(_ARROW_FILE):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(file)
        columns = _columns(reader.schema.names, name, request)
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.select(columns).slice(start, _BATCH_ROWS)


def _columns(names: list[str], place: str, request: Request) -> list[str]:
    """Which of a table's columns to load: only the text for documents, and all of them for records."""
    needed = []
    for field in request.fields:
        column = match_field(field, names, place) or match_field(field.partition(".")[0], names, place)
        if column is None:
            fix = request.offer(" Choose with --text-field.")
            raise UserError(f"{place}: {no_field(field, names)}.{fix}")
        needed.append(column)
    return needed if request.documents else names


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """For each column of lists of numbered classes: their names, which `datasets` keeps in the schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = (stored.get("info") or {}).get("features") or {}
    inner = {
        key: each[0] if isinstance(each, list) else each.get("feature") for key, each in features.items()
    }
    named = {key: each.get("names") for key, each in inner.items() if isinstance(each, dict)}
    return {key: dict(enumerate(names)) for key, names in named.items() if isinstance(names, list)}


def _named(fields: dict[str, Any], classes: dict[str, dict[int, str]]) -> dict[str, Any]:
    listed = (key for key in classes if isinstance(fields.get(key), list))
    return fields | {key: [classes[key].get(each, each) for each in fields[key]] for key in listed}


def _as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Decode the strings that older writers store as bytes. Any that is not UTF-8 is refused later."""
    for key, value in fields.items():
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):
                fields[key] = value.decode()
    return fields

"""Parquet, Arrow and Hugging Face datasets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import IO, Any

from ambilm.errors import UserError
from ambilm.pipelines.readers.rows import (
    Record,
    RecordOrSkip,
    Request,
    Skipped,
    match_field,
    no_field,
    refuse_namesakes,
)
from ambilm.pipelines.readers.streams import Stream, check_inflation, inflation_limit

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\x00\x00", b"\xff\xff\xff\xff"
_BATCH_ROWS = 256


def recognises(head: bytes) -> bool:
    return head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read(stream: Stream, name: str, request: Request) -> Iterator[RecordOrSkip]:
    import pyarrow

    numbers = count(1)
    try:
        for batch in _batches(stream, name, request):
            request.trace.inflated += batch.num_rows + sum(map(_unpacked_size, batch.columns))
            check_inflation(name, request.trace)
            classes = _class_names(batch.schema) if request.class_names else {}
            for fields in batch.to_pylist():
                yield Record(_named(_as_text(fields), classes), name, next(numbers), "row")
    except MemoryError:
        place = f"{name}, row {next(numbers)} to its end"
        yield Skipped(place, "the file asks for more memory than there is, as a damaged one may")
    # Python's own errors come from values that it cannot hold, such as a date after the year 9999.
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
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
    with stream.seekable_file() as file:
        if stream.head.startswith(_PARQUET):
            yield from _parquet_batches(file, name, request)
        else:
            yield from _arrow_batches(file, stream.head.startswith(_ARROW_FILE), name, request)


def _parquet_batches(file: IO[bytes], name: str, request: Request) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    sizes = [group.total_byte_size for group in groups]
    check_inflation(name, request.trace, coming=sum(sizes))
    columns = _columns(table.schema_arrow.names, name, request)
    # Every row may repeat one value that takes up its whole group, and even then a batch must fit the limit.
    rows = min(inflation_limit(request.trace) // max([1, *sizes]), _BATCH_ROWS)
    yield from table.iter_batches(max(rows, 1), columns=columns, use_threads=False)


def _arrow_batches(file: IO[bytes], has_index: bool, name: str, request: Request) -> Iterator[Any]:
    from pyarrow import ipc

    if has_index:
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = ipc.open_stream(file)
    columns = _columns(reader.schema.names, name, request)
    for batch in batches:
        batch.validate(full=True)  # pyarrow would follow a damaged offset out of its buffer
        check_inflation(name, request.trace, coming=batch.num_rows)  # nulls take no room
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.select(columns).slice(start, _BATCH_ROWS)


def _unpacked_size(array: Any) -> int:
    """About how many bytes an Arrow array's values take once nothing is shared between them."""
    import pyarrow
    from pyarrow import compute

    if isinstance(array, pyarrow.StructArray):
        return sum(map(_unpacked_size, array.flatten()))
    if type(array) in (pyarrow.ListArray, pyarrow.LargeListArray, pyarrow.FixedSizeListArray):
        return _unpacked_size(array.flatten())
    strings = (pyarrow.StringArray, pyarrow.LargeStringArray, pyarrow.BinaryArray, pyarrow.LargeBinaryArray)
    if isinstance(array, pyarrow.DictionaryArray) and isinstance(array.dictionary, strings):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths, min_count=0).as_py())
    return max(int(array.nbytes), len(array))


def _columns(names: list[str], place: str, request: Request) -> list[str]:
    """Which of a table's columns to load: only the text for documents, and all of them for records."""
    needed = []
    for field in request.fields:
        column = match_field(field, names, place) or match_field(field.partition(".")[0], names, place)
        if column is None:
            fix = request.offer(" Choose with --text-field.")
            raise UserError(f"{place}: {no_field(field, names)}.{fix}")
        needed.append(column)
    refuse_namesakes(names, needed if request.documents else (), place)
    return needed if request.documents else names


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """For each column of lists of numbered classes: their names, which `datasets` keeps in the schema."""
    try:
        stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    except RecursionError:
        return {}
    match stored:
        case {"info": {"features": dict(features)}}:
            pass
        case _:
            return {}
    classes = {}
    for column, feature in features.items():
        match feature:
            case [{"names": list(names)}] | {"feature": {"names": list(names)}}:
                classes[column] = dict(enumerate(names))
    return classes


def _named(fields: dict[str, Any], classes: dict[str, dict[int, str]]) -> dict[str, Any]:
    """A row's fields, with each numbered class replaced by its name."""
    for column, names in classes.items():
        values = fields.get(column)
        if isinstance(values, list):
            fields[column] = [
                names.get(value, value) if isinstance(value, int) else value for value in values
            ]
    return fields


def _as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Decode the strings that older writers store as bytes. Any that is not UTF-8 is refused later."""
    for key, value in fields.items():
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):
                fields[key] = value.decode()
    return fields

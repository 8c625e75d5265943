"""The readers of files against their writers, and against files that nothing would write."""

import csv
import datetime
import gzip
import io
import json
import struct
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import ipc

from ambilm.errors import UserError
from ambilm.io.text import is_unicode
from ambilm.pipelines.readers.texts import read_every_text, read_lines_or_records, read_records, read_texts
from tests.fuzz.limits import json_values, read_or_refused, texts_of, within_limits
from tests.pipelines.writers import COMPRESSORS, arrow_of, parquet_of, save_somehow, tar_of, zip_of

# Every line end is read as \n, and a file that is rich in control characters is not text.
letters = st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from("\n\t\"',;| \\")
documents = st.lists(st.text(letters, min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=5)


def read_in_every_way(path, **options):
    with read_or_refused():
        assert all(is_unicode(text) for text in read_texts(path, skip_bad=True, **options))
    with read_or_refused():
        assert all(is_unicode(text) for text in read_every_text(path, **options))
    with read_or_refused():
        list(read_records(path))
    with read_or_refused():
        list(read_records(path, columns=["a", "b"]))
    with read_or_refused():
        list(read_lines_or_records(path))


@given(documents, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]), st.sampled_from(",;\t|"))
def test_a_table_gives_back_the_cells_that_csv_wrote(save, texts, encoding, separator):
    rows = [
        [str(number), text, other]
        for number, (text, other) in enumerate(zip(texts, texts[::-1], strict=True))
    ]
    csv.writer(written := io.StringIO(), delimiter=separator).writerows([["id", "text", "other"], *rows])
    found = read_records(save("a.csv", written.getvalue().encode(encoding)), quoted=True)
    assert [list(record.fields.values()) for record in found] == rows


@given(
    st.lists(
        st.dictionaries(st.text(max_size=3), json_values, min_size=1, max_size=2), min_size=1, max_size=3
    ),
    st.sampled_from([None, 0, 2, "lines"]),
)
def test_json_gives_back_the_values_that_json_wrote(save, rows, indent):
    written = "\n".join(map(json.dumps, rows)) if indent == "lines" else json.dumps(rows, indent=indent)
    found = [record.fields for record in read_records(save("a.json", written))]
    assert json.dumps(found) == json.dumps(rows)  # as text, since NaN equals nothing


@settings(max_examples=settings().max_examples // 2)
@given(
    st.integers(-40, 40), st.sampled_from(['é北🙂"\\', -1.25e-7, None, True, float("-inf")]), st.booleans()
)
def test_a_json_value_may_straddle_the_end_of_what_is_read_at_once(save, shift, value, escape):
    rows = [{"text": "x" * (2**20 - 40 + shift)}, {"text": "y", "value": value}, {"text": "z"}]
    found = read_records(save("a.json", json.dumps(rows, ensure_ascii=escape)))
    assert [record.fields for record in found] == rows


@given(
    documents,
    st.sampled_from(["parquet", "stream", "file", "tar", "zip"]),
    st.sampled_from([None, *COMPRESSORS]),
)
def test_a_container_gives_back_its_documents(save, texts, kind, compression):
    members = {f"{number}.json": json.dumps({"text": text}).encode() for number, text in enumerate(texts)}
    writers = {
        "parquet": lambda: parquet_of({"text": texts}),
        "stream": lambda: arrow_of(pa.table({"text": texts})),
        "file": lambda: arrow_of(pa.table({"text": texts}), ipc.new_file),
        "tar": lambda: tar_of(members),
        "zip": lambda: zip_of(members),
    }
    content = COMPRESSORS.get(compression, bytes)(writers[kind]())
    assert list(read_texts(save("data", content))) == texts


@given(
    texts_of(
        *'\n\n\r\t,,;|""{}[]: \\\0\ufeff\udcff\x85',
        "text",
        "Text",
        "a",
        '"text":',
        "sep=;\n",
        "1e999",
        "\\ud83d",
    ),
    st.sampled_from(["a.txt", "a.csv", "a.tsv", "a.json"]),
    st.sampled_from(["", "text\n", "id,text\n", "id\ttext\n", '{"text": ', '[{"text": "a"},']),
    st.sampled_from([None, "line", "paragraph"]),
    st.sampled_from([None, None, "text", "json", "csv", "tsv"]),
)
def test_any_text_is_read_or_refused(save, text, name, start, split, format):
    read_in_every_way(save(name, start + text), split=split, format=format)


@given(
    st.sampled_from(
        [b"", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0", b"\xef\xbb\xbf", b"\x1b$B", b"+2", b"\\u"]
    ),
    st.binary(max_size=12),
    st.sampled_from([None, "utf-16", "utf-32", "utf-7", "gb18030", "iso2022_jp", "cp1252", "cp037", "hz"]),
)
def test_any_bytes_are_decoded_or_refused(save, start, rest, encoding):
    read_in_every_way(save("a.txt", start + rest), encoding=encoding)


def _zip_with(method):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr(zipfile.ZipInfo("é.txt"), "one two", method)
    return buffer.getvalue()


_TABLE = pa.table({"text": ["one", "two"], "tags": [[0], [1]], "day": [datetime.date(2020, 1, 1)] * 2})
_TABLE = _TABLE.replace_schema_metadata(
    {"huggingface": '{"info": {"features": {"tags": [{"names": ["O"]}]}}}'}
)
pq.write_table(_TABLE, _PARQUET := io.BytesIO(), compression="none")
BINARY_FILES = [
    *(_zip_with(method) for method in (zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)),
    *(compress(b"one two") for compress in COMPRESSORS.values()),
    tar_of({"é.txt": b"one"})[:2560],
    arrow_of(_TABLE),
    arrow_of(_TABLE, ipc.new_file),
    _PARQUET.getvalue(),
]


@given(st.sampled_from(range(len(BINARY_FILES))), st.randoms(use_true_random=True))
def test_a_binary_file_with_changed_bytes_is_read_or_refused(save, which, rng):
    content = bytearray(BINARY_FILES[which])
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    read_in_every_way(save("data", bytes(content)))


@given(st.randoms(use_true_random=True))
def test_any_saved_file_with_a_piece_moved_is_read_or_refused(save, rng):
    name, content = save_somehow(["one, two", 'a "b"\nc', "北京"], rng)
    start, end, to = (rng.randrange(len(content)) for _ in range(3))
    read_in_every_way(save(name, content[:to] + content[start:end] + content[to:]))


@given(
    st.sampled_from(["size", "path", "hdrcharset", "GNU.sparse.map", "GNU.sparse.size", "GNU.sparse.major"]),
    st.sampled_from(["", "x", "-1", "1", "0,1", "1,-5", "9" * 30, "/", ".", "a/..", "\0"]),
    st.booleans(),
)
def test_a_tar_with_any_extended_header_is_read_or_refused(save, key, value, sparse):
    header = tarfile.TarInfo("a.txt")
    header.size, header.pax_headers = 3, ({"GNU.sparse.map": "0,3"} if sparse else {}) | {key: value}
    read_in_every_way(save("a.tar", header.tobuf() + b"one".ljust(2048, b"\0")))


@given(json_values, st.integers(0, 4))
def test_a_dataset_with_any_metadata_is_read_or_refused(save, value, depth):
    for key in ["info", "features", "tags", "feature"][:depth][::-1]:
        value = {key: value}
    table = _TABLE.replace_schema_metadata({"huggingface": json.dumps(value)})
    with read_or_refused():
        list(read_lines_or_records(save("a.arrow", arrow_of(table))))


def test_json_of_any_depth_is_read_or_refused(save):
    lines = "\n".join("[" * depth + "]" * depth for depth in range(700, 1100))
    with within_limits():
        assert list(read_texts(save("a.jsonl", f'{{"text": "a"}}\n{lines}'), skip_bad=True)) == ["a"]


def _parquet(table, **options):
    pq.write_table(table, buffer := io.BytesIO(), compression="zstd", **options)
    return buffer.getvalue()


def _with_endless_nulls(column):
    """Nulls take no room, so only their count is changed."""
    content = arrow_of(pa.table({"text": column}))
    return content.replace(struct.pack("<q", 0x1234), struct.pack("<q", 2**50))


def _one_long_value_in_every_row():
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 256), pa.array(["a" * 8_000_000]))
    return pa.table({"text": column})


RUNAWAYS = {
    "a wide header": lambda: ("a.csv", (",".join(map(str, range(12_000))) + "\n") * 2),
    "a member's long name": lambda: ("a.tar", tar_of({"a" + ".gz" * 40_000 + "x": b"one"})),
    "a chain of extended headers": lambda: ("a.tar", tar_of({"é": b""})[:1024] * 2000),
    "a member without a name": lambda: ("a.zip", zip_of({"a": b"one"}).replace(b"a", b"\0")),
    "a date out of range": lambda: ("a.parquet", parquet_of({"text": pa.array([2**31 - 1], pa.date32())})),
}


@pytest.mark.parametrize("case", RUNAWAYS)
def test_a_small_file_cannot_ask_for_endless_work(save, case):
    read_in_every_way(save(*RUNAWAYS[case]()))


BOMBS = {
    "rows of nulls": lambda: _with_endless_nulls(pa.nulls(0x1234)),
    "a list of nulls": lambda: _with_endless_nulls(pa.array([[None] * 0x1234], pa.large_list(pa.null()))),
    "one value in Arrow": lambda: gzip.compress(arrow_of(_one_long_value_in_every_row())),
    "one value in Parquet": lambda: _parquet(_one_long_value_in_every_row(), store_schema=False),
}


@pytest.mark.parametrize("case", BOMBS)
def test_values_that_take_no_room_in_the_file_count_as_unpacked(save, case):
    path = save("data", BOMBS[case]())
    with within_limits(), pytest.raises(UserError, match="limit of 200 times"):
        list(read_records(path))


def test_two_columns_of_one_name_are_refused_and_not_merged(save):
    table = pa.table([["a"], ["b"]], ["text", "text"])
    for content in (arrow_of(table), _parquet(table)):
        with pytest.raises(UserError, match="two columns are called 'text'"):
            list(read_records(save("data", content)))

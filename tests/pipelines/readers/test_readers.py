import gzip
import json
import os
import random
import zipfile
from pathlib import Path

import pytest
import zstandard

from ambilm.errors import UserError
from ambilm.pipelines.readers.rows import LONGEST, Reading, Skipped, Trace
from ambilm.pipelines.readers.sources import find_sources
from ambilm.pipelines.readers.texts import read_records, read_source, read_texts
from tests.paths import PUBLIC_DATA
from tests.pipelines.writers import AWKWARD, COMPRESSORS, parquet_of, save_somehow, tar_of, zip_of

INAUGURAL = PUBLIC_DATA / "inaugural.zip"


@pytest.fixture
def read(tmp_path: Path):
    """Write a file and return its documents."""

    def read(name: str, content: str | bytes, **options) -> list[str]:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_texts(tmp_path / name, **options))

    return read


def items(path: Path, **options) -> list[str | Skipped]:
    return list(read_source(find_sources([path])[0], Reading(**options), Trace()))


def test_documents_survive_any_way_of_saving_them(read):
    for seed in range(400):
        rng = random.Random(seed)
        texts = ["".join(rng.choices(AWKWARD, k=rng.randint(1, 12))) for _ in range(rng.randint(1, 9))]
        texts = [text if text.strip() else "x" for text in texts]
        assert read(*save_somehow(texts, rng)) == texts, seed


def test_a_damaged_file_gives_a_message_and_never_a_crash(read):
    refused = 0
    for seed in range(400):
        rng = random.Random(seed)
        name, data = save_somehow(["one, two", 'a "b"\nc', "北京"], rng)
        at = rng.randrange(len(data))
        try:
            read(name, rng.choice([data[:at], data[:at] + rng.randbytes(2) + data[at + 2 :]]))
        except UserError as error:
            refused += 1
            assert name in str(error)
    assert refused > 200


@pytest.mark.parametrize("wrapper", [*COMPRESSORS, "tar", "zip", "parquet"])
def test_a_file_cut_anywhere_is_refused(read, wrapper: str):
    texts = [random.Random(n).randbytes(200).hex() for n in range(4)]
    members = {f"{n}.txt": text.encode() for n, text in enumerate(texts)}
    whole = {"tar": tar_of(members)[:4096], "zip": zip_of(members), "parquet": parquet_of({"text": texts})}
    data = whole.get(wrapper) or COMPRESSORS[wrapper]("\n".join(texts).encode())
    for cut in [*range(64, len(data), 64), len(data) - 1]:
        with pytest.raises(UserError, match=rf"a\.{wrapper}"):
            read(f"a.{wrapper}", data[:cut])


@pytest.mark.parametrize("wrapper", COMPRESSORS)
def test_joined_compressed_files_are_read_to_the_end(read, wrapper: str):
    data = b"".join(COMPRESSORS[wrapper](f'\ufeff{{"text": "{word}"}}\n'.encode()) for word in ("a", "b"))
    assert read("c4.json.gz", data) == ["a", "b"]


def test_plain_text_by_file_line_or_paragraph(read):
    content = "\ufeffone\u2028still\r\n two \r\n \r\n\r\nthree\r\n"
    assert read("a.txt", content) == ["one\u2028still\n two \n \n\nthree\n"]
    assert read("a.txt", content, split="line") == ["one\u2028still", " two ", "three"]
    assert read("a.txt", content, split="paragraph") == ["one\u2028still\n two ", "three"]


@pytest.mark.parametrize(
    "prose",
    ["Images, text, and video\nare one, two, three\n", "[1] A note\n", "{curly} words\n", "text\nmore\n"],
)
def test_prose_is_not_taken_for_a_format(read, prose: str):
    assert read("a.txt", prose) == [prose]


def test_content_outranks_the_name_and_format_outranks_both(read):
    assert read("excel.txt", "id\ttext\r\n1\tone\r\n".encode("utf-16")) == ["one"]
    assert read("a.txt", '{"text": "one"}', format="text") == ['{"text": "one"}']
    assert read("a.jsonl", '{"meta": {"Body": "one"}}', text_field="meta.body") == ["one"]
    assert read("a.json", '{\n "text": "one"\n}\n{\n "text": "two"\n}') == ["one", "two"]
    assert read("a.json", '["one", "two"]') == ["one", "two"]


def test_odd_rows_are_named_by_line_and_none_is_lost(tmp_path: Path):
    lines = [
        '\ufeff{"text": "first\u2028line"}',
        "",
        '{"text": ""}',
        '{"text": null}',
        '{"body": "x", "id": 1}',
        r'{"text": "half \ud83d"}',
        '{"text": ["a"]}',
        "[" * 100_000,
        '{"text": "caf\udce9"}',
        '{"text": "last"}',
        '{"text": "cut sh',
    ]
    path = tmp_path / "a.jsonl"
    path.write_bytes("\r\n".join(lines).encode(errors="surrogateescape"))
    found = items(path, skip_bad=True)
    assert [item for item in found if isinstance(item, str)] == ["first\u2028line", "last"]
    reasons = {item.place: item.reason for item in found if isinstance(item, Skipped)}
    expected = {3: "no text", 4: "null", 5: "'body', 'id'", 6: "surrogate", 7: "a list", 8: "nest"}
    expected |= {9: "0xE9", 11: "cut short"}
    assert len(reasons) == len(expected)
    for line, cause in expected.items():
        assert cause in reasons[f"{path}, line {line}"]
    with pytest.raises(UserError, match=r"a\.jsonl, line 4: 'text' is null.*--skip-bad"):
        items(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nid,body\n1,x\n", "line 2: there is no field 'text'. The fields are: 'id', 'body'"),
        ("a.parquet", parquet_of({"body": ["x"]}), "no field 'text'. The fields are: 'body'"),
        ("a.parquet", parquet_of({"text": ["x", None]}), "row 2: 'text' is null"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4: it has 3 cells under 2 names"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 to 3: a cell's quotation marks"),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "could be any of 'Text', 'TEXT'"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tclose"\n', "line 2: the quotation marks can be read in two ways"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3.*not valid JSON"),
        ("a.json", '[{"text": "a"}', "never closed"),
        ("a.pdf", "%PDF-1.7 and so on", "not text"),
        ("a.xlsx", zip_of({"[Content_Types].xml": b"<a/>"}), "office document"),
        ("a.jsonl", "version https://git-lfs.example/spec/v1\n", "LFS pointer"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_refusal_names_place_and_cause(read, name: str, content: str | bytes, message: str):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_cells_stay_the_text_they_are(read):
    assert read("a.csv", "text\nHello, world; hi\n 007 \nNA\n") == ["Hello, world; hi", " 007 ", "NA"]
    assert read("a.csv", 'id, text\n1, "a, b"\n') == ["a, b"]
    assert read("a.csv", "Text\n\nid,text\n1,a\nid,text\n2,b\n") == ["a", "b"]
    bare = ['"Go," she said', 'a 5" nail', '"open', "plain", '"whole"']
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in bare)) == bare
    assert read("a.tsv", 'id\ttext\n1\t"whole"\n', format="tsv") == ['"whole"']


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.txt"])
def test_a_long_cell_is_whole(read, name: str):
    text = "é" * 2_500_000
    row = json.dumps({"text": text}, ensure_ascii=False)
    content = {"a.csv": f"text\n{text}\n{text}", "a.json": f"[{row},{row}]", "a.jsonl": f"{row}\n{row}"}
    assert read(name, content.get(name, f"{text}\n{text}"), split="line") == [text, text]


def test_records_carry_their_place_and_match_names_loosely(tmp_path: Path):
    path = tmp_path / "dev.tsv"
    path.write_text('Exported\ttoday\nAnswer Key\tLabel\n"a\t007\n\nb"\t1\n')
    first, second = read_records(path, fields=["answer_key"], quoted=False)
    assert (first["answer_key"], first.text("label"), second.place) == ('"a', "007", f"{path}, line 5")
    with pytest.raises(
        UserError, match=r"line 3: there is no field 'gold'\. The fields are: 'Answer Key', 'La"
    ):
        first["gold"]
    path.write_text('x\t\t"Hi, there"\ny\t*\tBye\n')
    rows = read_records(path, columns=["source", "mark", "sentence"], quoted=False)
    assert [(row.line, row["sentence"]) for row in rows] == [(1, '"Hi, there"'), (2, "Bye")]
    path.write_text('{"a": [1], "b": 2}\n{"a": []}\n')
    assert [row["a"] for row in read_records(path)] == [[1], []]
    with pytest.raises(UserError, match="line 2: there is no field 'b'"):
        list(read_records(path, fields=["b"]))


def test_a_webdataset_sample_is_one_document_and_dotted_names_stay_apart(read):
    sample = {"0.jpg": b"\xff\xd8\xff", "0.json": b'{"body": "meta"}', "0.txt": b"zero"}
    assert read("a.tar", tar_of({**sample, "a.b.txt": b"b", "a.c.txt": b"c"})) == ["zero", "b", "c"]
    assert read("a.tar", tar_of(sample), text_field="body") == ["meta"]
    assert read("a.tar", tar_of({"0.cls": b"3", "0.json": b'{"text": "zero"}'})) == ["zero"]
    assert read("a.tar", tar_of({"a.jsonl": b'{"text": "a"}', "a.txt": b"b", "._a.txt": b"\0"})) == ["a", "b"]


def test_folders_globs_ranges_and_odd_names(tmp_path: Path):
    odd = ["-x", "a [1] {1,2}*.txt", "hf:x", os.fsdecode(b"caf\xe9")]
    for name in [*odd, "n/08.txt", "n/09.txt", "n/deep/10.txt", "n/.DS_Store"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(ascii(name))
    (tmp_path / "n" / "loop").symlink_to(tmp_path / "n")

    def found(*names: str) -> list[str]:
        return [Path(source.location).name for source in find_sources(tmp_path / name for name in names)]

    assert [found(name) for name in odd] == [[name] for name in odd]
    assert found("n") == found("n", "n/09.txt") == ["08.txt", "09.txt", "10.txt"]
    assert found("n/{08..09}.txt") == found("n/*.txt") == ["08.txt", "09.txt"]
    assert len(list(read_texts(tmp_path))) == 7
    with pytest.raises(UserError, match=r"no file or folder at .*n/10\.txt"):
        found("n/{08..10}.txt")


def test_hugging_face_datasets_saved_or_loaded(tmp_path: Path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    dataset = datasets.Dataset.from_dict({"id": [1, 2], "text": ["one", "two"]})
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    assert list(read_texts(tmp_path / "saved")) == ["one", "two"]
    dataset.to_parquet(tmp_path / "repo" / "test.parquet")
    assert list(read_texts(f"hf:{tmp_path / 'repo'}::test")) == ["one", "two"]
    with pytest.raises(UserError, match="SPLIT"):
        list(read_texts(f"hf:{tmp_path / 'repo'}"))


def test_limits_refuse_before_any_row_is_parsed(read, tmp_path: Path):
    lines = b"a\n" * (1 << 19)
    bombs = {
        "a.gz": gzip.compress(lines) * 1000,
        "a.zst": zstandard.compress(lines * 64) * 100,
        "a.zip": zip_of({f"{n}.txt": lines for n in range(30)}),
    }
    for name, content in bombs.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match="limit of 200 times"):
            next(read_texts(tmp_path / name, split="line"))
    nested = b"text"
    for _ in range(7):
        nested = gzip.compress(nested)
    with pytest.raises(UserError, match="limit of 6 archives"):
        read("nested.gz", nested)


def test_an_overlong_line_is_refused_or_skipped_alone(tmp_path: Path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"first\n" + b"x" * (LONGEST + 1) + b"\nlast\n")
    with pytest.raises(UserError, match=r"longer than the limit of 67,108,864 .*--split line"):
        items(path)
    first, skipped, last = items(path, split="line", skip_bad=True)
    assert (first, skipped.place, last) == ("first", f"{path}, line 2", "last")
    path.unlink()


@pytest.mark.skipif(not INAUGURAL.exists(), reason="needs inaugural.zip from nltk_data")
def test_the_one_legacy_file_of_an_archive_is_named_and_then_read(read):
    with pytest.raises(UserError, match=r"2005-Bush\.txt, line 3: .*--encoding"):
        items(INAUGURAL)
    with zipfile.ZipFile(INAUGURAL) as archive:
        content = archive.read("inaugural/2005-Bush.txt")
    assert read("a.txt", content, encoding="big5") == [content.decode("big5").replace("\r\n", "\n")]


@pytest.mark.parametrize(("wrapper", "gap"), [("gz", b""), ("bz2", b""), ("xz", bytes(4)), ("zst", b"")])
def test_every_stream_of_a_file_is_read_or_its_damage_is_told(read, wrapper: str, gap: bytes):
    name, pack = f"a.{wrapper}", COMPRESSORS[wrapper]
    first, second = pack(b'{"text": "one"}\n'), pack(b'{"text": "two"}\n')
    assert read(name, first + gap + second + gap) == ["one", "two"]
    with pytest.raises(UserError, match=name):
        read(name, first + b"?" + second[1:])
    for cut in range(1, len(second)):
        with pytest.raises(UserError, match=name):
            read(name, first + second[:cut])


def test_zstd_with_a_skippable_frame_and_the_longest_window(read):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    skippable = b"\x50\x2a\x4d\x18\x04\x00\x00\x00size"
    assert read("a.zst", skippable + packer.compress(b"words") + packer.flush()) == ["words"]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.txt", "Zoë\n{}\n北京\n"),
        ("a.csv", "text\nZoë\n{}\n北京\n"),
        ("a.jsonl", '"Zoë"\n"{}"\n"北京"\n'),
        ("a.json", '[\n"Zoë",\n"{}",\n"北京"]'),
    ],
)
def test_a_stray_byte_costs_its_row_in_utf8_and_the_rest_in_utf16(tmp_path: Path, name, template):
    line = template.partition("{}")[0].count("\n") + 1
    message = rf"{name}, line {line}: .*byte 0x.*--encoding.*--skip-bad"
    (path := tmp_path / name).write_bytes(template.format("a\udcffb").encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        items(path, split="line")
    first, skipped, last = items(path, split="line", skip_bad=True)
    assert (first, skipped.place, last) == ("Zoë", f"{path}, line {line}", "北京")
    for codec in ("utf-16-le", "utf-16-be"):
        path.write_bytes(f"\ufeff{template}".format("a\ud83db").encode(codec, "surrogatepass"))
        with pytest.raises(UserError, match=message):
            items(path, split="line")
        *before, skipped = items(path, split="line", skip_bad=True)
        assert before in ([], ["Zoë"]) and "all after it" in skipped.reason


def test_a_json_array_may_hold_what_scripts_write_and_the_standard_forbids(read):
    content = '[\n{"text": "a\tb", "score": NaN, "id": 123456789012345678901234},\n]\n\ufeff["c"]'
    assert read("a.json", content) == ["a\tb", "c"]
    with pytest.raises(UserError, match=r"line 2: .*lone surrogate"):
        read("a.json", '[\n{"text": "half \\ud83d"}]')


def test_a_remote_pattern_takes_in_folders_as_a_local_one_does(tmp_path: Path):
    (tmp_path / "sub").mkdir()
    for name in ("a.txt", "sub/b.txt"):
        (tmp_path / name).write_text("words")
    assert len(find_sources([f"file://{tmp_path}/*"])) == len(find_sources([f"{tmp_path}/*"])) == 2


def test_a_saved_dataset_gives_neither_its_test_split_nor_its_cache(tmp_path: Path):
    (tmp_path / "dataset_dict.json").write_text("{}")
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for name in ("state.json", "dataset_info.json", "data-00000.arrow", "cache-1.arrow"):
            (tmp_path / split / name).write_text("{}")
    with pytest.raises(UserError, match="the splits test, train"):
        find_sources([str(tmp_path)])
    assert [Path(each.name).name for each in find_sources([str(tmp_path / "train")])] == ["data-00000.arrow"]


def test_a_cell_that_says_text_is_no_header(read):
    with pytest.raises(UserError, match="The fields are: 'id', 'type', 'content'"):
        read("a.csv", "id,type,content\n1,text,Hello there\n2,image,A cat\n")
    assert read("b.csv", "Our chats, May 2024\nid,text\n1,Hello there\n") == ["Hello there"]


def test_an_empty_download_is_named(read):
    with pytest.raises(UserError, match=r"a\.jsonl\.gz.*no bytes"):
        read("a.jsonl.gz", b"")


def test_json_lines_beside_a_note_in_a_tar_are_data(read):
    members = {"news.README.txt": b"About", "news.2020.json": b'{"text": "one"}\n{"text": "two"}\n'}
    assert read("a.tar", tar_of(members)) == ["About", "one", "two"]

import codecs
from pathlib import Path

import pytest

from ambilm.errors import UserError
from ambilm.io.text import HEAD, read_text
from ambilm.pipelines.readers.texts import read_records, read_texts

TEXT = "name: Zoë 北京 🙂\nsteps: 10\n"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю. Это обычный русский текст."
CHINESE = "今天的天气很好，我们一起去公园散步，然后回家吃饭。这是一个普通的中文句子。"
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LEGACY = {
    "cp1252": "A naïve “café” – for 3 €",
    "cp1251": RUSSIAN,
    "gb18030": CHINESE,
    "cp932": "今日はとても良い天気なので、みんなで公園へ散歩に行きました。これは普通の文です。",
}


@pytest.fixture
def read(tmp_path: Path):
    def read(content: bytes, encoding: str | None = None) -> str:
        (tmp_path / "a").write_bytes(content)
        return "".join(read_texts(tmp_path / "a", encoding=encoding))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", UNICODE)
def test_unicode_reads_alike_however_it_was_saved(read, tmp_path: Path, codec: str, mark: str, newline: str):
    content = (mark + TEXT.replace("\n", newline)).encode(codec)
    assert read(content) == read(content, codec) == read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize("codec", UNICODE)
def test_unicode_of_any_script_is_read_by_its_mark_or_its_name(read, codec):
    for text in ["hi", "|};;<<>>~~^^ ", RUSSIAN, "यह एक साधारण वाक्य है", f"{CHINESE[:8]}\n" * 8000]:
        assert read(f"\ufeff{text}".encode(codec)) == read(text.encode(codec), codec) == text


@pytest.mark.parametrize("codec", UNICODE)
def test_a_character_may_straddle_the_end_of_the_head(read, codec: str):
    for shift in range(1, 5):
        text = ("Some words. " * HEAD)[: HEAD // len("a".encode(codec)) - shift] + "🙂🙂 北京\n"
        assert read(text.encode(codec)) == text


def test_odd_utf8_is_read_as_it_is(read):
    odd = ["hello\0world\n", "\x1b[1mé\x1b[0m\x07", "1\t2\té\t\n", "Ã©<|±|>§¶", "", "# coding: cp1252\né"]
    for text in [*odd, "first\n\ufeffé\n"]:
        assert read(text.encode()) == text


@pytest.mark.parametrize("lines", [1, HEAD])
@pytest.mark.parametrize("codec", LEGACY)
def test_a_legacy_encoding_is_refused_until_it_is_named(read, codec: str, lines: int):
    text = "first\n" * lines + f"{LEGACY[codec]}\nlast\n"
    with pytest.raises(UserError, match=rf"a, line {lines + 1}: .*not valid UTF-8.*--encoding"):
        read(text.encode(codec))
    assert read(text.replace("\n", "\r\n").encode(codec), codec) == text


def test_the_named_encoding_is_that_of_every_file(read):
    assert read("café".encode(), "cp1252") == "cafÃ©"
    assert read(LEGACY["cp932"].encode("iso2022_jp"), "iso2022_jp") == LEGACY["cp932"]


@pytest.mark.parametrize("text", [RUSSIAN, CHINESE])
def test_unmarked_utf16_without_a_latin_first_letter_is_refused_until_it_is_named(read, text):
    content = f"{text}\n".encode("utf-16-le") * 50
    with pytest.raises(UserError, match="--encoding"):
        read(content)
    assert read(content, "utf-16-le") == f"{text}\n" * 50


@pytest.mark.parametrize("line", [1, 3, 5000])
@pytest.mark.parametrize("half", ["\ud83d", "\udcdc"])
@pytest.mark.parametrize("codec", UNICODE[1:])
def test_broken_utf16_or_utf32_names_the_file_the_line_and_the_flag(read, tmp_path, codec, half, line):
    text = "\ufeff" + "Some words.\r\n" * (line - 1) + f"a{half}b\r\n" + "More.\r\n" * 9
    with pytest.raises(UserError, match=rf"a, line {line}: .*not valid {codec[:6].upper()}.*--encoding"):
        read(text.encode(codec, "surrogatepass"))
    with pytest.raises(UserError, match=rf"a, line {line}: .*Save the file as UTF-8\.$"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é北京".encode() + b"\xff", None, r"not valid UTF-8 \(byte 0xFF\)"),
        (b"a\n\x81", "cp1252", r"line 2: the text is not valid CP1252 \(byte 0x81\)"),
        (codecs.BOM_UTF16_LE + "text".encode("utf-16-le") + b"x", None, "line 1: .*not valid UTF-16"),
        ("text".encode("utf-16-le"), "utf-16", "line 1: .*not valid UTF-16.*--encoding"),
        (b"was\0of\0the\0lazy\0dog\0" * 20, None, "it is not text"),
        (b"text", "rot13", "no encoding 'rot13'"),
        (b"text", "idna", "no encoding 'idna'"),
    ],
)
def test_damage_is_refused(read, content: bytes, encoding: str | None, message: str):
    with pytest.raises(UserError, match=message):
        read(content, encoding)


def test_the_flag_is_suggested_only_to_a_caller_that_passes_it_on(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("text\ncafé\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 2: .*Save the file as UTF-8\.$"):
        list(read_records(path))
    with pytest.raises(UserError, match=r"line 2: .*--encoding"):
        list(read_records(path, encoding=None))

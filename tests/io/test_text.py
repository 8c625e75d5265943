import codecs
import random
from pathlib import Path

import pytest

from ambilm.errors import UserError
from ambilm.io.text import HEAD, read_text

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
        return read_text(tmp_path / "a", encoding)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", UNICODE)
def test_unicode_reads_alike_however_it_was_saved(tmp_path: Path, codec: str, mark: str, newline: str):
    (tmp_path / "a").write_bytes((mark + TEXT.replace("\n", newline)).encode(codec))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize("encoding", [None, "cp1252", "gb18030"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", UNICODE)
def test_unicode_of_any_script_or_length_ignores_the_encoding_given(read, codec, mark, encoding):
    short = ["hi", "ng\n", "own", " the ", "|};;<<>>~~^^ ", "Привет мир\n"]
    for text in [*short, RUSSIAN, "यह एक साधारण वाक्य है", f"{CHINESE[:8]}\n" * 2, f"{CHINESE[:8]}\n" * 8000]:
        assert read((mark + text).encode(codec), encoding) == text


@pytest.mark.parametrize("codec", UNICODE)
def test_a_character_may_straddle_the_end_of_the_head(read, codec: str):
    for shift in range(1, 5):
        text = ("Some words. " * HEAD)[: HEAD // len("a".encode(codec)) - shift] + "🙂🙂 北京\n"
        assert read(text.encode(codec)) == read(text.encode(codec), "cp1252") == text


@pytest.mark.parametrize("encoding", [None, "cp1252", "cp932", "utf-16", "utf-16-le"])
def test_valid_utf8_is_read_as_nothing_else(read, encoding: str | None):
    odd = [
        "hello\0world\n",
        "\0a",
        "one\0two\0three\n",
        "\x1b[1mé\x1b[0m\x07",
        "1\t2\té\t\n",
        "Ã©<|±|>§¶",
        "",
    ]
    for text in [*odd, "# coding: cp1252\né"]:
        assert read(text.encode(), encoding) == text


def test_words_between_zero_bytes_and_random_bytes_are_not_taken_for_utf16(read):
    for content in ("was\0of\0the\0lazy\0dog\0" * 20).encode(), random.Random(0).randbytes(4000):
        with pytest.raises(UserError, match=r"not a text file|not valid UTF-8"):
            read(content)


@pytest.mark.parametrize("lines", [1, HEAD])
@pytest.mark.parametrize("codec", LEGACY)
def test_a_legacy_encoding_is_refused_until_it_is_named(read, codec: str, lines: int):
    """With many lines, the head is pure ASCII and says nothing of the encoding."""
    text = "first\n" * lines + f"{LEGACY[codec]}\nlast\n"
    for ending in ("", " "):  # an even number of bytes is also valid UTF-16
        with pytest.raises(UserError, match=rf"a, line {lines + 1}: .*not valid UTF-8"):
            read((text + ending).encode(codec))
    assert read(text.replace("\n", "\r\n").encode(codec), codec) == text
    assert read(text.encode(), codec) == text


def test_a_byte_order_mark_after_the_start_stays_whatever_the_encoding_given(read):
    text = "first\n" * HEAD + "\ufeffé\n"
    assert read(text.encode()) == read(text.encode(), "cp1252") == text


def test_unmarked_utf16_with_hardly_a_zero_is_refused_until_it_is_named(read):
    content = f"{CHINESE}\n".encode("utf-16-le") * 50
    with pytest.raises(UserError, match="not a text file"):
        read(content)
    assert read(content, "utf-16-le") == f"{CHINESE}\n" * 50


def test_an_encoding_that_the_bytes_cannot_show_is_taken_as_named(read):
    assert read(LEGACY["cp932"].encode("iso2022_jp"), "iso2022_jp") == LEGACY["cp932"]
    assert read(CHINESE.encode("utf-16-be"), "utf-16-be") == CHINESE


@pytest.mark.parametrize("codec", LEGACY)
def test_a_file_in_two_encodings_is_refused_and_never_garbled(read, codec: str):
    old, new = (f"{LEGACY[codec]}\n".encode(each) for each in (codec, "utf-8"))
    for content in (old * 9 + new, new * 9 + old):
        with pytest.raises(UserError, match=f"line 10: the text is neither all UTF-8 nor all {codec}"):
            read(content, codec)


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é北京".encode() + b"\xff", None, r"not valid UTF-8 \(byte 0xFF\)"),
        ("é北京".encode() + b"\xff", "cp1252", "neither all UTF-8 nor all cp1252"),
        ("café ".encode() + b"\x93hi\x94", "cp1252", "neither all UTF-8 nor all cp1252"),
        (codecs.BOM_UTF16_LE + "text".encode("utf-16-le") + b"x", None, "not valid UTF-16"),
        (bytes(range(32)) * 9, None, "not a text file"),
        (b"text", "rot13", "no encoding 'rot13'"),
    ],
)
def test_damage_is_refused(tmp_path: Path, content: bytes, encoding: str | None, message: str):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "a", encoding)

import codecs
from pathlib import Path

import pytest

from ambilm.errors import UserError
from ambilm.io.text import read_text

TEXT = "name: Zoë 北京 🙂\nsteps: 10\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_reads_alike_however_it_was_saved(tmp_path: Path, codec: str, mark: str, newline: str):
    (tmp_path / "a").write_bytes((mark + TEXT.replace("\n", newline)).encode(codec))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize(
    ("codec", "line"),
    [
        ("cp1252", "A naïve “café” – for 3 €"),
        ("cp1251", "Съешь же ещё этих мягких французских булок, да выпей чаю. Это обычный русский текст."),
        ("gb18030", "今天的天气很好，我们一起去公园散步，然后回家吃饭。这是一个普通的中文句子。"),
        ("cp932", "今日はとても良い天気なので、みんなで公園へ散歩に行きました。これは普通の文です。"),
    ],
)
def test_a_legacy_encoding_is_named_and_then_read(tmp_path: Path, codec: str, line: str):
    (tmp_path / "old").write_bytes(f"first\n{line}\n".encode(codec))
    with pytest.raises(UserError, match=rf"old, line 2: .*not UTF-8.*{codec}"):
        read_text(tmp_path / "old")
    assert read_text(tmp_path / "old", codec) == f"first\n{line}\n"

    (tmp_path / "new").write_bytes(TEXT.encode())
    assert read_text(tmp_path / "new", codec) == TEXT


def test_a_fallback_never_garbles_the_unicode_lines_of_a_mixed_file(tmp_path: Path):
    (tmp_path / "a").write_bytes("déjà vu à côté\n".encode("cp1252") + "café\n".encode())
    assert read_text(tmp_path / "a", "cp1252") == "déjà vu à côté\ncafé\n"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é北京".encode() + b"\xff", None, "0xFF does not belong"),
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

"""Bytes to text, as editors and spreadsheets save it.

charset-normalizer names the form of Unicode, and `io.TextIOWrapper` decodes it and turns every line end into
`\\n`. A legacy encoding is used only if the user names it. A byte that cannot be decoded is carried along as
a lone surrogate, so that a reader can refuse or skip just the row that holds it.
"""

import codecs
import io
import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

from ambilm.errors import UserError

HEAD = 1 << 16
"""The number of bytes at the start of a file that decide how it is read."""
LARGEST_SMALL_FILE = 1 << 28
_FRAGMENT = 1 << 20
"""The most characters of one line that are read at a time."""

_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
"""Unicode without a byte-order mark."""
_LATIN = ("cp1250", "cp1252", "iso8859-1", "iso8859-2", "iso8859-15", "mac-roman")
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"N" * 8)
_BINARY = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"\x7fELF", b"\x93NUMPY", b"\xd0\xcf\x11\xe0", b"7z\xbc")
"""How PDF, PNG, JPEG, ELF, NumPy, old Office and 7z files begin."""
_CONTROL = re.compile("[\x00-\x07\x0e-\x1a]")
_ESCAPED = re.compile("[\udc00-\udcff]")
_ESCAPE = "ambilm.escape"


def _escape(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, but also for bytes below 128, which can be part of invalid UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ESCAPE, _escape)


def read_text(path: Path, encoding: str | None = None) -> str:
    """The whole of a small file, such as a config. `encoding` applies if it is not Unicode."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_SMALL_FILE + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > LARGEST_SMALL_FILE:
        raise UserError(
            f"Cannot read {path}: it is over {LARGEST_SMALL_FILE >> 20} MiB. Is it the right file?"
        )
    stream = TextStream(io.BytesIO(data), data[:HEAD], encoding and check_encoding(encoding))
    if stream.binary:
        raise UserError(f"Cannot read {path}: it is not a text file.")
    text = "".join(stream)
    if fault := stream.fault(text):
        raise UserError(f"Cannot read {path}, line {fault[0] + 1}: {fault[1]}.")
    return text


def check_encoding(name: str) -> str:
    """Python's canonical name for a text encoding, or an error if there is no such encoding."""
    try:
        b"a".decode(name, _ESCAPE)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding '{name}'. Usual ones are cp1252, gb18030 and cp932.") from None


def is_unicode(text: str) -> bool:
    """False if `text` holds a lone surrogate, which no tokenizer takes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class TextStream:
    """Iterates over the lines of `stream`, whose first bytes are `head`. A very long line comes in fragments.

    `encoding` is used only if the file is not Unicode, so that one setting serves a folder of mixed files.
    `advice` ends the message about an undecodable byte.
    """

    def __init__(self, stream: IO[bytes], head: bytes, encoding: str | None, advice: str = "") -> None:
        # Python's utf-16 and utf-32 need a byte-order mark, and a file that has one needs no `encoding`.
        self._encoding = None if encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32") else encoding
        self._stream, self._advice, self._codec = stream, advice, _name_codec(head, self._encoding)
        start = codecs.getincrementaldecoder(self._codec)(_ESCAPE).decode(head)
        self.start = start.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        """The text of `head`, by which the file's format is recognised."""
        sample = start[:4096]
        self.binary = head.startswith(_BINARY) or len(_CONTROL.findall(sample)) > max(len(sample) // 20, 4)
        self._undecided = self._codec == "utf-8-sig" and start.isascii() and head[:3].isascii()

    def __iter__(self) -> Iterator[str]:
        if self._undecided and self._encoding and self._encoding not in _UNMARKED:
            return self._after_ascii(self._encoding)
        return self._fragments(self._codec)

    def fault(self, text: str) -> tuple[int, str] | None:
        """None if `text`, a part of this file, is sound. Else (lines before the fault, cause and fix)."""
        if text.isascii():
            return None
        fix = f"Save the file as UTF-8{self._advice}"
        mixed = f"the text is neither all UTF-8 nor all {self._encoding}"
        if not is_unicode(text) and (found := _ESCAPED.search(text)):
            codec = self._codec.removesuffix("-sig").upper()
            wide = codec.startswith(("UTF-16", "UTF-32"))
            cause = mixed if self._encoding and not wide else f"the text is not valid {codec}"
            return text.count("\n", 0, found.start()), f"{cause} (byte 0x{ord(found[0]) & 0xFF:02X}). {fix}"
        if not self._codec.startswith("utf"):
            for number, line in enumerate(text.split("\n")):
                if _is_garbled_utf8(line, self._codec):
                    return number, f"{mixed}. {fix}"
        return None

    def _fragments(self, codec: str) -> Iterator[str]:
        return iter(partial(io.TextIOWrapper(self._stream, codec, _ESCAPE).readline, _FRAGMENT), "")

    def _after_ascii(self, encoding: str) -> Iterator[str]:
        """A head of pure ASCII fits UTF-8 and `encoding` alike, so the first lines beyond ASCII decide."""
        lines = (line.encode("latin-1") for line in self._fragments("latin-1"))  # bytes, with \n as line end
        for line in lines:
            if line.isascii():
                yield line.decode()
            else:
                ahead = [line, *islice(lines, 50)]
                self._codec = _name_codec(b"".join(ahead), encoding).removesuffix("-sig")
                yield from codecs.iterdecode(chain(ahead, lines), self._codec, _ESCAPE)


def _name_codec(head: bytes, encoding: str | None) -> str:
    """The codec of a file that begins with `head`: its form of Unicode if it has one, or else `encoding`."""
    if encoding and encoding.startswith(("iso2022", "hz", "utf-7")) and head.isascii() and 0 not in head:
        return encoding  # these use only ASCII's bytes
    if _is_utf8(head):
        return "utf-8-sig"

    from charset_normalizer import from_bytes

    # Nearly any bytes are valid UTF-16, so without a mark it needs the zero bytes of spaces and line ends.
    unmarked = _UNMARKED if head.count(0) > 1 and encoding not in _UNMARKED else ()
    # The library rejects a sample that holds half a character, and cannot judge a very short one.
    sample = (head[: len(head) // 4 * 4] or head).translate(_NO_SURROGATES) * (1 + 256 // len(head))
    matches = from_bytes(sample, cp_isolation=["utf-16", "utf-32", *unmarked], threshold=math.inf)
    # They come best first, but a few ASCII letters in the wrong byte order can pass for tidy Chinese.
    for match in sorted(matches, key=lambda match: not str(match).isascii()):
        if match.bom or str(match).isascii() or "32" in match.encoding or match.chaos < 1:
            return codecs.lookup(match.encoding).name
    return encoding or "utf-8-sig"


def _is_utf8(head: bytes) -> bool:
    """Whether `head` is UTF-8, but for a minority of stray bytes or a character that is cut off at its end.

    charset-normalizer cannot be asked this: it ranks codecs by how orderly their text looks, and prefers
    another for some valid UTF-8. English or Russian in UTF-16 is valid UTF-8 too, but half control bytes.
    """
    text = codecs.utf_8_decode(head, "surrogateescape", len(head) < HEAD)[0]
    stray = 0 if is_unicode(text) else len(_ESCAPED.findall(text))
    wide = head.count(0) > 1 and len(re.findall(rb"[\x00-\x09\x0b-\x1f]", head)) > len(head) / 3
    return not wide and (not stray or 2 * stray < _beyond_ascii(text) or text.startswith("\ufeff"))


def _is_garbled_utf8(line: str, codec: str) -> bool:
    """Whether a line that was decoded with a legacy `codec` is really UTF-8, as `cafÃ©` is."""
    text = line.encode(codec, "replace").decode(errors="surrogateescape")
    if codec not in _LATIN:  # a few letters of Chinese or Russian can be valid UTF-8 by chance
        return is_unicode(text) and _beyond_ascii(text) >= 8
    return bool(re.search("[À-ÿ‘-…]", text)) or (is_unicode(text) and not text.isascii())


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))

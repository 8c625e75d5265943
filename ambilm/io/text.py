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
_SEVEN_BIT = ("iso2022", "hz", "utf-7")
"""Encodings that use only ASCII's bytes, so that nothing tells them from UTF-8 but the user's word."""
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
        self._stream, self._advice, self._codec = stream, advice, _unicode_form(head)
        # Python's utf-16 and utf-32 need a byte-order mark, and a file that has one needs no `encoding`.
        self._encoding = None if encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32") else encoding
        if self._codec == "utf-8" and self._encoding:
            self._codec = _utf8_or(self._encoding, head, whole=len(head) < HEAD)
        start = codecs.getincrementaldecoder(self._codec)(_ESCAPE).decode(head)
        self.start = start.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        """The text of `head`, by which the file's format is recognised."""
        sample = start[:4096]
        self.binary = head.startswith(_BINARY) or len(_CONTROL.findall(sample)) > max(len(sample) // 20, 4)

    def __iter__(self) -> Iterator[str]:
        if (
            self._codec == "utf-8"
            and self.start.isascii()
            and self._encoding
            and self._encoding not in _UNMARKED
        ):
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
                self._codec = _utf8_or(encoding, b"".join(ahead), whole=len(ahead[-1]) < _FRAGMENT)
                yield from codecs.iterdecode(chain(ahead, lines), self._codec, _ESCAPE)


def _unicode_form(head: bytes) -> str:
    """The codec of a Unicode file that begins with `head`."""
    from charset_normalizer import from_bytes

    # Nearly any bytes are valid UTF-16, so without a mark it is offered only for a sample rich in zeros.
    unmarked = _UNMARKED if head.count(0) > max(len(head) / 20, 1) else ()
    sample = head.translate(_NO_SURROGATES) + b" " * (len(head) % 2)  # it refuses half a character
    readings = from_bytes(sample, cp_isolation=["utf-8", "utf-16", "utf-32", *unmarked], threshold=math.inf)
    # Its own order, by how tidy the text looks, can put Chinese nonsense before valid UTF-8. A wrong reading
    # is the longer one, once tabs count for more: Hindi in UTF-16 is half tabs when read as UTF-8.
    best = min(readings, key=lambda each: (not each.bom, len(str(each).expandtabs().encode())), default=None)
    name = codecs.lookup(best.encoding).name if best else "utf-8"
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else name


def _utf8_or(encoding: str, data: bytes, whole: bool) -> str:
    """What --encoding means: it is for the files that are not UTF-8, a few stray bytes aside."""
    valid, invalid = _count_utf8(codecs.utf_8_decode(data, "surrogateescape", whole)[0])
    return (
        encoding if invalid >= max(valid, 1) or (encoding.startswith(_SEVEN_BIT) and not valid) else "utf-8"
    )


def _is_garbled_utf8(line: str, codec: str) -> bool:
    """Whether a line that was decoded with a legacy `codec` is really UTF-8, as `cafÃ©` is."""
    text = line.encode(codec, "replace").decode(errors="surrogateescape")
    valid, invalid = _count_utf8(text)
    if codec in _LATIN:
        return valid > invalid or bool(re.search("[À-ÿ‘-…]", text))
    return valid >= 8 and not invalid  # a few letters of Chinese or Russian can be valid UTF-8 by chance


def _count_utf8(text: str) -> tuple[int, int]:
    """Of text decoded as UTF-8: the valid characters beyond ASCII, and the bytes that were invalid."""
    invalid = len(_ESCAPED.findall(text))
    return len(text) - len(text.encode("ascii", "ignore")) - invalid, invalid

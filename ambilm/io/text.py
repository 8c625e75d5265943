"""Bytes to text, as editors and spreadsheets really save it.

Unicode is recognised with or without a byte-order mark, and every kind of line end becomes `\\n`. A legacy
encoding is never guessed silently: its bytes are carried along as lone surrogates, so that a reader can
refuse exactly the rows that hold them, and the guess goes into the message.
"""

import codecs
import io
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from ambilm.errors import UserError

HEAD = 1 << 16
"""The bytes at the start of a file that decide how it is read."""
LARGEST_SMALL_FILE = 1 << 28
_FRAGMENT = 1 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = (
    b"%PDF-",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"\x7fELF",
    b"\x93NUMPY",
    b"\xd0\xcf\x11\xe0",
    b"7z\xbc\xaf",
)
_CONTROL = re.compile("[\x00-\x07\x0e-\x1a]")
_ESCAPED = re.compile("[\udc00-\udcff]")
_WESTERN = re.compile(r"[\x00-\x7fÀ-ÿ‘’“”–—…€£°«»§©®™•œ\xa0]*")
_LATIN = ("cp1250", "cp1252", "iso8859-1", "iso8859-2", "iso8859-15", "mac-roman")


def _escape(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, but for bytes below 128 too, which UTF-16 can stumble on."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("ambilm.escape", _escape)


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
    decoder = Decoder(io.BytesIO(data), data[:HEAD], encoding and check_encoding(encoding), flag=None)
    if decoder.binary:
        raise UserError(f"Cannot read {path}: it is not a text file.")
    text = "".join(decoder)
    if fault := decoder.fault(text):
        raise UserError(f"Cannot read {path}, line {fault[0] + 1}: {fault[1]}.")
    return text


def check_encoding(name: str) -> str:
    """Python's own name for a text encoding."""
    try:
        b"a".decode(name, "ambilm.escape")
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding '{name}'. Usual ones are cp1252, gb18030 and cp932.") from None


def is_unicode(text: str) -> bool:
    """False if `text` holds a lone surrogate, which no tokenizer takes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Decoder:
    """Iterates over the lines of `stream`, which begins with `head`. A very long line comes in fragments.

    `fallback` is used only for what is not Unicode, so that one setting serves a folder of mixed files.
    """

    def __init__(self, stream: IO[bytes], head: bytes, fallback: str | None, flag: str | None) -> None:
        self._stream, self._head, self._fallback, self._flag = stream, head, fallback, flag
        self._codec = _choose_codec(head, fallback)
        start = codecs.getincrementaldecoder(self._codec)("ambilm.escape").decode(head)
        self.start = start.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        """The text of `head`."""
        sample = start[:4096]
        self.binary = head.startswith(_BINARY) or len(_CONTROL.findall(sample)) > max(len(sample) // 20, 4)

    def __iter__(self) -> Iterator[str]:
        text = io.TextIOWrapper(self._stream, self._codec, "ambilm.escape")
        fragments = iter(partial(text.readline, _FRAGMENT), "")
        return map(self._repair, fragments) if self._fallback and self._codec == "utf-8" else fragments

    def fault(self, text: str) -> tuple[int, str] | None:
        """If bytes of `text` could not be decoded: the number of lines before them, and cause and fix."""
        if is_unicode(text) or not (found := _ESCAPED.search(text)):
            return None
        at, byte = found.start(), f"byte 0x{ord(found[0]) - 0xDC00:02X}"
        if self._codec.startswith(("utf-16", "utf-32")):
            reason = f"{byte} is not valid {self._codec.upper()}, so the file is damaged"
        elif self._codec != "utf-8-sig" and self._fallback and self._fallback != "utf-8":
            reason = f"the text is neither all UTF-8 nor all {self._fallback} ({byte}). Try another encoding"
        elif self._codec == "utf-8-sig" or not _is_legacy(text):
            reason = f"{byte} does not belong in this UTF-8 text. Repair it"
        else:
            guess = self._guess or _guess_encoding(_unescape(text[max(at - 2048, 0) : at + 2048]))
            fix = f"pass {self._flag} {guess}, or save it as UTF-8" if self._flag else "save it as UTF-8"
            reason = f"the text is not UTF-8 ({byte}). It looks like {guess}: {fix}"
        return text.count("\n", 0, at), reason

    @cached_property
    def _guess(self) -> str | None:
        return _guess_encoding(self._head) if _is_legacy(self.start) else None

    def _repair(self, line: str) -> str:
        if is_unicode(line) or not _is_legacy(line):
            return line
        if self._fallback in _LATIN and re.search("[À-ÿ‘-…]", line):  # part of it is UTF-8, so it is refused
            return line
        return _unescape(line).decode(self._fallback or "utf-8", "ambilm.escape")


def _choose_codec(head: bytes, fallback: str | None) -> str:
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return codec
    if fallback in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be") and not _is_plain_utf8(head):
        return fallback
    # Without a mark, wide encodings show as zeros at regular places.
    zeros = [head[place::4].count(0) / max(len(head) // 4, 1) for place in range(4)]
    for codec, (top, upper, bottom) in {"utf-32-le": (3, 2, 0), "utf-32-be": (0, 1, 3)}.items():
        if zeros[top] == 1 and zeros[upper] > 0.5 > zeros[bottom]:
            return codec
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if head.count(0) > 1 and max(even, odd) > max(0.2, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    if fallback is None or fallback.startswith(("utf-8", "utf-16", "utf-32")):
        return "utf-8"
    if fallback.startswith(("iso2022", "hz", "utf-7")):
        return fallback if head.isascii() else "utf-8"
    # Latin text is never valid UTF-8 by chance, so each line decides. A short line of Chinese can be.
    legacy = fallback not in _LATIN and _is_legacy(head.decode(errors="surrogateescape"))
    return fallback if legacy else "utf-8"


def _is_plain_utf8(head: bytes) -> bool:
    return 0 not in head and is_unicode(codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head))


def _is_legacy(text: str) -> bool:
    """Whether text decoded as UTF-8 has no fewer stray bytes than it has valid characters beyond ASCII."""
    stray = len(_ESCAPED.findall(text))
    return stray > 0 and 2 * stray >= len(text) - len(text.encode("ascii", "ignore"))


def _unescape(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _guess_encoding(data: bytes) -> str:
    western = data.decode("cp1252", "replace")
    if _WESTERN.fullmatch(western) and not re.search("[À-ÿ]{4}", western):
        return "cp1252"

    from charset_normalizer import from_bytes

    common = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "gb18030", "big5", "cp932", "cp949"]
    best = from_bytes(data, cp_isolation=[*common, "euc_jp", "koi8_r", "mac_roman"]).best()
    return best.encoding if best else "latin-1"

"""Bytes to text.

`io.TextIOWrapper` decodes a file and turns every line end into `\\n`. The encoding is the one that the user
names, or else the form of Unicode that `json.detect_encoding` sees in the first bytes. A byte that cannot be
decoded is carried along as a lone surrogate, so that a reader can refuse or skip just the row that holds it.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ambilm.errors import UserError

HEAD = 1 << 16
"""The number of bytes at the start of a file by which its format is recognised."""
LARGEST_SMALL_FILE = 1 << 28
_FRAGMENT = 1 << 20
"""The most characters of one line that are read at a time."""
_SURROGATE = re.compile("[\ud800-\udfff]")


class Undecodable(Exception):
    """Decoding cannot go on after a fault in `line`, as in UTF-16 with half a character."""

    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


def read_text(path: Path) -> str:
    """The whole of a small file in Unicode, such as a config."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            # One call for the whole limit would reserve that much memory, however small the file is.
            while len(data) <= LARGEST_SMALL_FILE and (piece := file.read(io.DEFAULT_BUFFER_SIZE)):
                data += piece
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > LARGEST_SMALL_FILE:
        raise UserError(
            f"Cannot read {path}: it is over {LARGEST_SMALL_FILE >> 20} MiB. Is it the right file?"
        )
    stream = TextStream(io.BytesIO(data), bytes(data[:HEAD]), None)
    try:
        text = "".join(stream)
    except Undecodable as error:
        raise UserError(f"Cannot read {path}, line {error.line}: {error.reason}.") from None
    fault = stream.fault(text)
    if fault:
        raise UserError(f"Cannot read {path}, line {fault[0] + 1}: {fault[1]}.")
    return text


def check_encoding(name: str) -> str:
    """Python's canonical name for a text encoding, or an error if there is no such encoding."""
    try:
        bytes(4).decode(name, "surrogateescape")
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

    `advice` ends the message about an undecodable byte.
    """

    def __init__(self, stream: IO[bytes], head: bytes, encoding: str | None, advice: str = "") -> None:
        self._text = io.TextIOWrapper(
            stream, encoding or json.detect_encoding(head), errors="surrogateescape"
        )
        self._advice = advice
        start = head.decode(self._text.encoding, "replace")
        self.start = start.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        """The text of `head`, by which the file's format is recognised."""

    def __iter__(self) -> Iterator[str]:
        # An escaped byte puts all that follows it in UTF-16 or UTF-32 out of step, so that too ends the file.
        is_wide = self._text.encoding.startswith(("utf-16", "utf-32"))
        line = 1
        try:
            fragment = self._text.readline(_FRAGMENT).removeprefix("\ufeff")
            while fragment:
                fault = self.fault(fragment) if is_wide else None
                if fault:
                    raise Undecodable(line, fault[1])
                yield fragment
                line += fragment.endswith("\n")
                fragment = self._text.readline(_FRAGMENT)
        except UnicodeDecodeError as error:
            unseen = error.object[: error.start].decode(error.encoding, "replace")
            line += len(re.findall("\r\n?|\n", unseen))
            raise Undecodable(line, self._reason(f"byte 0x{error.object[error.start]:02X}")) from None
        except UnicodeError as error:  # `utf-16` was named, and the file has no byte-order mark
            raise Undecodable(line, self._reason(str(error))) from None

    def fault(self, text: str) -> tuple[int, str] | None:
        """None if `text`, a part of this file, is sound. Else the lines before its fault, and the reason."""
        found = None if is_unicode(text) else _SURROGATE.search(text)
        if not found:
            return None
        return text.count("\n", 0, found.start()), self._reason(f"byte 0x{ord(found[0]) & 0xFF:02X}")

    def _reason(self, detail: str) -> str:
        encoding = self._text.encoding.removesuffix("-sig").upper()
        return f"the text is not valid {encoding} ({detail}). Save the file as UTF-8{self._advice}"

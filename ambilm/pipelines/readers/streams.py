"""Byte streams that can be looked into before they are read, and what feeds them."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import zstandard

from ambilm.errors import UserError
from ambilm.io.storage import PAUSES, filesystem, is_url, without_secrets
from ambilm.io.text import HEAD
from ambilm.pipelines.readers.rows import Trace
from ambilm.pipelines.readers.sources import SourceFile

MOST_INFLATION = 200
"""Real text packs 3 to 20 times."""
FREE_INFLATION = 1 << 24
"""Bytes that any source may unpack to, whatever its size."""
_INFLATED_AHEAD = 2 * FREE_INFLATION
"""Unpacking this much before any of it is parsed finds a bomb at once."""
_CHUNK = 1 << 16

DAMAGE = (
    EOFError,
    OSError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)
"""What the libraries raise for a damaged file. Failures to fetch one are `UserError`s, and never skipped."""


class Stream(io.RawIOBase):
    """Reads `chunks` in order. `head` is their start, and `path` the local file that they are, if any."""

    def __init__(
        self, chunks: Iterator[bytes], ahead: int = HEAD, path: Path | None = None, trace: Trace | None = None
    ) -> None:
        self.path, self._chunks, self._trace = path, chunks, trace
        self._held: deque[memoryview] = deque()
        self._damage: Exception | None = None
        self.head, size = b"", 0
        try:
            while size < ahead and (chunk := next(chunks, b"")):
                self._held.append(memoryview(chunk))
                self.head += chunk[: HEAD - len(self.head)]
                size += len(chunk)
        except DAMAGE as error:
            self._damage = error  # the rows before the damage are still good

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._damage and not self._held:
            raise self._damage
        chunk = self._held.popleft() if self._held else memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(chunk))
        buffer[:size] = chunk[:size]
        if size < len(chunk):
            self._held.appendleft(chunk[size:])
        if self._trace:
            self._trace.consumed += size
        return size

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(self)

    @contextmanager
    def seekable_file(self) -> Iterator[IO[bytes]]:
        """For formats with their index at the end: the local file itself, or else a temporary copy."""
        if self.path and self._trace:
            self._trace.consumed = self.path.stat().st_size
            with self.path.open("rb") as file:
                yield file
            return
        with tempfile.TemporaryFile() as copy:
            for chunk in chunks_of(self.buffered()):
                try:
                    copy.write(chunk)
                except OSError as error:
                    raise UserError(
                        f"Cannot write a temporary copy: {error}. Point TMPDIR elsewhere."
                    ) from None
            copy.seek(0)
            yield copy


def chunks_of(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read1, _CHUNK), b"")


def fetch(source: SourceFile) -> Generator[bytes, None, None]:
    """The source's bytes. A remote read that breaks is begun again, leaving out what was delivered."""
    remote = is_url(source.location)
    delivered, pauses = 0, iter(PAUSES[:7] if remote else ())
    while True:
        try:
            with _open(source.location) as file:
                position = 0
                while chunk := file.read(_CHUNK):
                    position += len(chunk)
                    if position > delivered:
                        fresh, delivered = chunk[delivered - position :], position
                        yield fresh
            if delivered < source.size:
                raise EOFError(f"it ended after {delivered:,} of {source.size:,} bytes")
            return
        except Exception as error:  # each filesystem has its own errors for a dropped connection
            if (pause := next(pauses, None)) is None or isinstance(error, FileNotFoundError):
                cause = (
                    getattr(error, "strerror", None) or without_secrets(str(error)) or type(error).__name__
                )
                raise UserError(f"Cannot read {source.name}: {cause}.") from None
            time.sleep(pause)


def decompress(stream: Stream) -> Iterator[bytes] | None:
    """The content of a compressed stream, or None if it is not one."""
    if stream.head.startswith(b"\x1f\x8b"):
        return chunks_of(gzip.GzipFile(fileobj=stream.buffered()))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", stream.head):
        return _joined(stream, bz2.BZ2Decompressor)
    if stream.head.startswith(b"\xfd7zXZ\x00"):
        return _joined(stream, lzma.LZMADecompressor)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", stream.head):
        return _unzstd(stream)
    return None


def inflated(chunks: Iterator[bytes], name: str, trace: Trace) -> Stream:
    """A stream of unpacked bytes, which count against the source's allowance."""

    def counted() -> Iterator[bytes]:
        for chunk in chunks:
            trace.inflated += len(chunk)
            check_inflation(name, trace)
            yield chunk

    return Stream(counted(), _INFLATED_AHEAD)


def check_inflation(name: str, trace: Trace, coming: int = 0) -> None:
    if trace.inflated + coming > FREE_INFLATION + MOST_INFLATION * trace.consumed:
        raise UserError(
            f"{name} unpacks to more than the limit of {MOST_INFLATION} times its size, which real text "
            "does not. If it is genuine, unpack it yourself and give the result."
        )


def _open(location: str) -> Any:
    if not is_url(location):
        return Path(location).open("rb")
    system, path = filesystem(location)
    # Size 0 makes one plain request, which every HTTP server can answer.
    return system.open(path, "rb", block_size=0 if location.startswith("http") else 1 << 24)


def _joined(
    stream: Stream, begin: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
) -> Iterator[bytes]:
    """Parallel compressors write many streams, and Python's own readers take a damaged one for the end."""
    part = begin()
    while data := stream.read(_CHUNK):
        while data or not (part.eof or part.needs_input):
            if part.eof:
                if not (data := data.lstrip(b"\0")):  # xz allows padding between streams
                    break
                part = begin()
            if content := part.decompress(data, _CHUNK):
                yield content
            data = part.unused_data if part.eof else b""
    if not part.eof:
        raise EOFError("the data ends inside a stream")


def _unzstd(stream: Stream) -> Iterator[bytes]:
    """The library's own reader takes a file that was cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs
    frame = decompressor.decompressobj()
    while data := stream.read(1024):  # small, since a byte can stand for 30,000
        while data:
            if frame.eof:
                frame = decompressor.decompressobj()
            if content := frame.decompress(data):
                yield content
            data = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise EOFError("the data ends inside a zstd frame")

"""Byte streams: fetching a source, peeking at its first bytes, and decompressing it within a size limit."""

import bz2
import gzip
import io
import lzma
import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ambilm.errors import UserError
from ambilm.io.storage import filesystem, with_retries
from ambilm.io.text import HEAD
from ambilm.pipelines.readers.rows import Trace
from ambilm.pipelines.readers.sources import SourceFile
from ambilm.records.location import Location

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_INFLATION = 200
"""How many times its own size a source may unpack to. Real text compresses 3 to 20 times."""
FREE_INFLATION = 1 << 24
"""Bytes that any source may unpack to on top of that, whatever its size."""
_INFLATED_AHEAD = 2 * FREE_INFLATION
"""Bytes unpacked before any are parsed, so that a decompression bomb is refused at once."""
_CHUNK = 1 << 16
_RETRIES = 7
_Decompressor = type[bz2.BZ2Decompressor | lzma.LZMADecompressor]

DAMAGE = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
"""What the libraries raise for a damaged file. A failed download is a `UserError`, and is never skipped."""


class Stream(io.RawIOBase):
    """A binary file over an iterator of `chunks`, of which `ahead` bytes are fetched at once.

    `head` holds the first bytes, by which the format is recognised without consuming them. `path` is the
    local file that the chunks come from, if there is one. Bytes read are counted in `trace.consumed`.
    """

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
            self._damage = error  # raised when reading gets there, since the rows before it are good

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
                    fix = "Point TMPDIR elsewhere."
                    raise UserError(f"Cannot write a temporary copy: {error}. {fix}") from None
            copy.seek(0)
            yield copy


def chunks_of(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read1, _CHUNK), b"")


def fetch(source: SourceFile) -> Generator[bytes, None, None]:
    """The source's bytes in chunks. A download that breaks off is restarted, and no byte comes twice."""
    chunks, delivered = _chunks_from(source, 0), 0

    def next_chunk() -> bytes:
        nonlocal chunks
        try:
            return next(chunks, b"")
        except Exception:
            chunks = _chunks_from(source, delivered)
            raise

    try:
        while chunk := with_retries(next_chunk, source.location, _RETRIES):
            delivered += len(chunk)
            yield chunk
    except Exception as error:  # each filesystem has its own errors for a dropped connection
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UserError(f"Cannot read {source.name}: {cause}.") from None


def _chunks_from(source: SourceFile, start: int) -> Iterator[bytes]:
    """The bytes from offset `start` on. Earlier ones are read and dropped: not every server can seek."""
    position = 0
    with _open(source.location) as file:
        while chunk := file.read(_CHUNK):
            position += len(chunk)
            if position > start:
                yield chunk[start - position :]
    if position < source.size:
        raise EOFError(f"it ended after {position:,} of {source.size:,} bytes")


def decompress(stream: Stream) -> Iterator[bytes] | None:
    """The content of a compressed stream, or None if it is not one."""
    if stream.head.startswith(b"\x1f\x8b"):
        return chunks_of(gzip.GzipFile(fileobj=stream.buffered()))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", stream.head):
        return _decompress_streams(stream, bz2.BZ2Decompressor)
    if stream.head.startswith(b"\xfd7zXZ\x00"):
        return _decompress_streams(stream, lzma.LZMADecompressor)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", stream.head):
        window = {int(zstd.DecompressionParameter.window_log_max): 31}  # as `zstd --long=31` needs
        return chunks_of(zstd.ZstdFile(stream.buffered(), options=window))
    return None


def inflated(chunks: Iterator[bytes], name: str, trace: Trace) -> Stream:
    """A stream of decompressed `chunks`, which count towards the limit that `check_inflation` enforces."""

    def counted() -> Iterator[bytes]:
        for chunk in chunks:
            trace.inflated += len(chunk)
            check_inflation(name, trace)
            yield chunk

    return Stream(counted(), _INFLATED_AHEAD)


def inflation_limit(trace: Trace) -> int:
    """The bytes that the part of a source which has been read may unpack to."""
    return FREE_INFLATION + MOST_INFLATION * trace.consumed


def check_inflation(name: str, trace: Trace, coming: int = 0) -> None:
    """Refuse a decompression bomb. `coming` is a size that an archive declares and has yet to unpack."""
    if trace.inflated + coming > inflation_limit(trace):
        raise UserError(
            f"{name} unpacks to more than the limit of {MOST_INFLATION} times its size, which real text "
            "does not. If it is genuine, unpack it yourself and give the result."
        )


def _open(location: Location) -> Any:
    if not location.is_url:
        return location.path.open("rb")
    system, path = filesystem(location)
    # A block size of 0 makes one request without a range, which every HTTP server can answer.
    return system.open(path, "rb", block_size=0 if location.text.startswith("http") else 1 << 24)


def _decompress_streams(stream: Stream, decompressor: _Decompressor) -> Iterator[bytes]:
    """The content of a bz2 or xz file, which may hold many streams, as parallel compressors write them.

    `BZ2File` and `LZMAFile`, which fsspec also uses, would lose data in silence: they take a damaged
    stream after the first for trailing garbage, and end the file there.
    """
    part = decompressor()
    while data := stream.read(_CHUNK):
        while data or not (part.eof or part.needs_input):
            if part.eof:
                if not (data := data.lstrip(b"\0")):  # xz allows padding between streams
                    break
                part = decompressor()
            if content := part.decompress(data, _CHUNK):
                yield content
            data = part.unused_data if part.eof else b""
    if not part.eof:
        raise EOFError("the data ends inside a stream")

"""Unpack any nesting of compression, zip and tar, and parse each file inside."""

import io
import re
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, Self

from ambilm.errors import UserError
from ambilm.pipelines.readers.formats import read_file, suffix
from ambilm.pipelines.readers.rows import RecordOrSkip, Request, Skipped, Trace
from ambilm.pipelines.readers.sources import is_hidden
from ambilm.pipelines.readers.streams import DAMAGE, Stream, check_inflation, chunks_of, decompress, inflated

DEEPEST = 6
"""The most layers of compression and archives around one file."""

_SAMPLE_BYTES = 1 << 24
"""About the most bytes of one WebDataset sample that are held in memory. A larger member is streamed."""
_MOST_EMPTY_READS = 16
_ANNOTATIONS = r"txt|json|cls2?|idx?|index|url|meta|np[yz]|pth|pyd|mp[34]?|msgpack|jpe?g|png|webp|wav|flac"
"""Suffixes that a WebDataset sample may hold beside its text."""


class _BadHeader(OSError):
    """An archive's header is damaged. As an `OSError`, it is among `DAMAGE`."""


@contextmanager
def _parsing_headers() -> Iterator[None]:
    """zipfile and tarfile trust a header's numbers and names, and let Python's own errors through."""
    try:
        yield
    except (ValueError, LookupError, ArithmeticError, RuntimeError, struct.error) as error:
        raise _BadHeader(str(error)) from None


@dataclass(frozen=True)
class Unpacker:
    """Unpacks recursively. `depth` counts the layers that are already open."""

    request: Request
    depth: int = 0

    @property
    def trace(self) -> Trace:
        return self.request.trace

    def rows(self, stream: Stream, name: str) -> Iterator[RecordOrSkip | str]:
        """The rows of every file in `stream`: records, or strings for plain text. `name` is for messages."""
        if self.depth > DEEPEST:
            raise UserError(f"{name} lies inside more than the limit of {DEEPEST} archives. Unpack it first.")
        inner = replace(self, depth=self.depth + 1)
        try:
            if content := decompress(stream):
                yield from inner.rows(inflated(content, name, self.trace), name)
            elif stream.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                yield from inner._zip(stream, name)
            elif stream.head[257:263] in (b"ustar\x00", b"ustar ") and 0 in stream.head[:257]:
                yield from inner._tar(stream, name)
            else:
                yield from read_file(stream, name, self.request)
        except DAMAGE as error:
            yield Skipped(name, f"the rest of the file is damaged or cut short ({error}). Fetch it again")

    def _zip(self, stream: Stream, name: str) -> Iterator[RecordOrSkip | str]:
        with stream.seekable_file() as file:
            with _parsing_headers():
                archive = zipfile.ZipFile(file)
                files = [member for member in archive.infolist() if not member.is_dir()]
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                yield Skipped(name, "it is an office document. Export it as CSV or as plain text")
                return
            members = [member for member in files if self._wanted(member.filename, name)]
            check_inflation(name, self.trace, coming=sum(member.file_size for member in members))
            for member in members:
                place = f"{name}/{member.filename}"
                try:
                    with _parsing_headers():
                        content = archive.open(member)
                except (_BadHeader, zipfile.BadZipFile) as error:
                    cause = "it needs a password" if member.flag_bits & 1 else error
                    yield Skipped(place, f"it cannot be unpacked ({cause}). Unpack the archive first")
                    continue
                with content:
                    yield from self.rows(inflated(chunks_of(content), place, self.trace), place)

    def _tar(self, stream: Stream, name: str) -> Iterator[RecordOrSkip | str]:
        """Consecutive members with the same name up to the first dot form one WebDataset sample."""
        sample: list[tuple[str, bytes]] = []
        key, size = None, 0
        file = _EndingReader(stream)
        with tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader, ignore_zeros=True) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # or memory grows with each header
                if member.islnk() or member.issym():
                    self.trace.note("link", f"Leaving out links in archives, such as {name}/{member.name}.")
                if not (member.isfile() and self._wanted(member.name, name)):
                    continue
                path, content = PurePosixPath(member.name), tar.extractfile(member)
                previous, key = key, (path.parent, path.name.partition(".")[0])
                if key != previous or size > _SAMPLE_BYTES:
                    yield from self._sample(sample)
                    sample, size = [], 0
                place, chunks = f"{name}/{path}", chunks_of(content)
                if member.issparse():  # its holes unpack to any size
                    yield from self.rows(inflated(chunks, place, self.trace), place)
                elif member.size > _SAMPLE_BYTES:
                    yield from self.rows(Stream(chunks), place)
                else:
                    sample.append((place, b"".join(chunks)))
                    size += member.size + tarfile.BLOCKSIZE
        yield from self._sample(sample)

    def _sample(self, members: list[tuple[str, bytes]]) -> Iterator[RecordOrSkip | str]:
        """Read a sample's text from `KEY.FIELD` (by default `KEY.txt`), or else from `KEY.json`.

        Its images, labels and metadata are left out. Any other member is read as a file of its own.
        """
        field, kinds = self.request.reading.text_field, [suffix(place) for place, _ in members]
        named = [field.lower()] if field else ["txt", "text"] if self.request.documents else []
        chosen = next((kind for kind in (*named, "json") if kind in kinds), None)
        self.trace.structured |= chosen in named
        for (place, content), kind in zip(members, kinds, strict=True):
            json_lines = kind == "json" and re.search(rb"\}\s*\n\{", content)  # a data file, not metadata
            if chosen and kind != chosen and not json_lines and re.fullmatch(_ANNOTATIONS, kind):
                self.trace.note(kind, f"Reading each sample's .{chosen}, and not the likes of {place}.")
                continue
            reader = self
            if kind == chosen != "json" and not self.request.reading.format and len(members) > 1:
                reading = replace(self.request.reading, format="text")
                reader = replace(self, request=replace(self.request, reading=reading))
            yield from reader.rows(Stream(iter([content])), place)

    def _wanted(self, member: str, archive: str) -> bool:
        if hidden := is_hidden(member):
            self.trace.note("hidden", f"Leaving out hidden and system files, such as {archive}/{member}.")
        return not hidden


class _EndingReader(io.BufferedReader):
    """Raises when it is read over and over at its end, as tarfile does to skip a member of a false size."""

    _empty_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._empty_reads += not data
        if self._empty_reads > _MOST_EMPTY_READS:
            raise EOFError("the archive ends inside a member")
        return data


class _StrictHeader(tarfile.TarInfo):
    """Raises at a damaged or missing header, which tarfile would take for the end of the archive.

    A complete archive ends with blocks of zeros, so the data may run out only straight after one.
    """

    @classmethod
    def fromtarfile(cls, tarfile_: Any) -> Self:
        start = tarfile_.fileobj.tell()
        try:
            with _parsing_headers():
                header = super().fromtarfile(tarfile_)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                tarfile_.zeros_end = tarfile_.fileobj.tell()
            elif tarfile_.fileobj.tell() != start or getattr(tarfile_, "zeros_end", None) != start:
                raise tarfile.ReadError(str(error)) from None
            raise
        if min((header.size, *chain.from_iterable(header.sparse or ()))) < 0:  # type: ignore[arg-type]
            raise _BadHeader("a member has a negative size")
        return header

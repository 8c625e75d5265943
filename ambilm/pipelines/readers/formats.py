"""Pick the parser for a file by its content, or by its extension if the content is ambiguous."""

import re
from collections.abc import Iterator

from ambilm.io.text import TextStream, Undecodable
from ambilm.pipelines.readers import columnar, jsonrows, plain, tables
from ambilm.pipelines.readers.rows import Format, RecordOrSkip, Request, Skipped
from ambilm.pipelines.readers.streams import Stream

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
}
_NEVER_TEXT = ("parquet", "arrow", "zip", "tar", "tgz")
_COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz)){1,8}$")
_LFS_POINTER = "version https://git-lfs."
_BINARY = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"\x7fELF", b"\x93NUMPY", b"\xd0\xcf\x11\xe0", b"7z\xbc")
"""How PDF, PNG, JPEG, ELF, NumPy, old Office and 7z files begin."""
_NOT_TEXT = "it is not text, nor a format that ambilm reads. Leave it out of the sources"
_CONTROL = re.compile("[\x00-\x07\x0e-\x1a]")


def suffix(name: str) -> str:
    """The extension in lower case, ignoring those of compression: `json` for `a.JSON.gz`."""
    stem, _, extension = _COMPRESSED.sub("", name.lower()).rpartition("/")[2].rpartition(".")
    return extension if stem else ""


def read_file(stream: Stream, name: str, request: Request) -> Iterator[RecordOrSkip | str]:
    """The rows of one file that is no longer compressed or archived."""
    if not stream.head and stream.path and _COMPRESSED.search(name.lower()):
        yield Skipped(name, "it has no bytes, as after a failed download. Fetch it again")
        return
    if columnar.recognises(stream.head):
        request.trace.structured = True
        yield from columnar.read(stream, name, request)
        return
    advice = (
        ", or name its encoding with --encoding, such as cp1252 or gb18030" if request.has_encoding else ""
    )
    text = TextStream(stream.buffered(), stream.head, request.reading.encoding, advice)
    if stream.head.startswith(_BINARY):
        yield Skipped(name, _NOT_TEXT)
    elif _has_many_controls(text.start):
        advice = ". If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le or utf-16-be"
        yield Skipped(name, _NOT_TEXT + (advice if request.has_encoding else ""))
    else:
        try:
            yield from _read_text(text, name, request)
        except Undecodable as error:
            lost = "That spoils the lines just before it too, and all after it"
            yield Skipped(f"{name}, line {error.line}", f"{error.reason}. {lost}")


def _has_many_controls(start: str) -> bool:
    """Whether a file's `start` has more control characters than text would."""
    sample = start[:4096]
    return len(_CONTROL.findall(sample)) > max(len(sample) // 20, 4)


def _read_text(text: TextStream, name: str, request: Request) -> Iterator[RecordOrSkip | str]:
    kind = request.reading.format or _detect(text.start, suffix(name), request)
    if text.start.startswith(_LFS_POINTER):
        yield Skipped(name, "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
    elif kind == "text" and suffix(name) in _NEVER_TEXT and not request.reading.format:
        yield Skipped(name, f"it is not the {suffix(name)} file that its name promises. Fetch it again")
    elif kind == "text" or (kind == "csv" and request.lines and not request.documents):
        request.trace.plain = True
        yield from plain.lines(text, name) if request.lines else plain.read(text, name, request)
    else:
        request.trace.structured = True
        if request.flags and not request.reading.format and suffix(name) not in _BY_SUFFIX:
            request.trace.note(kind, f"Reading {name} as {kind.upper()}, going by its content. See --format.")
        if kind == "json":
            yield from jsonrows.read(text, name)
        else:
            yield from tables.read(text, name, request, tabs=kind == "tsv" or suffix(name) == "tsv")


def _detect(start: str, extension: str, request: Request) -> Format:
    if jsonrows.recognises(start):
        return "json"
    if tables.recognises(start, request.fields):
        return "csv"
    return _BY_SUFFIX.get(extension, "text" if request.documents else "csv")

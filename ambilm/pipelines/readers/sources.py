"""Expand the paths, folders, globs, brace ranges and URLs that a user gives into a list of files."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.io.storage import filesystem
from ambilm.pipelines.corpus.manifest import MANIFEST, UNIGRAM
from ambilm.pipelines.readers.braces import expand_braces
from ambilm.records.location import Location

_CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "_SUCCESS"}
_DATASET_METADATA = {"dataset_info.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class SourceFile:
    """One input file, or one Hugging Face dataset."""

    location: Location
    """An absolute path, a URL or `hf:NAME`."""
    size: int = 0
    """In bytes; 0 if unknown."""
    version: str = ""
    """A modification time or an ETag, by which a resumed preparation sees that the file has changed."""

    @property
    def name(self) -> str:
        """The location without credentials, for messages."""
        return str(self.location)


def is_hidden(path: str) -> bool:
    """Whether a file, or a folder above it, is one that systems and tools leave beside the data."""
    return any(part in _CLUTTER or (part[0] == "." and part != "..") for part in PurePosixPath(path).parts)


def find_sources(names: Iterable[str | Path | Location], exclude: Path | None = None) -> list[SourceFile]:
    """The files that `names` match, each once, outside the folder `exclude`. Every name must match one."""
    found: dict[str, SourceFile] = {}
    hidden: list[str] = []
    repeated = 0
    excluded = exclude and exclude.resolve()
    for given in names:
        for name in expand_braces(Location.of(given).text):
            for source in _matches(Location(name), excluded, hidden):
                identity = source.location.identity
                repeated += identity in found
                found.setdefault(identity, source)
    if not found:
        raise UserError("Give at least one source: a file, a folder, a glob or a URL.")
    if hidden:
        fix = "Name one to read it."
        say(f"Leaving out {len(hidden):,} hidden or system entries, such as {hidden[0]}. {fix}")
    if repeated:
        say(f"Reading each file once, though {repeated:,} were named again.")
    return list(found.values())


def local_files(name: str) -> list[Path]:
    """The files that a local name stands for, without a word about those that are left out."""
    return [source.location.path for each in expand_braces(name) for source in _local(each, None, [])]


def _matches(location: Location, exclude: Path | None, hidden: list[str]) -> list[SourceFile]:
    """The files that one name stands for, once its braces are expanded. There is at least one."""
    if not location.text:
        raise UserError("A source's name is empty.")
    if location.is_url:
        sources = _remote(location, hidden)
    elif location.is_dataset:
        sources = [SourceFile(location)]
    else:
        sources = _local(location.text, exclude, hidden)
    if not sources:
        raise UserError(f"There are no files in {location}.")
    return sources


def _local(name: str, exclude: Path | None, hidden: list[str]) -> list[SourceFile]:
    pattern = name if os.path.lexists(name) else os.path.expanduser(name)  # noqa: PTH111
    try:
        matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    except RecursionError:  # a pattern of a thousand levels
        matches = []
    if not matches:
        raise UserError(f"There is no file or folder at {name}. Check the name, or quote it if it is a glob.")
    paths = [Path(match).absolute() for match in matches]
    paths = [path for path in paths if not (exclude and path.resolve().is_relative_to(exclude))]
    try:
        # `**` matches a folder and also the files in it.
        return list(dict.fromkeys(source for path in paths for source in _walk(path, exclude, hidden, ())))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _walk(
    path: Path, exclude: Path | None, hidden: list[str], above: tuple[Path, ...]
) -> Iterator[SourceFile]:
    """The files at or below `path`. Hidden ones are added to `hidden`. `above` holds its parent folders."""
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        yield SourceFile(Location.of(path), status.st_size, str(status.st_mtime_ns))
    elif not stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    elif (real := path.resolve()) != exclude and real not in above:  # a symlink may form a loop
        names = {child.name for child in path.iterdir()}
        if {MANIFEST, UNIGRAM} <= names:
            raise UserError(f"{path} is a prepared corpus, not raw text. Leave it out of the sources.")
        if {"dataset_info.json", "state.json"} <= names or "dataset_dict.json" in names:
            names = _dataset_files(path, names)
        for name in sorted(names):
            if is_hidden(name):
                hidden.append(str(path / name))
            else:
                yield from _walk(path / name, exclude, hidden, (*above, real))


def _dataset_files(path: Path, names: set[str]) -> set[str]:
    """The data files of a `datasets.save_to_disk` folder, without its metadata or the caches of `map`.

    A folder with several splits is refused, so that a test split is never trained on by accident.
    """
    if len(splits := sorted(name for name in names if (path / name / "state.json").is_file())) > 1:
        raise UserError(f"{path} holds the splits {', '.join(splits)}. Name the folder of the one you want.")
    return {name for name in names - _DATASET_METADATA if not name.startswith("cache-")}


def _remote(url: Location, hidden: list[str]) -> list[SourceFile]:
    system, path = filesystem(url)
    is_pattern = "*" in url.address
    try:
        if not (is_pattern or url.address.endswith("/")):
            entry = system.info(path)
            if entry.get("mimetype") == "text/html" and not url.name.endswith((".html", ".htm")):
                raise ValueError("it is a web page, not a file. End a folder's address with a slash")
            if entry["type"] == "file":
                return [_remote_source(url, entry)]
        if url.query:
            raise ValueError("an address with a query cannot be listed. Name its files, as with {0..9}")
        if is_pattern:
            entries = system.glob(path, detail=True)
            for folder in [name for name, entry in entries.items() if entry["type"] == "directory"]:
                entries |= _remote_folder(system, folder, hidden)
        else:
            entries = _remote_folder(system, path, hidden)
    except Exception as error:  # each filesystem has its own errors
        cause = error.__cause__ or error
        reason = "no such file" if isinstance(cause, FileNotFoundError) else str(cause)
        raise UserError(f"Cannot read {url}: {reason}. Check the address and access.") from None
    files = [name for name, entry in entries.items() if entry["type"] == "file" and not name.endswith("/")]
    return [
        _remote_source(_listed_location(url, system, path, name), entries[name]) for name in sorted(files)
    ]


def _listed_location(url: Location, system: Any, path: str, name: str) -> Location:
    """The location of the file `name`, which was found by listing `url`, whose path on `system` is `path`.

    Filesystems such as FTP list bare paths, so the host and the password come from `url`.
    """
    typed, listed = url.text.rstrip("/"), path.rstrip("/")
    if typed.endswith(listed):
        return Location(typed.removesuffix(listed) + name)
    return Location(system.unstrip_protocol(name))


def _remote_folder(system: Any, folder: str, hidden: list[str]) -> dict[str, Any]:
    entries = system.find(folder, detail=True)
    left_out = [name for name in entries if is_hidden(name.removeprefix(folder).lstrip("/"))]
    hidden += left_out
    return {name: entries[name] for name in entries.keys() - left_out}


def _remote_source(url: Location, entry: dict[str, object]) -> SourceFile:
    keys = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "mtime")
    version = next((str(entry[key]) for key in keys if entry.get(key)), "")
    return SourceFile(url, size if isinstance(size := entry.get("size"), int) else 0, version)

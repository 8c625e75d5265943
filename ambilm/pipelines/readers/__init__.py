"""Text files and JSONL to documents."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ambilm.decoding import read_text

Unit = Literal["file", "line", "paragraph"]
Format = Literal["text", "json", "csv", "tsv"]


@dataclass(frozen=True)
class Reading:
    text_field: str | None = None
    split: Unit | None = None
    format: Format | None = None
    encoding: str | None = None
    skip_bad: bool = False


@dataclass(frozen=True)
class Skipped:
    place: str
    reason: str
    bad: bool


@dataclass(frozen=True)
class Source:
    name: str
    size: int
    version: str


def find_sources(names: Sequence[str], exclude: Path) -> list[Source]:
    paths = [
        p for n in map(Path, names) for p in (sorted(n.rglob("*")) if n.is_dir() else [n]) if p.is_file()
    ]
    return [Source(str(path), path.stat().st_size, str(path.stat().st_mtime_ns)) for path in paths]


def read_source(source: Source, reading: Reading, position: list[int]) -> Iterator[str | Skipped]:
    text = read_text(Path(source.name))
    if source.name.endswith(".jsonl"):
        yield from (json.loads(line)[reading.text_field or "text"] for line in text.split("\n") if line)
    else:
        yield text

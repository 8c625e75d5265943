"""One pass over a corpus's training split, holding only the test items and a shard for each worker."""

import json
import os
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from ambilm.contamination.matching import RunIndex
from ambilm.contamination.sources import Options, Source, read_sources
from ambilm.errors import UserError
from ambilm.evaluation.item_ids import content_ids
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import Progress
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.readers.rows import Unit
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.processes.children import usable_cores
from ambilm.processes.pool import map_in_order
from ambilm.records.stamp import stamp
from ambilm.studies.report.exclusion import FORMAT, KIND, read_overlap

_Found = dict[int, str]
"""By an item's index: a run of words that the corpus shares with it."""


def overlap(
    data: str | Path,
    against: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    words: int = 13,
    layout: str | None = None,
    text_fields: str | Sequence[str] = (),
    split: Unit | None = None,
    encoding: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Which items of the files or studies `against` share a run of so many `words` with the corpus `data`.

    The result is also written to `out`, which `report` takes as `without`.
    """
    for flag, value in (("--words", words), ("--workers", 1 if workers is None else workers)):
        if value < 1:
            raise UserError(f"{flag} must be at least 1, not {value}.")
    path = None if out is None else _destination(Path(out).expanduser())
    corpus = Corpus.open(data)
    tokenizer, names = corpus.tokenizer(), [against] if isinstance(against, str | Path) else against
    fields = text_fields.split(",") if isinstance(text_fields, str) else text_fields
    options = Options(layout, tuple(filter(None, map(str.strip, fields))), split, encoding)
    sources = [each for name in names for each in read_sources(str(name), options, tokenizer)]
    if not sources:
        raise UserError("There are no test items to look for. Give --against a file of them.")
    index = RunIndex([item.texts for source in sources for item in source.items], words)

    found: _Found = {}
    shards = corpus.manifest.train
    searches = map_in_order(
        partial(_search, corpus, tokenizer, index), range(len(shards)), workers or usable_cores()
    )
    with Progress("tokens", corpus.tokens("train")) as progress:
        for shard, hits in zip(shards, searches, strict=True):
            found = hits | found
            progress.advance(shard.tokens)

    starts = accumulate((len(source.items) for source in sources), initial=0)
    result = {
        **stamp(FORMAT),
        "kind": KIND,
        "corpus": corpus.name,
        "fingerprint": corpus.fingerprint,
        "words": words,
        "sources": [
            _summary(source, start, found, index) for source, start in zip(sources, starts, strict=False)
        ],
    }
    if path:
        write_atomically(path, json.dumps(result, ensure_ascii=False) + "\n")
    return result


def _destination(path: Path) -> Path:
    """Checked first, since the pass may take hours. Only an earlier result is replaced."""
    if path.exists():
        try:
            read_overlap(path)
        except UserError:
            raise UserError(f"{path} exists, and is not an earlier overlap. Choose another --out.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path.parent} cannot be written to. Choose another --out.")
    return path


def _search(corpus: Corpus, tokenizer: Tokenizer, index: RunIndex, shard: int) -> _Found:
    found: _Found = {}
    for document in corpus.documents("train", shard):
        for item, run in index.search(tokenizer.decode(document.tokens)):
            found.setdefault(item, run)
    return found


def _summary(source: Source, start: int, found: _Found, index: RunIndex) -> dict[str, Any]:
    ids = [content_ids(item.contents).tolist() for item in source.items]
    return {
        "name": source.name,
        "layout": source.layout,
        "items": len(source.items),
        "too_short": int(index.too_short[start : start + len(source.items)].sum()),
        "found": [
            {"item": number, "place": item.place, "run": found[start + number], "ids": ids[number]}
            for number, item in enumerate(source.items)
            if start + number in found
        ],
        "ids": [each for own in ids for each in own],
    }

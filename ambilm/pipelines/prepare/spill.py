"""Tokenised documents on disk, in files sorted by a hash of their text.

These are the spill files of an external sort. The hash, which is called the key, shuffles the corpus, splits
it (the lowest keys are held out, so duplicates stay together) and divides it into shards (a range of keys is
one slice of each file). It also makes the corpus a function of its documents alone: not of their order, their
files, the parts or the workers.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ambilm.errors import UserError
from ambilm.example import Ints
from ambilm.io.atomic import sync
from ambilm.pipelines.corpus.block import Table
from ambilm.pipelines.corpus.placement import key_of
from ambilm.pipelines.tokenizer import Tokenizer

DOCUMENT = np.dtype([("key", "<i8"), ("tie", "<u4"), ("length", "<u4")])
"""One entry of a spill file's table. `tie` orders texts that share a key because they differ only in the
white space around them."""
WORD, SENTENCE, FLAG_BITS = 1, 2, 2

FlaggedTokens = NDArray[np.uint32]
"""Tokens as `id << FLAG_BITS | flags`, where `WORD` and `SENTENCE` flag a token that starts one."""


@dataclass(frozen=True)
class Spill:
    """A file that holds a table of `documents` entries and then their flagged tokens."""

    path: Path
    documents: int
    skipped: int
    """How many rows of the sources gave no document while this file was being filled."""

    def table(self) -> Table:
        return np.fromfile(self.path, DOCUMENT, self.documents)

    def offsets(self, keys: Ints) -> Ints:
        """[keys, 2]: how many of the file's documents, and of its tokens, have at most each key."""
        table = self.table()
        documents = np.searchsorted(table["key"], keys, side="right")
        tokens = np.concatenate([[0], np.cumsum(table["length"], dtype=np.int64)])
        return np.stack([documents, tokens[documents]], axis=1)


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[Table, FlaggedTokens]:
    """A table entry for each text, and their tokens end to end."""
    batch = tokenizer.encode_batch(texts)
    table = np.empty(len(texts), DOCUMENT)
    table["key"] = [key_of(text) for text in texts]
    table["tie"] = [zlib.crc32(text.encode()) for text in texts]
    table["length"] = batch.lengths
    flags = batch.word_start * np.uint8(WORD) | batch.sentence_start * np.uint8(SENTENCE)
    return table, batch.tokens.astype("<u4") << FLAG_BITS | flags


def write_spill(path: Path, batches: Sequence[tuple[Table, FlaggedTokens]]) -> None:
    """Sort the batches' documents into one file, leaving out those without tokens."""
    table = np.concatenate([np.empty(0, DOCUMENT), *(table for table, _ in batches)])
    owners = np.repeat(np.arange(len(batches)), [len(table) for table, _ in batches])
    ends = np.concatenate(
        [np.empty(0, int), *(np.cumsum(table["length"], dtype=int) for table, _ in batches)]
    )
    order = np.argsort(table["key"])
    order = order[table["length"][order] > 0]
    views = [tokens.data for _, tokens in batches]
    with path.open("wb", buffering=1 << 20) as file:
        file.write(table[order].tobytes())
        spans = zip(owners[order], (ends - table["length"])[order], ends[order], strict=True)
        file.writelines(views[owner][start:end] for owner, start, end in spans)
    sync(path)


def read_slices(spills: Sequence[Spill], start: Ints, end: Ints) -> tuple[Table, FlaggedTokens]:
    """The documents of each file between two of its `offsets`. `start` and `end` are [files, 2]."""
    filled = np.concatenate([[[0, 0]], np.cumsum(end - start, axis=0)])
    table, tokens = np.empty(filled[-1, 0], DOCUMENT), np.empty(filled[-1, 1], "<u4")
    for place in np.flatnonzero(end[:, 0] > start[:, 0]).tolist():
        spill = spills[place]
        with spill.path.open("rb") as file:
            origins = (0, spill.documents * DOCUMENT.itemsize)
            for column, array in enumerate((table, tokens)):
                target = array[filled[place, column] : filled[place + 1, column]].view(np.uint8)
                file.seek(origins[column] + start[place, column] * array.itemsize)
                if file.readinto(target.data) != len(target):
                    raise UserError(f"{spill.path} is cut short. Delete it and run the command again.")
    return table, tokens

"""A prepared corpus, read a block at a time from a folder or a URL."""

import bisect
import io
import tempfile
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from ambilm.document import Document
from ambilm.errors import UserError
from ambilm.example import Floats
from ambilm.io import storage
from ambilm.pipelines.corpus.block import Block, Table, load_array, untar
from ambilm.pipelines.corpus.manifest import (
    MANIFEST,
    SPLITS,
    STAGING,
    TOKENIZER,
    UNIGRAM,
    Manifest,
    Split,
    index_name,
    shard_name,
)
from ambilm.records.corpus_id import CorpusId
from ambilm.records.location import Location

if TYPE_CHECKING:
    from ambilm.pipelines.tokenizer import Tokenizer


class NotACorpus(UserError):
    """Nothing was ever prepared at this location, though it may hold raw text."""


class Corpus:
    """Opening reads only the manifest. Every later read is verified by a checksum that leads back to it."""

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.location, self.manifest = location, manifest
        self.name = str(location)
        """The location without credentials, for messages."""
        self.seq_len, self.packing = manifest.seq_len, manifest.packing
        self.rows_per_block, self.vocabulary = manifest.rows_per_block, manifest.vocabulary
        self.fingerprint = manifest.fingerprint()
        """Equal for corpora with the same content, wherever they lie."""
        # The number of each shard's first block, and then the number of blocks in the split.
        self._first_blocks = {
            split: [0, *accumulate(shard.blocks for shard in manifest.shards(split))] for split in SPLITS
        }
        self._indexes: dict[tuple[Split, int], Table] = {}

    @classmethod
    def open(cls, location: str | Path | Location) -> Self:
        """Open the folder that `prepare` wrote, or a copy behind an http(s), s3 or other fsspec URL."""
        root = Location.of(location).absolute()
        if root.name == MANIFEST:
            root = root.parent
        try:
            return cls(root, _read_manifest(root))
        except NotACorpus:
            raise
        except UserError:
            # Asked for a path below a file, a server may refuse, fail, or send that very file.
            if storage.is_file(root):
                fix = "Make one with `ambilm prepare`."
                raise NotACorpus(f"{root} is a file, not a prepared corpus. {fix}") from None
            raise

    def __reduce__(self) -> tuple[type[Self], tuple[Location, Manifest]]:
        """A worker gets the location and the manifest, and reads the indexes that it needs by itself."""
        return type(self), (self.location, self.manifest)

    def is_among(self, identity: Iterable[CorpusId]) -> bool:
        """Whether it is one of the corpora of a `CorpusMix.identity()`."""
        return any(each.names(self.fingerprint) for each in identity)

    def tokenizer(self) -> "Tokenizer":
        from ambilm.pipelines.tokenizer import Tokenizer
        from ambilm.pipelines.tokenizer_files import FILES

        with tempfile.TemporaryDirectory() as folder:
            for name in FILES:
                Path(folder, name).write_bytes(self._read_file(f"{TOKENIZER}/{name}"))
            return Tokenizer.load(folder)

    def unigram(self) -> Floats:
        """Each id's share of the training tokens."""
        counts = load_array(self._read_file(UNIGRAM))
        shares: Floats = (counts / counts.sum()).astype(np.float32)
        return shares

    def blocks(self, split: Split) -> int:
        return self._first_blocks[split][-1]

    def tokens(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.manifest.shards(split))

    @property
    def has_parts(self) -> bool:
        """Whether its held-out split has a document for the validation part and one for the test part."""
        return sum(shard.documents for shard in self.manifest.holdout) > 1

    def read_block(self, split: Split, index: int) -> Block:
        return Block(untar(io.BytesIO(self.block_bytes(split, index))), self.rows_per_block)

    def block_bytes(self, split: Split, index: int) -> bytes:
        """The block's range of its shard, which is a tar of one sample, checked against the shard's index."""
        if not 0 <= index < self.blocks(split):
            raise IndexError(f"the {split} split has {self.blocks(split)} blocks, so no block {index}")
        shard = bisect.bisect_right(self._first_blocks[split], index) - 1
        if (split, shard) not in self._indexes:
            expected = bytes.fromhex(self.manifest.shards(split)[shard].index_checksum)
            data = storage.read(self.location / index_name(split, shard), expected=expected)
            self._indexes[split, shard] = load_array(data)
        offset, size, expected = self._indexes[split, shard][index - self._first_blocks[split][shard]].item()
        url = self.location / shard_name(split, shard)
        return storage.read(url, span=(offset, offset + size), expected=expected, part=f"block {index}")

    def documents(self, split: Split, shard: int | None = None) -> Iterator[Document]:
        """Each document of the split, or of one of its shards, once and whole, in a fixed shuffled order.

        Holds one shard at a time.
        """
        edges = self._first_blocks[split][slice(None) if shard is None else slice(shard, shard + 2)]
        for blocks in map(range, edges, edges[1:]):
            found: dict[int, list[tuple[int, Document]]] = {}
            for index in blocks:
                block = self.read_block(split, index)
                pieces = [piece for row in block.rows() for piece in row]
                for offset, piece in zip(block.pieces["offset"].tolist(), pieces, strict=True):
                    found.setdefault(piece.id, []).append((offset, piece))
            for document in sorted(found):
                pieces = [piece for _, piece in sorted(found.pop(document), key=lambda entry: entry[0])]
                yield Document(
                    document,
                    np.concatenate([piece.tokens for piece in pieces]),
                    np.concatenate([piece.word_start for piece in pieces]),
                    np.concatenate([piece.sentence_start for piece in pieces]),
                )

    def _read_file(self, name: str) -> bytes:
        return storage.read(self.location / name, expected=bytes.fromhex(self.manifest.checksums[name]))


def _read_manifest(root: Location) -> Manifest:
    fix = "Make one with `ambilm prepare`."
    missing = NotACorpus(f"There is no prepared corpus at {root} (no {MANIFEST}). {fix}")
    if root.is_dataset:
        raise missing
    try:
        data = storage.read(root / MANIFEST)
    except storage.MissingFile:
        if root.is_local and (root.path / STAGING).is_dir():
            raise UserError(
                f"The preparation of {root} is not finished. Run `ambilm prepare` again with the same "
                "arguments, and without --part, to finish it."
            ) from None
        raise missing from None
    return Manifest.from_json(data, str(root / MANIFEST))

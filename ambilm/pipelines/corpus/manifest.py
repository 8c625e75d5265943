"""What manifest.json says about a prepared corpus. It is written last, so it marks a complete corpus.

It holds the checksum of each shard's index, and an index holds the checksum of each block. So the manifest
stays small at any scale, and yet identifies every token.
"""

import json
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from ambilm.document import Vocabulary
from ambilm.errors import UserError
from ambilm.io.storage import checksum
from ambilm.records import migrate
from ambilm.settings import Settings, require_format

FORMAT = 2
MANIFEST = "manifest.json"
UNIGRAM = "unigram.npy"
TOKENIZER = "tokenizer"
STAGING = ".unfinished"
"""The folder, inside the corpus's own, that holds a preparation until it is complete."""

Split = Literal["train", "holdout"]
SPLITS: tuple[Split, ...] = ("train", "holdout")
Packing = Literal["documents", "stream"]


class Shard(Settings):
    blocks: PositiveInt
    documents: PositiveInt
    tokens: PositiveInt
    index_checksum: str


class Manifest(Settings):
    format: int
    ambilm_version: str
    seq_len: PositiveInt
    packing: Packing
    rows_per_block: int = Field(gt=0, le=1 << 16)
    skipped: NonNegativeInt
    """Source rows that gave no document: empty ones, and bad ones if the user allowed it."""
    tokenizer: str
    """The tokenizer's fingerprint."""
    vocabulary: Vocabulary
    checksums: dict[str, str]
    """File name -> checksum, for the tokenizer's files and the unigram counts."""
    train: tuple[Shard, ...]
    holdout: tuple[Shard, ...]

    @classmethod
    def from_json(cls, data: bytes, source: str) -> Self:
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{source} is damaged ({error}). Restore it, or prepare the corpus again."
            ) from None
        require_format(values.get("format") if isinstance(values, dict) else None, FORMAT, source)
        return cls.parse(migrate.manifest(values), source)

    def shards(self, split: Split) -> tuple[Shard, ...]:
        return {"train": self.train, "holdout": self.holdout}[split]

    def fingerprint(self) -> str:
        """A hash of the corpus's content. Checkpoints store it, so what goes into it must never change."""
        content = self.model_dump_json(exclude={"format", "ambilm_version", "skipped", "checksums"})
        return checksum(content.encode()).hex()


def shard_name(split: Split, number: int) -> str:
    return f"{split}/{number:05d}.tar"


def index_name(split: Split, number: int) -> str:
    return f"{split}/{number:05d}.index.npy"

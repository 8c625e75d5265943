"""`inspect`: the size and settings of a prepared corpus, from its manifest alone."""

from dataclasses import dataclass
from pathlib import Path

from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.manifest import SPLITS, Packing


@dataclass(frozen=True)
class SplitSummary:
    documents: int
    tokens: int
    blocks: int
    shards: int


@dataclass(frozen=True)
class Summary:
    """What `ambilm inspect` prints. Counts are over both splits, and hold no special tokens."""

    location: str
    documents: int
    tokens: int
    skipped: int
    seq_len: int
    packing: Packing
    rows_per_block: int
    padding: float
    """The share of the rows' slots that hold no document token, the room for special tokens included."""
    vocab_size: int
    tokenizer: str
    fingerprint: str
    train: SplitSummary
    holdout: SplitSummary


def inspect(location: str | Path) -> Summary:
    """Describe a prepared corpus from its manifest."""
    corpus = Corpus.open(location)
    train, holdout = (
        SplitSummary(
            documents=sum(shard.documents for shard in corpus.manifest.shards(split)),
            tokens=corpus.tokens(split),
            blocks=corpus.blocks(split),
            shards=len(corpus.manifest.shards(split)),
        )
        for split in SPLITS
    )
    slots = (train.blocks + holdout.blocks) * corpus.rows_per_block * corpus.seq_len
    return Summary(
        location=corpus.name,
        documents=train.documents + holdout.documents,
        tokens=train.tokens + holdout.tokens,
        skipped=corpus.manifest.skipped,
        seq_len=corpus.seq_len,
        packing=corpus.packing,
        rows_per_block=corpus.rows_per_block,
        padding=1 - (train.tokens + holdout.tokens) / max(slots, 1),
        vocab_size=corpus.vocabulary.size,
        tokenizer=corpus.manifest.tokenizer,
        fingerprint=corpus.fingerprint,
        train=train,
        holdout=holdout,
    )

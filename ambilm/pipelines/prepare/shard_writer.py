"""The second half of preparation: spilled documents to shuffled, packed shards."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from ambilm.example import Ints
from ambilm.io.atomic import sync, write_atomically
from ambilm.io.progress import Progress, say
from ambilm.io.storage import checksum
from ambilm.pipelines.corpus.block import ENTRY, PIECE, Table, dump_array, encode_block, load_array
from ambilm.pipelines.corpus.manifest import SPLITS, Packing, Shard, Split, index_name, shard_name
from ambilm.pipelines.corpus.placement import KEYS
from ambilm.pipelines.prepare.packing import choose_rows_per_block, pack_documents, pack_stream
from ambilm.pipelines.prepare.spill import FLAG_BITS, SENTENCE, WORD, FlaggedTokens, Spill, read_slices
from ambilm.processes.pool import map_in_order

SHARD_TOKENS = 1 << 23
MOST_SHARDS = 1024
"""Each shard reads from every spill file, so beyond this number they grow instead of multiplying."""


@dataclass(frozen=True)
class ShardOptions:
    seq_len: int
    packing: Packing
    holdout: float
    vocab_size: int


@dataclass(frozen=True)
class _Bucket:
    """The documents of one shard: a range of hash keys, and so one slice of each sorted spill file."""

    split: Split
    number: int
    start: Ints
    """[spill files, 2]: the documents and the tokens that come before the slice. `end` is alike."""
    end: Ints


class ShardWriter:
    """Fills `folder`, keeping any shards that an interrupted writer with the same arguments finished."""

    def __init__(self, spills: Sequence[Spill], folder: Path, options: ShardOptions) -> None:
        # It imports torch, which takes seconds. So that waits until now, just before the workers are forked.
        from webdataset import TarWriter

        # With no date or owner in the tar headers, the same documents always give the same bytes.
        self._open_tar = partial(TarWriter, user="", group="", mode=0o644, mtime=0, encoder=False)
        self.spills, self.folder, self.options = spills, folder, options
        self.buckets = _plan_buckets(spills, _last_held_out_key(spills, options.holdout))
        train_tokens = sum(int((b.end - b.start)[:, 1].sum()) for b in self.buckets if b.split == "train")
        self.rows_per_block = choose_rows_per_block(train_tokens, options.seq_len)

    def write(self, workers: int, quiet: bool) -> tuple[dict[Split, list[Shard]], Ints]:
        """Return the manifest's entries, and how often each id occurs in the training split [vocabulary]."""
        shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
        unigram = np.zeros(self.options.vocab_size, np.int64)
        results = map_in_order(self._write_shard, self.buckets, workers)
        with closing(results), Progress("Packing shards", len(self.buckets), quiet=quiet) as progress:
            for bucket, (shard, counts) in zip(self.buckets, results, strict=True):
                shards[bucket.split].append(shard)
                if bucket.split == "train":
                    unigram += counts
                progress.advance()
        return shards, unigram

    def _write_shard(self, bucket: _Bucket) -> tuple[Shard, Ints]:
        """Write a shard and its index, unless they are there. Return its manifest entry and token counts."""
        folder, vocab_size = self.folder, self.options.vocab_size
        tar, index = (folder / name(bucket.split, bucket.number) for name in (shard_name, index_name))
        counted = folder / f"{bucket.split}-{bucket.number}.counts.npy"  # written last: the rest is then done
        if not (counted.exists() and index.exists() and tar.exists()):
            counted.unlink(missing_ok=True)
            tar.parent.mkdir(parents=True, exist_ok=True)
            counts, offsets = np.zeros(vocab_size, np.int64), [0]
            with tar.open("wb") as file, self._open_tar(file) as writer:
                for number, (pieces, flagged) in enumerate(self._blocks(bucket)):
                    ids = (flagged >> FLAG_BITS).astype("<u2" if vocab_size <= 1 << 16 else "<u4")
                    counts += np.bincount(ids, minlength=vocab_size)
                    sample = encode_block(pieces, ids, (flagged & WORD) > 0, (flagged & SENTENCE) > 0)
                    writer.write({"__key__": f"{bucket.split}-{bucket.number:05d}-{number:06d}", **sample})
                    offsets.append(writer.tarstream.offset)  # the file's own position lags, behind a buffer
            sync(tar)
            with tar.open("rb") as saved:
                entries = [(at, end - at, checksum(saved.read(end - at))) for at, end in pairwise(offsets)]
            write_atomically(index, dump_array(np.array(entries, ENTRY)))
            write_atomically(counted, dump_array(counts))
        documents, tokens = (bucket.end - bucket.start).sum(axis=0).tolist()
        data = index.read_bytes()
        blocks, digest = len(load_array(data)), checksum(data).hex()
        shard = Shard(blocks=blocks, documents=documents, tokens=tokens, index_checksum=digest)
        return shard, load_array(counted.read_bytes())

    def _blocks(self, bucket: _Bucket) -> Iterator[tuple[Table, FlaggedTokens]]:
        """Shuffle and pack one shard's documents. Yield each block's pieces, and their tokens end to end."""
        seq_len, rows_per_block = self.options.seq_len, self.rows_per_block
        table, flagged = read_slices(self.spills, bucket.start, bucket.end)
        first_id = int(bucket.start[:, 0].sum())
        rng = np.random.default_rng(first_id)
        # Sorting makes the order independent of the spill files, and shuffling then separates duplicates.
        order = rng.permutation(np.lexsort((table["tie"], table["key"])))
        lengths = table["length"].astype(np.int64)
        starts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
        if self.options.packing == "stream":
            documents, offsets, sizes, rows = pack_stream(lengths, seq_len)
        else:
            flags = flagged.view(np.uint8)[:: flagged.itemsize]  # each token's lowest byte, without a copy
            word, sentence = (flags & WORD).view(bool), (flags & SENTENCE) > 0
            documents, offsets, sizes, rows = pack_documents(starts, lengths, word, sentence, seq_len, rng)

        pieces = np.empty(len(rows), PIECE)
        pieces["row"], pieces["document"] = rows % rows_per_block, first_id + documents
        pieces["offset"], pieces["length"] = offsets, sizes
        pieces["ends"] = offsets + sizes == lengths[documents]
        origins = starts[documents] + offsets
        edges = np.searchsorted(rows, np.arange(0, rows[-1] + rows_per_block + 1, rows_per_block))
        for span in map(slice, edges, edges[1:]):
            runs = zip(origins[span].tolist(), sizes[span].tolist(), strict=True)
            yield pieces[span], np.concatenate([flagged[origin : origin + size] for origin, size in runs])


def _last_held_out_key(spills: Sequence[Spill], fraction: float) -> int:
    """Documents whose hash key is at most this are held out. It moves only if a split would be empty."""
    if fraction == 0:
        return -1
    lowest, highest = KEYS, -1
    for spill in spills:
        keys = spill.table()["key"]
        lowest, highest = min(lowest, int(keys[0])), max(highest, int(keys[-1]))
    last = int(fraction * KEYS)
    if lowest == highest:
        say("Nothing is held out, since there is only one distinct document. See --split to divide a file.")
        return -1
    if last < lowest:
        say(f"A held-out share of {fraction:g} picks no document of so few, so one is held out anyway.")
    if last >= highest:
        say(f"A held-out share of {fraction:g} picks every document of so few, so one is kept for training.")
    return min(max(last, lowest), highest - 1)


def _plan_buckets(spills: Sequence[Spill], last_held_out: int) -> list[_Bucket]:
    """Divide each split's range of keys evenly, into shards of about `SHARD_TOKENS`."""
    buckets: list[_Bucket] = []
    sides = np.array([-1, last_held_out, KEYS - 1])
    tokens = np.diff(sum(spill.offsets(sides)[:, 1] for spill in spills))
    for side, split in enumerate(reversed(SPLITS)):
        if count := min(math.ceil(tokens[side] / SHARD_TOKENS), MOST_SHARDS):
            low, high = sides[side : side + 2].tolist()
            keys = np.array([low + (high - low) * edge // count for edge in range(count + 1)])
            cuts = np.stack([spill.offsets(keys) for spill in spills], axis=1)  # [keys, files, 2]
            filled = [edge for edge in range(count) if (cuts[edge + 1] > cuts[edge]).any()]
            buckets += [_Bucket(split, n, cuts[edge], cuts[edge + 1]) for n, edge in enumerate(filled)]
    return buckets

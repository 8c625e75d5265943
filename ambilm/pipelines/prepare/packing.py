"""Packing documents into rows of `seq_len` slots, without dropping a token.

A piece is a whole document or a part of one. It takes a slot for each token, and `SPECIAL_SLOTS` more.
"""

import math

import numpy as np

from ambilm.document import SPECIAL_SLOTS
from ambilm.example import Bools, Ints

Pieces = tuple[Ints, Ints, Ints, Ints]
"""For each piece: its document, its offset in that document, its length and its row. Sorted by row."""

_ROWS_PER_BLOCK = 64


def choose_rows_per_block(tokens: int, seq_len: int) -> int:
    """64, or less for a small corpus, which needs many blocks to shuffle and a short last one."""
    wanted = math.isqrt(tokens // seq_len) // 4
    return min(1 << max(wanted.bit_length() - 1, 1), _ROWS_PER_BLOCK)


def pack_documents(
    starts: Ints, lengths: Ints, word: Bools, sentence: Bools, seq_len: int, rng: np.random.Generator
) -> Pieces:
    """Cut only the documents that are longer than a row, fit the pieces together and shuffle the rows.

    Document i is the `lengths[i]` tokens from `starts[i]` in `word` and `sentence`.
    """
    room = seq_len - SPECIAL_SLOTS
    pieces = []
    for document, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        offset = 0
        while length - offset > room:
            reach = slice(start + offset + 1, start + offset + room + 1)
            # rfind gives -1, and so a size of 0, where there is no boundary to cut at.
            size = sentence[reach].tobytes().rfind(1) + 1 or word[reach].tobytes().rfind(1) + 1 or room
            pieces.append((document, offset, size))
            offset += size
        pieces.append((document, offset, length - offset))
    documents, offsets, sizes = np.array(pieces, np.int64)[rng.permutation(len(pieces))].T
    rows = _best_fit(sizes + SPECIAL_SLOTS, seq_len)
    rows = rng.permutation(int(rows.max()) + 1)[rows]
    order = np.argsort(rows, kind="stable")
    return documents[order], offsets[order], sizes[order], rows[order]


def pack_stream(lengths: Ints, seq_len: int) -> Pieces:
    """Lay the documents end to end, cutting wherever a row is full."""
    pieces, row, free = [], 0, seq_len
    for document, length in enumerate(lengths.tolist()):
        offset = 0
        while offset < length:
            if free <= SPECIAL_SLOTS:
                row, free = row + 1, seq_len
            size = min(length - offset, free - SPECIAL_SLOTS)
            pieces.append((document, offset, size, row))
            offset += size
            free -= size + SPECIAL_SLOTS
    documents, offsets, sizes, rows = np.array(pieces, np.int64).T
    return documents, offsets, sizes, rows


def _best_fit(sizes: Ints, capacity: int) -> Ints:
    """Each item's row, by best-fit decreasing: largest first, each into the fullest row that has room."""
    order = np.argsort(-sizes, kind="stable")
    rows_with: dict[int, list[int]] = {}  # free slots -> rows
    gaps = 0  # bit f is set while some row has exactly f slots free
    placed, opened = [], 0
    for size in sizes[order].tolist():
        if fitting := gaps >> size:
            free = size + (fitting & -fitting).bit_length() - 1
            row = rows_with[free].pop()
            if not rows_with[free]:
                gaps ^= 1 << free
        else:
            free, row, opened = capacity, opened, opened + 1
        rows_with.setdefault(free - size, []).append(row)
        gaps |= 1 << (free - size)
        placed.append(row)
    rows = np.empty_like(sizes)
    rows[order] = placed
    return rows

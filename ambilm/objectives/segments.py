"""Cutting a document into two segments, and drawing a second segment from another document."""

from collections.abc import Sequence

import numpy as np

from ambilm.document import Document
from ambilm.example import Bools
from ambilm.objectives.masking import edges_of, pick

_QUICK_TRIES = 8


def excerpt(document: Document, start: int, stop: int) -> Document:
    return Document(
        document.id,
        document.tokens[start:stop],
        document.word_start[start:stop],
        document.sentence_start[start:stop],
        ends=document.ends and stop >= len(document.tokens),
    )


def backwards(document: Document) -> Document:
    """The same text from its last token to its first. Words and sentences now start where they ended."""

    def mirrored(starts: Bools) -> Bools:
        return np.concatenate([[True], starts[:0:-1]])

    flags = mirrored(document.word_start), mirrored(document.sentence_start)
    return Document(document.id, document.tokens[::-1], *flags, ends=False)


def split(document: Document, rng: np.random.Generator) -> tuple[Document, Document]:
    """Cut between two sentences, or else two words, or else two tokens. A lone token has no second part."""
    cuts = document.sentence_start[1:].nonzero()[0]
    if not len(cuts):
        cuts = document.word_start[1:].nonzero()[0]
    cut = 1 + (int(cuts[pick(len(cuts), rng)]) if len(cuts) else pick(len(document) - 1, rng))
    return excerpt(document, 0, cut), excerpt(document, cut, len(document))


def stranger(document: Document, others: Sequence[Document], rng: np.random.Generator) -> Document | None:
    """One of `others` that comes from another source document, if there is any."""
    for _ in range(_QUICK_TRIES if others else 0):
        if (other := others[pick(len(others), rng)]).id != document.id:
            return other
    rest = [other for other in others if other.id != document.id]
    return rest[pick(len(rest), rng)] if rest else None


def passage(document: Document, room: int, rng: np.random.Generator) -> Document:
    """The run of whole sentences that comes nearest to filling `room` tokens, or else a part of one.

    A passage that stopped in mid-sentence, or early, would tell the sentence head that it is the random one.
    """
    edges = edges_of(document.sentence_start)
    starts = edges[:-1]
    lengths = edges[edges.searchsorted(starts + room, side="right") - 1] - starts
    longest = int(lengths.max())
    best = starts[lengths == longest]
    start = int(best[pick(len(best), rng)])
    return excerpt(document, start, start + (longest or room))


def look_alike(document: Document, rest: Document, rng: np.random.Generator) -> Document | None:
    """A stretch from inside one sentence that is as long as `rest`, up to a word, and ends as it does."""
    n = len(rest)
    begun = document.sentence_start.cumsum()
    starts = 1 + (begun[:-n] == begun[n:]).nonzero()[0]
    if not len(starts):
        return None
    word_edge = np.concatenate([document.word_start, [True]])
    likeness = (
        4 * (document.tokens[starts + n - 1] == rest.tokens[-1])
        + 2 * word_edge[starts + n]
        + word_edge[starts]
    )
    best = starts[likeness == likeness.max()]
    start = int(best[pick(len(best), rng)])
    return excerpt(document, start + int(word_edge[start : start + n].argmax()), start + n)


def sentence_pair(
    document: Document, others: Sequence[Document], short_rate: float, rng: np.random.Generator
) -> tuple[list[Document], int | None]:
    """The segments for next-sentence prediction, together no longer than `document`, and their label.

    Label 1 means that the second is random. There is no label where there was no choice: for a lone token,
    and in a block that holds no other document, or nothing like the rest of a lone sentence.
    """
    if rng.random() < short_rate:
        ends = edges_of(document.sentence_start)
        at_least = rng.integers(min(2, len(document)), len(document) + 1)
        document = excerpt(document, 0, int(ends[ends.searchsorted(at_least)]))
    if len(document) == 1:
        return [document], None
    first, second = split(document, rng)
    other = stranger(document, others, rng)
    if other is None:
        return [first, second], None
    if not second.sentence_start[0]:
        # BERT gives a lone sentence a random B, but a row has no room for more. So it is cut, and must then
        # get either label, or the cut alone would tell.
        for _ in range(_QUICK_TRIES):
            if foreign := look_alike(other, second, rng):
                return ([first, second], 0) if rng.random() < 0.5 else ([first, foreign], 1)
            other = stranger(document, others, rng) or other
        return [first, second], None
    if rng.random() < 0.5:
        return [first, second], 0
    for _ in range(_QUICK_TRIES):  # Look for a document with a sentence that is short enough.
        edges = edges_of(other.sentence_start)
        if (edges[1:] - edges[:-1]).min() <= len(second):
            break
        other = stranger(document, others, rng) or other
    return [first, passage(other, len(second), rng)], 1


def word_starts(segments: Sequence[Document]) -> Bools:
    """The word starts of one or two segments in a row. No word runs on from one into the next."""
    starts = np.concatenate([segment.word_start for segment in segments])
    starts[0] = starts[-len(segments[-1])] = True
    return starts

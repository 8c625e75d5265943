"""Cutting a document into two segments, and drawing a second segment from another document."""

from collections.abc import Sequence

import numpy as np

from ambilm.document import Document
from ambilm.example import Bools
from ambilm.objectives.masking import boundaries, random_index

_TRIES = 8
"""Random draws of another document, before a search settles for less."""


def excerpt(document: Document, start: int, stop: int) -> Document:
    """The tokens from `start` up to `stop`, as a document."""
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


def split_in_two(document: Document, rng: np.random.Generator) -> tuple[Document, Document]:
    """Cut between two sentences, or else two words, or else two tokens. A lone token has no second part."""
    cuts = document.sentence_start[1:].nonzero()[0]
    if not len(cuts):
        cuts = document.word_start[1:].nonzero()[0]
    cut = 1 + (int(cuts[random_index(len(cuts), rng)]) if len(cuts) else random_index(len(document) - 1, rng))
    return excerpt(document, 0, cut), excerpt(document, cut, len(document))


def other_document(
    document: Document, others: Sequence[Document], rng: np.random.Generator
) -> Document | None:
    """One of `others` that comes from another source document, if there is any."""
    for _ in range(_TRIES if others else 0):
        if (other := others[random_index(len(others), rng)]).id != document.id:
            return other
    rest = [other for other in others if other.id != document.id]
    return rest[random_index(len(rest), rng)] if rest else None


def sentences_to_fill(document: Document, room: int, rng: np.random.Generator) -> Document:
    """The run of whole sentences that comes nearest to filling `room` tokens, or else a part of one.

    A random segment that stopped in mid-sentence, or early, would give its label away to the sentence head.
    """
    edges = boundaries(document.sentence_start)
    starts = edges[:-1]
    lengths = edges[edges.searchsorted(starts + room, side="right") - 1] - starts
    longest = int(lengths.max())
    best = starts[lengths == longest]
    start = int(best[random_index(len(best), rng)])
    return excerpt(document, start, start + (longest or room))


def similar_span(document: Document, rest: Document, rng: np.random.Generator) -> Document | None:
    """A negative for `rest`, the second half of a sentence that was cut in two: a span of `document`.

    It lies inside one sentence and is about as long as `rest`. So that its form does not give it away, it
    preferably ends in the same token, and at word boundaries. None if no sentence is long enough.
    """
    n = len(rest)
    sentence_of = document.sentence_start.cumsum()
    starts = 1 + (sentence_of[:-n] == sentence_of[n:]).nonzero()[0]
    if not len(starts):
        return None
    word_edge = np.concatenate([document.word_start, [True]])
    score = (
        4 * (document.tokens[starts + n - 1] == rest.tokens[-1])
        + 2 * word_edge[starts + n]
        + word_edge[starts]
    )
    best = starts[score == score.max()]
    start = int(best[random_index(len(best), rng)])
    return excerpt(document, start + int(word_edge[start : start + n].argmax()), start + n)


def sentence_pair(
    document: Document, others: Sequence[Document], short_rate: float, rng: np.random.Generator
) -> tuple[list[Document], int | None]:
    """The segments for next-sentence prediction, together no longer than `document`, and their label.

    Label 1 means that the second is from another document. The label is None where no such segment could
    have been drawn: for a single token, in a block with no other document, or if `similar_span` finds none.
    """
    if rng.random() < short_rate:
        ends = boundaries(document.sentence_start)
        at_least = rng.integers(min(2, len(document)), len(document) + 1)
        document = excerpt(document, 0, int(ends[ends.searchsorted(at_least)]))
    if len(document) == 1:
        return [document], None
    first, second = split_in_two(document, rng)
    other = other_document(document, others, rng)
    if other is None:
        return [first, second], None
    if not second.sentence_start[0]:
        # BERT appends a random B to a document of one sentence, but a packed row has no room for more tokens.
        # So the sentence is cut in two, and must get either label, or the cut alone would tell the label.
        for _ in range(_TRIES):
            if negative := similar_span(other, second, rng):
                return ([first, second], 0) if rng.random() < 0.5 else ([first, negative], 1)
            other = other_document(document, others, rng) or other
        return [first, second], None
    if rng.random() < 0.5:
        return [first, second], 0
    for _ in range(_TRIES):  # Look for a document with a sentence that is short enough.
        edges = boundaries(other.sentence_start)
        if (edges[1:] - edges[:-1]).min() <= len(second):
            break
        other = other_document(document, others, rng) or other
    return [first, sentences_to_fill(other, len(second), rng)], 1


def word_starts(segments: Sequence[Document]) -> Bools:
    """The word starts of one or two segments in a row. No word runs on from one into the next."""
    starts = np.concatenate([segment.word_start for segment in segments])
    starts[0] = starts[-len(segments[-1])] = True
    return starts

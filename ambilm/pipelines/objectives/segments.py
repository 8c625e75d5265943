"""Cutting a document into two segments, and drawing a second segment from another document."""

from collections.abc import Sequence

import numpy as np

from ambilm.example import Bools
from ambilm.pipelines.document import Document
from ambilm.pipelines.objectives.masking import starts_of

_QUICK_TRIES = 8


def excerpt(document: Document, start: int, stop: int) -> Document:
    return Document(
        document.id,
        document.tokens[start:stop],
        document.word_start[start:stop],
        document.sentence_start[start:stop],
        ends=document.ends and stop >= len(document),
    )


def backwards(document: Document) -> Document:
    """The same text from its last token to its first. Words and sentences now start where they ended."""

    def mirrored(starts: Bools) -> Bools:
        return np.concatenate([[True], starts[:0:-1]])

    flags = mirrored(document.word_start), mirrored(document.sentence_start)
    return Document(document.id, document.tokens[::-1], *flags, ends=False)


def split(document: Document, rng: np.random.Generator) -> tuple[Document, Document]:
    """Cut between two sentences, or else two words, or else two tokens. A lone token has no second part."""
    cut = len(document)
    for flags in (document.sentence_start, document.word_start, np.ones(len(document), bool)):
        if len(cuts := flags[1:].nonzero()[0]):
            cut = 1 + int(cuts[rng.integers(len(cuts))])
            break
    return excerpt(document, 0, cut), excerpt(document, cut, len(document))


def stranger(document: Document, others: Sequence[Document], rng: np.random.Generator) -> Document | None:
    """One of `others` that comes from another source document, if there is any."""
    for index in rng.integers(len(others), size=_QUICK_TRIES).tolist() if others else ():
        if (other := others[index]).id != document.id:
            return other
    rest = [other for other in others if other.id != document.id]
    return rest[rng.integers(len(rest))] if rest else None


def passage(document: Document, room: int, rng: np.random.Generator) -> Document:
    """Whole sentences from a random place, as many as fit in `room` tokens.

    A passage that stopped in mid-sentence, or early, would tell the sentence head that it is the random one.
    """
    edges = np.append(starts_of(document.sentence_start), len(document))
    early_enough = max(1, int(edges.searchsorted(len(document) - room, side="right")))
    start = int(edges[rng.integers(early_enough)])
    stop = int(edges[edges.searchsorted(start + room, side="right") - 1])
    return excerpt(document, start, stop if stop > start else start + room)


def sentence_pair(
    document: Document, others: Sequence[Document], short_rate: float, rng: np.random.Generator
) -> tuple[list[Document], int | None]:
    """The segments for next-sentence prediction, together no longer than `document`, and their label.

    Label 1 means that the second is random. There is no label where there was no choice: for a lone token,
    and in a block that holds no other document.
    """
    if rng.random() < short_rate:
        ends = np.append(starts_of(document.sentence_start)[1:], len(document))
        at_least = rng.integers(min(2, len(document)), len(document) + 1)
        document = excerpt(document, 0, int(ends[ends.searchsorted(at_least)]))
    if len(document) == 1:
        return [document], None
    first, second = split(document, rng)
    other = stranger(document, others, rng)
    if other is None:
        return [first, second], None
    if second.sentence_start[0] and rng.random() < 0.5:
        return [first, second], 0
    return [first, passage(other, len(second), rng)], 1


def word_starts(segments: Sequence[Document]) -> Bools:
    """The word starts of several segments in a row. No word runs on from one into the next."""
    return np.concatenate([flags for segment in segments for flags in ([True], segment.word_start[1:])])

"""Cutting a document into two segments, and drawing a second segment from another document."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ambilm.document import Document
from ambilm.example import Bools, Ints
from ambilm.objectives.masking import random_index

_TRIES = 8
"""Random draws of another document, before a search settles for less."""


@dataclass(slots=True)
class Segment:
    """One of the one or two texts of an example: some or all of a document's tokens."""

    tokens: Ints
    word_start: Bools


def segment(document: Document, start: int = 0, stop: int | None = None) -> Segment:
    """The tokens from `start` up to `stop`, as a segment."""
    return Segment(document.tokens[start:stop], document.word_start[start:stop])


def split(document: Document, cut: int) -> tuple[Segment, Segment]:
    """The tokens before the index `cut`, and the rest."""
    tokens, word_start = document.tokens, document.word_start
    return Segment(tokens[:cut], word_start[:cut]), Segment(tokens[cut:], word_start[cut:])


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


def choose_cut(document: Document, rng: np.random.Generator) -> int:
    """The index at which to cut a document of two or more tokens in two.

    The cut lies between two sentences, or else two words, or else two tokens.
    """
    cuts = document.sentence_start[1:].nonzero()[0]
    if not len(cuts):
        cuts = document.word_start[1:].nonzero()[0]
    if not len(cuts):
        return 1 + random_index(len(document) - 1, rng)
    return 1 + cuts.item(random_index(len(cuts), rng))


def other_document(
    document: Document, others: Sequence[Document], rng: np.random.Generator
) -> Document | None:
    """One of `others` that comes from another source document, if there is any."""
    choices = len(others)
    for _ in range(_TRIES if choices else 0):
        other = others[random_index(choices, rng)]
        if other.id != document.id:
            return other
    rest = [other for other in others if other.id != document.id]
    return rest[random_index(len(rest), rng)] if rest else None


def sentence_edges(document: Document) -> list[int]:
    """The index at which each sentence starts, and then the length. Index 0 always counts as a start."""
    edges: list[int] = document.sentence_start.nonzero()[0].tolist()
    if not edges or edges[0] > 0:
        edges.insert(0, 0)
    edges.append(len(document.tokens))
    return edges


def sentences_to_fill(document: Document, room: int, rng: np.random.Generator) -> Segment:
    """The run of whole sentences that comes nearest to filling `room` tokens, or else a part of one.

    A random segment that stopped in mid-sentence, or early, would give its label away to the sentence head.
    """
    edges = sentence_edges(document)
    longest, best = 0, []
    for start in edges[:-1]:
        length = edges[bisect_right(edges, start + room) - 1] - start
        if length > longest:
            longest, best = length, [start]
        elif length == longest:
            best.append(start)
        if longest == room:  # No run is longer, so only exact fits remain to be found, which is quicker.
            is_edge = set(edges)
            best = [each for each in edges if each + room in is_edge]
            break
    start = best[random_index(len(best), rng)]
    return segment(document, start, start + (longest or room))


def similar_span(document: Document, rest: Segment, rng: np.random.Generator) -> Segment | None:
    """A negative for `rest`, the second half of a sentence that was cut in two: a span of `document`.

    It lies inside one sentence and is about as long as `rest`. So that its form does not give it away, it
    preferably ends in the same token, and at word boundaries. None if no sentence is long enough.
    """
    n = len(rest.tokens)
    edges = sentence_edges(document)
    same_ending = (document.tokens[n:] == rest.tokens[-1]).nonzero()[0].tolist()
    starts = []
    for before in same_ending:
        if edges[bisect_right(edges, before)] > before + n:
            starts.append(before + 1)
    if not starts:
        for low, high in pairwise(edges):
            starts += range(low + 1, high - n + 1)
    if not starts:
        return None
    word_edge = document.word_start.tobytes() + b"\1"
    if len(starts) > 1:
        starts = [start for start in starts if word_edge[start + n]] or starts
        starts = [start for start in starts if word_edge[start]] or starts
    start = starts[random_index(len(starts), rng)]
    first_word = word_edge.find(1, start, start + n)
    return segment(document, max(start, first_word), start + n)


def sentence_pair(
    document: Document, others: Sequence[Document], short_rate: float, rng: np.random.Generator
) -> tuple[list[Segment], int | None]:
    """The segments for next-sentence prediction, together no longer than `document`, and their label.

    Label 1 means that the second is from another document. The label is None where no such segment could
    have been drawn: for a single token, in a block with no other document, or if `similar_span` finds none.
    """
    if rng.random() < short_rate:
        ends = sentence_edges(document)
        at_least = int(rng.integers(min(2, len(document)), len(document) + 1))
        document = excerpt(document, 0, ends[bisect_left(ends, at_least)])
    if len(document.tokens) == 1:
        return [segment(document)], None
    cut = choose_cut(document, rng)
    first, second = split(document, cut)
    other = other_document(document, others, rng)
    if other is None:
        return [first, second], None
    if not document.sentence_start[cut]:
        # BERT appends a random B to a document of one sentence, but a packed row has no room for more tokens.
        # So the sentence is cut in two, and must get either label, or the cut alone would tell the label.
        for _ in range(_TRIES):
            negative = similar_span(other, second, rng)
            if negative is not None:
                return ([first, second], 0) if rng.random() < 0.5 else ([first, negative], 1)
            other = other_document(document, others, rng) or other
        return [first, second], None
    if rng.random() < 0.5:
        return [first, second], 0
    room = len(second.tokens)
    for _ in range(_TRIES):  # Look for a document with a sentence that is short enough.
        edges = sentence_edges(other)
        if min(map(operator.sub, edges[1:], edges)) <= room:
            break
        other = other_document(document, others, rng) or other
    return [first, sentences_to_fill(other, room, rng)], 1


def word_starts(segments: Sequence[Segment]) -> Bools:
    """The word starts of one or two segments in a row. No word runs on from one into the next."""
    starts = np.concatenate([each.word_start for each in segments])
    starts[0] = starts[-len(segments[-1].tokens)] = True
    return starts

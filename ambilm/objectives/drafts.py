"""Making the examples of a row's documents in one go.

A numpy call costs about as much for a paragraph as for a whole row. So most built-in objectives work in two
steps. For each document they make a *draft*, which holds all that is random about its example and little
else. Then they lay out the drafts of a row together, with no more draws. A single example is a row of one.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ambilm.document import Document, Row, Vocabulary
from ambilm.example import QUERY, Example, Ints, Targets
from ambilm.objectives.abilities import Framing
from ambilm.objectives.base import Context, Objective


class Drafted(Objective):
    """An objective that implements `draft` and `lay_out` in place of `example`."""

    @abstractmethod
    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> Any:
        """Draw all that is random about one document's example."""

    @abstractmethod
    def lay_out(self, drafts: Sequence[Any], context: Context) -> Example:
        """The examples that one or more `drafts` describe, as `pack` would join them."""

    def terms_of(self, draft: Any) -> Iterable[str]:
        """The loss terms of the example that `draft` describes, in order."""
        return self.terms()

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        return self._row_example([document], context, rng)

    def _row_example(self, row: Row, context: Context, rng: np.random.Generator) -> Example:
        return self.lay_out([self.draft(document, context, rng) for document in row], context)


@dataclass(slots=True)
class FramedRow:
    """Documents end to end, each of one or two texts with the special tokens of a `Framing` around them."""

    tokens: Ints
    """[slots], as are `types` and `positions`."""
    types: Ints
    positions: Ints
    lengths: list[int]
    """[documents]: how many slots each has."""
    starts: Ints
    """[documents]: the first slot of each."""
    framing: Framing
    cuts: list[int]
    """[documents]: the length of the first text of each. It is empty if no document is a pair."""

    def slots(self, places: Ints, counts: Sequence[int]) -> Ints:
        """The slots of some tokens, ascending.

        `places` has `counts[k]` indices into the text of each document k in turn. They skip special tokens.
        """
        repeats = np.array(counts)
        slots: Ints = places + (self.starts + len(self.framing.start)).repeat(repeats)
        if self.cuts:
            slots += len(self.framing.between) * (places >= np.array(self.cuts).repeat(repeats))
        slots.sort()
        return slots

    def example(
        self, targets: dict[str, Targets], reveal: Ints | None = None, horizon: Ints | None = None
    ) -> Example:
        """The finished row. Without `reveal`, its attention is bidirectional."""
        if reveal is None:
            reveal = np.zeros(len(self.tokens), np.int64)
        if horizon is None:
            horizon = reveal.copy()
        document = _runs(range(len(self.lengths)), self.lengths)
        return Example(self.tokens, self.positions, self.types, document, reveal, horizon, targets)


def frame_row(
    framing: Framing,
    vocabulary: Vocabulary,
    documents: Sequence[Sequence[Ints]],
    types: Sequence[tuple[int, int]] = (),
    queries: Sequence[int] = (),
) -> FramedRow:
    """Frame each of `documents`, which is one text or a pair, as `Framing.lay_out` does.

    `types` may give each document two segment types in place of the framing's. `queries` may give each a
    number of `QUERY` slots, which follow its last special token and continue its type and positions.
    """
    start, between, close = framing.special_ids(vocabulary)
    opening, middle, closing = len(start), len(between), len(close)
    pieces: list[Ints] = []
    run_types: list[int] = []  # the segment type of each run of slots
    run_lengths: list[int] = []
    lengths, starts, cuts = [], [], []
    total, has_pairs = 0, False
    for number, texts in enumerate(documents):
        own_types = types[number] if types else framing.types
        cut = len(texts[0])
        if len(texts) == 1:
            pieces += start, texts[0], close
            length = opening + cut + closing
            run_types.append(own_types[0])
            run_lengths.append(length)
        else:
            pieces += start, texts[0], between, texts[1], close
            first, second = opening + cut + middle, len(texts[1]) + closing
            length, has_pairs = first + second, True
            run_types += own_types
            run_lengths += first, second
        if framing.last_type is not None:
            run_lengths[-1] -= 1
            run_types.append(framing.last_type)
            run_lengths.append(1)
        if queries:
            pieces.append(_queries(queries[number]))
            run_lengths[-1] += queries[number]
            length += queries[number]
        cuts.append(cut)
        lengths.append(length)
        starts.append(total)
        total += length
    counting = np.arange(max(lengths))
    return FramedRow(
        tokens=np.concatenate(pieces),
        types=_runs(run_types, run_lengths),
        positions=np.concatenate([counting[:length] for length in lengths]),
        lengths=lengths,
        starts=np.array(starts),
        framing=framing,
        cuts=cuts if has_pairs else [],
    )


def plain_targets(at: Ints, labels: Ints) -> Targets:
    """What `Targets.of(at, labels)` gives, without its conversions. Each target reads one slot."""
    weights = np.empty(len(at), np.float32)
    weights.fill(1)
    return Targets(at[:, None], labels, np.zeros(len(at), np.int64), weights, float(len(at)))


def _runs(values: Sequence[int], lengths: Sequence[int]) -> Ints:
    """Each of `values`, repeated. Zeros are common, and much cheaper to make than to repeat."""
    return np.array(values).repeat(lengths) if any(values) else np.zeros(sum(lengths), np.int64)


@lru_cache(maxsize=256)
def _queries(count: int) -> Ints:
    return np.full(count, QUERY)

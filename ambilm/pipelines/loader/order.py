"""The data order: which row of which block each lane reads at each step.

A *lane* is one of the B places in the global batch. It reads a block from end to end, one row a step, and
then moves to another. A *turn* is the run of steps between two such moves, which all lanes make together.
With one corpus of N blocks of R rows:

    turn, row    = divmod(step, R)
    epoch, index = divmod(turn * B + lane, N)
    block        = permutation_of_the_epoch[index]

With several corpora, each (turn, lane) is first given to one of them by weight, and each corpus counts its
own epochs. All of it is arithmetic on the step. So the order depends on neither ranks, workers nor objective,
a run can resume at any step without saved state, and nothing of size N is ever built.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ambilm.example import Ints

_FEISTEL_ROUNDS = 8
_COLUMNS_AT_ONCE = 512
"""Planning takes hundreds of numpy calls whatever its size, so a few lanes plan many turns in one go."""


@dataclass(frozen=True)
class CorpusShape:
    """All that the order needs to know of a corpus."""

    blocks: int
    rows: int
    """In each block."""
    weight: float = 1.0


@dataclass(frozen=True)
class Turn:
    """What some lanes read during one turn. Each array is [steps of the turn, lanes]."""

    corpus: Ints
    block: Ints
    row: Ints
    steps_in_block: Ints
    """How many steps the lane has already spent in this block, which bounds XLNet's memory."""


@dataclass(frozen=True)
class Order:
    corpora: Sequence[CorpusShape]
    seed: int
    global_batch: int

    @property
    def turn_steps(self) -> int:
        """The rows of the longest block. In a corpus of shorter blocks, a lane reads several in one turn."""
        return max(corpus.rows for corpus in self.corpora)

    def turns(self, turns: range, lanes: range) -> Iterator[Turn]:
        """What `lanes` read in each of `turns`."""
        at_once = max(_COLUMNS_AT_ONCE // len(lanes), 1)
        for first in turns[::at_once]:
            some = np.arange(first, min(first + at_once, turns.stop))
            plan = self._plan((some[:, None] * self.global_batch + np.array(lanes)).ravel())
            for low in range(0, len(some) * len(lanes), len(lanes)):
                yield Turn(*(array[:, low : low + len(lanes)] for array in vars(plan).values()))

    def _plan(self, columns: Ints) -> Turn:
        """A column is one lane in one turn, numbered `turn * global_batch + lane`."""
        steps = np.arange(self.turn_steps)[:, None]
        plan = Turn(*np.zeros((4, self.turn_steps, len(columns)), np.int64))
        shares = apportion(columns, [corpus.weight for corpus in self.corpora])
        for number, (mine, earlier_columns) in enumerate(shares):
            corpus = self.corpora[number]
            # A visit is one reading of one block. Each corpus numbers its visits through all of its epochs.
            visit, row = np.divmod(earlier_columns * self.turn_steps + steps, corpus.rows)
            visits, which = np.unique(visit, return_inverse=True)
            epochs, indices = np.divmod(visits, corpus.blocks)
            key = np.random.SeedSequence([self.seed, number]).generate_state(1, np.uint64).astype(np.uint64)
            blocks = shuffled(indices, corpus.blocks, _hash(key + epochs.astype(np.uint64)))
            plan.corpus[:, mine], plan.block[:, mine] = number, blocks[which]
            plan.row[:, mine] = (row + self._first_row(corpus, epochs)[which]) % corpus.rows
            plan.steps_in_block[:, mine] = np.minimum(row, steps)
        return plan

    def _first_row(self, corpus: CorpusShape, epochs: Ints) -> Ints:
        """The row at which each epoch starts to read its blocks, wrapping around at the end.

        A turn that spans several epochs, as every turn of a small corpus does, has several lanes in one
        block. They start evenly spaced, or the batch would hold copies of one row.
        """
        if len(self.corpora) == 1:
            visits = self.global_batch
            # Turns start at multiples of `visits`, modulo the blocks: 0, 4 and 2 for 4 visits of 6 blocks.
            latest_start = corpus.blocks - math.gcd(visits, corpus.blocks)
        else:
            share = corpus.weight / sum(other.weight for other in self.corpora)
            lanes = math.ceil(share * self.global_batch) + len(self.corpora) - 1
            visits, latest_start = math.ceil(lanes * self.turn_steps / corpus.rows), corpus.blocks - 1
        epochs_in_a_turn = min((latest_start + visits - 1) // corpus.blocks + 1, corpus.rows)
        return epochs % epochs_in_a_turn * corpus.rows // epochs_in_a_turn


def apportion(numbers: Ints, weights: Sequence[float]) -> Iterator[tuple[Ints, Ints]]:
    """Share out the integers 0, 1, 2... by weight, as evenly as rounding allows, and look up `numbers`.

    Yields for each weight the indices into `numbers` of those that it gets, and for each of these how many
    smaller integers it got. Each weight takes its share of what those before it left.
    """
    indices = np.arange(len(numbers))
    for index, weight in enumerate(weights):
        top, bottom = Fraction(weight / sum(weights[index:])).limit_denominator(10**7).as_integer_ratio()
        before = (numbers * top + bottom // 2) // bottom
        taken = ((numbers + 1) * top + bottom // 2) // bottom > before
        yield indices[taken], before[taken]
        indices, numbers = indices[~taken], (numbers - before)[~taken]


def shuffled(indices: Ints, size: int, keys: NDArray[np.uint64]) -> Ints:
    """`permutation[indices[i]]` for the permutation of `range(size)` that `keys[i]` picks, never built whole.

    A Feistel network permutes the next power of four, and is applied again to whatever lands beyond `size`
    (cycle walking).
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low_bits = (1 << half) - 1
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half, values[pending] & low_bits, keys[pending]
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = right, (left + _hash(key + (right * _FEISTEL_ROUNDS + round_))) & low_bits
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _hash(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64. Unlike numpy's generators, it cannot change between releases."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)

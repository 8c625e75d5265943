"""Which row each lane of the global batch reads at each step.

With B lanes and one corpus of N blocks of R rows, a turn is the R steps that a lane stays in one block:

    turn, row   = divmod(step, R)
    epoch, slot = divmod(turn * B + lane, N)
    block       = shuffled(slot, epoch)

All of it is arithmetic on the step. So the order depends on neither ranks, workers nor objective, any
step can come first, and nothing of size N is ever built.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ambilm.example import Ints

_ROUNDS = 8


@dataclass(frozen=True)
class CorpusShape:
    """All that the order knows of a corpus."""

    blocks: int
    rows: int
    """In each block."""
    weight: float = 1.0


@dataclass(frozen=True)
class Turn:
    """Each array is [steps of the turn, lanes]."""

    source: Ints
    block: Ints
    row: Ints
    earlier: Ints
    """How many steps the lane has already spent in this block."""


@dataclass(frozen=True)
class Order:
    sources: Sequence[CorpusShape]
    seed: int
    global_batch: int

    @property
    def turn_steps(self) -> int:
        """A lane stays with a source this long, going on to its next block if its blocks are shorter."""
        return max(source.rows for source in self.sources)

    def turn(self, turn: int, lanes: range) -> Turn:
        steps = np.arange(self.turn_steps)[:, None]
        plan = Turn(*np.zeros((4, self.turn_steps, len(lanes)), np.int64))
        weights = [source.weight for source in self.sources]
        for index, (mine, draws) in enumerate(deal(turn * self.global_batch + np.array(lanes), weights)):
            source = self.sources[index]
            visit, row = np.divmod(draws * self.turn_steps + steps, source.rows)
            visits, spread = np.unique(visit, return_inverse=True)
            epochs, slots = np.divmod(visits, source.blocks)
            key = np.random.SeedSequence([self.seed, index]).generate_state(1, np.uint64).astype(np.uint64)
            plan.source[:, mine] = index
            plan.block[:, mine] = shuffled(slots, source.blocks, _mix(key + epochs.astype(np.uint64)))[spread]
            plan.row[:, mine] = (row + self._head_start(source, epochs)[spread]) % source.rows
            plan.earlier[:, mine] = np.minimum(row, steps)
        return plan

    def _head_start(self, source: CorpusShape, epochs: Ints) -> Ints:
        """The row at which each epoch enters its blocks.

        A turn that spans several epochs, as every turn of a small corpus does, has several lanes in one
        block. They start evenly spaced, or the batch would hold copies of one row.
        """
        if len(self.sources) == 1:
            visits = self.global_batch
            latest_start = source.blocks - math.gcd(visits, source.blocks)
        else:
            share = source.weight / sum(other.weight for other in self.sources)
            lanes = math.ceil(share * self.global_batch) + len(self.sources) - 1
            visits, latest_start = math.ceil(lanes * self.turn_steps / source.rows), source.blocks - 1
        together = min((latest_start + visits - 1) // source.blocks + 1, source.rows)
        return epochs % together * source.rows // together


def deal(draws: Ints, weights: Sequence[float]) -> Iterator[tuple[Ints, Ints]]:
    """Deal the draws 0, 1, 2... out by weight, as evenly as whole numbers allow.

    Yields, for each weight, the indices of those `draws` that fall to it, and how many fell to it before
    each. Each source takes its share of what those before it left.
    """
    indices = np.arange(len(draws))
    for index, weight in enumerate(weights):
        top, bottom = Fraction(weight / sum(weights[index:])).limit_denominator(10**7).as_integer_ratio()
        before = (draws * top + bottom // 2) // bottom
        taken = ((draws + 1) * top + bottom // 2) // bottom > before
        yield indices[taken], before[taken]
        indices, draws = indices[~taken], (draws - before)[~taken]


def shuffled(slots: Ints, size: int, keys: NDArray[np.uint64]) -> Ints:
    """Where a permutation of `range(size)`, one for each key, sends each slot.

    A Feistel network permutes the next power of four, and is applied again to what lands beyond `size`.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low_bits = (1 << half) - 1
    values = slots.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half, values[pending] & low_bits, keys[pending]
        for round_ in range(_ROUNDS):
            left, right = right, (left + _mix(key + (right * _ROUNDS + round_))) & low_bits
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64. Unlike numpy's generators, it cannot change between releases."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)

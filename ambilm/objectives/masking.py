"""Choosing the tokens to hide, and what to show in their place.

On short documents the cost is the number of numpy calls, so this package avoids the slow wrappers
(`np.append`, `np.diff`, `Generator.integers`) where a plainer call does the same.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.document import Vocabulary
from ambilm.example import Bools, Ints
from ambilm.objectives.base import Context, Objective

Rolls = NDArray[np.float64]
"""Uniform draws from 0 up to 1."""


class Masked(Objective):
    """An objective that hides a share of the tokens."""

    mask_rate: float = Field(0.15, gt=0, le=1)
    """The share of tokens that are hidden."""
    final_mask_rate: float | None = Field(None, ge=0, le=1)
    """If set, the rate moves linearly from `mask_rate` to this over the run, or over its phase."""

    def rate(self, context: Context) -> float:
        """The mask rate at this point of the run."""
        if self.final_mask_rate is None:
            return self.mask_rate
        return self.mask_rate + (self.final_mask_rate - self.mask_rate) * context.progress


class Cloze(Masked):
    """Masks in place as BERT does: a target shows the mask token, a random token or itself."""

    random_rate: float = Field(0.1, ge=0, le=1)
    """The share of targets that show a random token instead of the mask."""
    keep_rate: float = Field(0.1, ge=0, le=1)
    """The share of targets that show their own token instead of the mask."""

    @model_validator(mode="after")
    def _leave_room_for_masks(self) -> Self:
        if self.random_rate + self.keep_rate >= 1:
            raise ValueError("random_rate and keep_rate must add up to less than 1, or nothing is masked.")
        return self

    def roll_fates(self, targets: int, rng: np.random.Generator) -> tuple[Rolls, Rolls]:
        """The draws for `corrupt`: one for each target, and one more for each that shows a random token."""
        fates = rng.random(targets)
        rate = self.random_rate
        swapped = 0
        for fate in fates.tolist() if rate else ():
            if fate < rate:
                swapped += 1
        return fates, rng.random(swapped)

    def corrupt(self, tokens: Ints, at: Ints, rolls: Sequence[tuple[Rolls, Rolls]], context: Context) -> None:
        """Mask, replace or keep each slot of `at` in `tokens`, by each document's `roll_fates` in turn."""
        fates = np.concatenate([each for each, _ in rolls])
        tokens[at[fates >= self.random_rate + self.keep_rate]] = context.vocabulary.mask
        swapped = at[fates < self.random_rate]
        if len(swapped):
            tokens[swapped] = self.random_tokens(np.concatenate([picks for _, picks in rolls]), context)

    def random_tokens(self, rolls: Rolls, context: Context) -> Ints:
        return uniform_tokens(rolls, context.vocabulary)


def uniform_tokens(rolls: Rolls, vocabulary: Vocabulary) -> Ints:
    """An id for each roll, drawn evenly from those that are not special."""
    ordinary = _ordinary_ids(vocabulary)
    return ordinary[uniform_indices(len(ordinary), rolls)]


@cache
def _ordinary_ids(vocabulary: Vocabulary) -> Ints:
    return np.delete(np.arange(vocabulary.size), vocabulary.special)


def random_index(choices: int, rng: np.random.Generator) -> int:
    """Uniform on `range(choices)`, faster than `rng.integers`."""
    return int(rng.random() * choices)


def uniform_indices(choices: int | Ints, rolls: Rolls) -> Ints:
    """An index below `choices` for each roll. `choices` may hold a bound for each."""
    return (rolls * choices).astype(np.int64)


def weighted_indices(cumulative: NDArray[np.float64], rolls: Rolls) -> Ints:
    """An index for each roll. `cumulative` is the running sum of the indices' weights."""
    chosen: Ints = cumulative[:-1].searchsorted(rolls * cumulative.item(-1), side="right")
    return chosen


def mask_count(rate: float, length: int) -> int:
    return round(rate * length) or 1


def choose_tokens(length: int, count: int, rng: np.random.Generator) -> Ints:
    """`count` distinct indices below `length` (or all of them), in no particular order."""
    return rng.random(length).argpartition(count if count < length else length - 1)[:count]


def boundaries(starts: Bools) -> Ints:
    """[units + 1]: the index at which each word or sentence starts, and then the length.

    Index 0 always counts as a start, also in a piece that was cut in the middle of one.
    """
    edges = np.empty(len(starts) + 1, bool)
    edges[:-1] = starts
    edges[0] = edges[-1] = True
    return edges.nonzero()[0]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The concatenation of `range(start, start + length)` for each pair."""
    shifts: Ints = (starts - lengths.cumsum() + lengths).repeat(lengths)
    return shifts + np.arange(len(shifts))


def choose_spans(
    sizes: Sequence[int], count: int, odds: tuple[float, ...], rng: np.random.Generator
) -> list[int]:
    """Draw spans of units (tokens or words, of `sizes` tokens each) until `count` tokens are covered.

    `odds[k]` is the relative probability of a span of k + 1 units. Spans may overlap. Returns the indices of
    the covered units, as they were drawn. The last span stops at the unit that reaches the count.
    """
    thresholds, total, mean = _span_lengths(odds)
    units, missing = len(sizes), count
    free = [True] * units + [False] * len(odds)  # A span may run past the end.
    drawn: list[int] = []
    while len(drawn) < units:
        batch = 4 + int(1.3 * count / mean) + len(drawn)  # nearly always enough, despite overlaps
        rolls = rng.random(2 * batch).data  # where each span starts, and then how long each is
        for span in range(batch):
            unit = int(rolls[span] * units)
            last = unit + bisect_right(thresholds, rolls[batch + span] * total)
            while unit <= last:
                if free[unit]:
                    free[unit] = False
                    drawn.append(unit)
                    missing -= sizes[unit]
                    if missing <= 0:
                        return drawn
                unit += 1
    return drawn


@cache
def _span_lengths(odds: tuple[float, ...]) -> tuple[list[float], float, float]:
    """The running sum of `odds` before the last, their whole sum, and the mean length of a span."""
    *thresholds, total = accumulate(odds)
    return thresholds, total, float(np.average(np.arange(1, len(odds) + 1), weights=odds))

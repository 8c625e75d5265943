"""Choosing the tokens to hide, and what to show in their place.

On short documents the cost is the number of numpy calls, so this package avoids the slow wrappers
(`np.append`, `np.diff`, `Generator.integers`) where a plainer call does the same.
"""

from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.document import Vocabulary
from ambilm.example import Bools, Ints
from ambilm.objectives.base import Context, Objective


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

    def corrupt(
        self, tokens: Ints, at: Ints, context: Context, rng: np.random.Generator, groups: Ints | None = None
    ) -> Ints:
        """A copy of `tokens` in which each slot of `at` is masked, replaced at random or kept.

        `groups` [targets] numbers each target's span, if all of a span must be treated alike.
        """
        roll = rng.random(len(at))
        if groups is not None:
            roll = roll[groups]
        shown = tokens.copy()
        shown[at[roll >= self.random_rate + self.keep_rate]] = context.vocabulary.mask
        swapped = at[roll < self.random_rate]
        if len(swapped):
            shown[swapped] = self.random_tokens(len(swapped), context, rng)
        return shown

    def random_tokens(self, count: int, context: Context, rng: np.random.Generator) -> Ints:
        return uniform_tokens(count, context.vocabulary, rng)


def uniform_tokens(count: int, vocabulary: Vocabulary, rng: np.random.Generator) -> Ints:
    """Ids drawn evenly from those that are not special."""
    ordinary = _ordinary_ids(vocabulary)
    return ordinary[random_indices(len(ordinary), count, rng)]


@cache
def _ordinary_ids(vocabulary: Vocabulary) -> Ints:
    return np.delete(np.arange(vocabulary.size), vocabulary.special)


def random_index(choices: int, rng: np.random.Generator) -> int:
    """Uniform on `range(choices)`, faster than `rng.integers`."""
    return int(rng.random() * choices)


def random_indices(choices: int | Ints, count: int, rng: np.random.Generator) -> Ints:
    """`count` uniform draws with replacement. `choices` may be [count], a bound for each."""
    return (rng.random(count) * choices).astype(np.int64)


def weighted_indices(cumulative: NDArray[np.float64], count: int, rng: np.random.Generator) -> Ints:
    """`count` indices drawn with replacement. `cumulative` is the running sum of their weights."""
    chosen: Ints = cumulative[:-1].searchsorted(rng.random(count) * cumulative[-1], side="right")
    return chosen


def mask_count(rate: float, length: int) -> int:
    return max(1, round(rate * length))


def choose_tokens(length: int, count: int, rng: np.random.Generator) -> Ints:
    """`count` distinct indices below `length` (or all of them), in order."""
    chosen = rng.random(length).argpartition(min(count, length - 1))[:count]
    chosen.sort()
    return chosen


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


def choose_spans(sizes: Ints, count: int, odds: tuple[float, ...], rng: np.random.Generator) -> Ints:
    """Draw spans of units (tokens or words, of `sizes` tokens each) until `count` tokens are covered.

    `odds[k]` is the relative probability of a span of k + 1 units. Spans may overlap. Returns the indices of
    the covered units, ascending. The last span stops at the unit that reaches the count.
    """
    cumulative, mean = _running_sum_and_mean(odds)
    drawn = covered = np.zeros(0, np.int64)
    first_drawn = np.empty(len(sizes), np.int64)
    while len(drawn) < len(sizes) and not (len(drawn) and covered[-1] >= count):
        batch = 4 + int(1.3 * count / mean) + len(drawn)  # nearly always enough, despite overlaps
        units = ranges(random_indices(len(sizes), batch, rng), 1 + weighted_indices(cumulative, batch, rng))
        units = np.concatenate([drawn, units[units < len(sizes)]])
        draw_order = np.arange(len(units))
        first_drawn[units] = len(units)
        np.minimum.at(first_drawn, units, draw_order)
        drawn = units[first_drawn[units] == draw_order]  # each unit once, in the order of its first draw
        covered = sizes[drawn].cumsum()
    drawn = drawn[: covered.searchsorted(count) + 1]
    drawn.sort()
    return drawn


@cache
def _running_sum_and_mean(odds: tuple[float, ...]) -> tuple[NDArray[np.float64], float]:
    return np.cumsum(odds), float(np.average(np.arange(1, len(odds) + 1), weights=odds))

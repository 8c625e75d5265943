"""Choosing the tokens to hide, and what to show in their place."""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.example import Bools, Ints
from ambilm.pipelines.document import Vocabulary
from ambilm.pipelines.objectives.base import Context, Objective


class Masked(Objective):
    """An objective that hides a share of the tokens."""

    mask_rate: float = Field(0.15, gt=0, le=1)
    """The share of tokens that are hidden."""
    final_mask_rate: float | None = Field(None, ge=0, le=1)
    """If set, the rate moves linearly from `mask_rate` to this over the run, or over its phase."""

    def rate(self, context: Context) -> float:
        if self.final_mask_rate is None:
            return self.mask_rate
        return self.mask_rate + (self.final_mask_rate - self.mask_rate) * context.progress


class Cloze(Masked):
    """A masked objective whose targets stay in place, and do not all show the mask."""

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
        """A copy of `tokens` with the slots `at` disguised. Targets of one group share their fate."""
        fate = rng.random(len(at))
        if groups is not None:
            fate = fate[groups]
        shown = tokens.copy()
        shown[at[fate >= self.random_rate + self.keep_rate]] = context.vocabulary.mask
        swapped = at[fate < self.random_rate]
        if len(swapped):
            shown[swapped] = self.random_tokens(len(swapped), context, rng)
        return shown

    def random_tokens(self, count: int, context: Context, rng: np.random.Generator) -> Ints:
        return uniform_tokens(count, context.vocabulary, rng)


def uniform_tokens(count: int, vocabulary: Vocabulary, rng: np.random.Generator) -> Ints:
    """Ids drawn evenly from those that are not special."""
    special = np.array(sorted(set(vocabulary.special)))
    ranks = rng.integers(vocabulary.size - len(special), size=count)
    return ranks + np.searchsorted(special - np.arange(len(special)), ranks, side="right")


def budget(rate: float, length: int) -> int:
    return max(1, round(rate * length))


def choose_tokens(length: int, count: int, rng: np.random.Generator) -> Ints:
    """`count` distinct indices below `length` (or all of them), in order."""
    return np.sort(rng.permutation(length)[:count])


def starts_of(flags: Bools) -> Ints:
    """Where words or sentences start. A piece that was cut inside one starts with what is left of it."""
    return np.concatenate([[0], flags[1:].nonzero()[0] + 1])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The concatenation of `range(start, start + length)` for each pair."""
    before = lengths.cumsum() - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


def draw_lengths(odds: NDArray[np.float64], count: int, rng: np.random.Generator) -> Ints:
    """Span lengths, where `odds[k]` is proportional to the chance of length k + 1."""
    edges = odds.cumsum()
    return edges[:-1].searchsorted(rng.random(count) * edges[-1], side="right") + 1


def cover(sizes: Ints, count: int, lengths: Callable[[int], Ints], rng: np.random.Generator) -> Ints:
    """Draw spans of units (tokens or words, of `sizes` tokens each) until `count` tokens are covered.

    Returns the covered units in order. The last span stops at the unit that reaches the count.
    """
    count = min(count, int(sizes.sum()))
    drawn = np.zeros(0, np.int64)
    while sizes[drawn].sum() < count:
        batch = count + len(drawn)
        units = ranges(rng.integers(len(sizes), size=batch), lengths(batch))
        units = np.concatenate([drawn, units[units < len(sizes)]])
        drawn = units[np.sort(np.unique(units, return_index=True)[1])]
    return np.sort(drawn[: sizes[drawn].cumsum().searchsorted(count) + 1])

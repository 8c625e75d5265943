"""XLNet's targets: short spans spread evenly through a text, which begin at word starts if they can."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from ambilm.example import Bools, Ints
from ambilm.objectives.masking import Rolls, ranges, uniform_indices


@dataclass(slots=True)
class Spans:
    """All that is random about the spans in one stretch of text."""

    tokens: int
    """The length of the stretch."""
    count: int
    """How many of its tokens the spans cover."""
    lengths: list[int]
    """[spans], in the order of the text."""
    rolls: Rolls
    """[2, spans]: where each span starts if it has a word to start at, and where if it has none."""


def draw_spans(tokens: int, count: int, longest: int, rng: np.random.Generator) -> Spans:
    """Draw spans that cover `count` of so many `tokens`. A length's chance is proportional to its inverse."""
    thresholds, total = _harmonic_sums(longest)
    lengths, missing = [], count
    for roll in rng.random(count).tolist():
        length = 1 + bisect_right(thresholds, roll * total)
        if length >= missing:
            lengths.append(missing)
            break
        lengths.append(length)
        missing -= length
    rng.shuffle(lengths)
    return Spans(tokens, count, lengths, rng.random((2, len(lengths))))


def place_spans(stretches: Sequence[Spans], word_start: Bools) -> Ints:
    """The indices of the covered tokens, ascending, in a text that is `stretches` end to end.

    `word_start` [tokens + 1] must mark the start of each stretch, and the end of the text.
    """
    table = []  # for each stretch: its tokens and targets, and those of the stretches before it
    all_lengths: list[int] = []
    tokens = targets = 0
    for stretch in stretches:
        table.append((stretch.tokens, stretch.count, tokens, targets))
        all_lengths += stretch.lengths
        tokens += stretch.tokens
        targets += stretch.count
    # From here on, each array has an entry for each span.
    columns = np.array(table).T.repeat([len(stretch.lengths) for stretch in stretches], axis=1)
    n, count, tokens_before, targets_before = columns[0], columns[1], columns[2], columns[3]
    lengths = np.array(all_lengths, np.int64)
    rolls = np.concatenate([stretch.rolls for stretch in stretches], axis=1)

    # The text is shared out in proportion, so each span lies in a context of 1/rate times its length.
    ends = lengths.cumsum() - targets_before
    earliest = tokens_before + (ends - lengths) * n // count
    too_late = tokens_before + ends * n // count - lengths + 1
    words = word_start.nonzero()[0]
    first = words.searchsorted(earliest)
    choices = words.searchsorted(too_late) - first
    at_a_word = words[first + uniform_indices(choices, rolls[0])]
    anywhere = earliest + uniform_indices(too_late - earliest, rolls[1])
    return ranges(np.where(choices, at_a_word, anywhere), lengths)


@cache
def _harmonic_sums(longest: int) -> tuple[list[float], float]:
    """The running sum of the weights 1/k of the span lengths k before the longest, and their whole sum."""
    *thresholds, total = accumulate(1 / length for length in range(1, longest + 1))
    return thresholds, total

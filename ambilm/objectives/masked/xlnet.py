"""XLNet (Yang et al., arXiv 1906.08237): predict spans in a random order, through a stream of queries.

The text stays in order and no token is replaced. Each target has a content slot, which the targets after
it in the order see, and a query slot at the end, which sees only what comes before it in the order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.document import SPECIAL_SLOTS, Document
from ambilm.errors import UserError
from ambilm.example import MEMORY, NEVER, QUERY, Bools, Example, Ints, Targets
from ambilm.objectives.abilities import Abilities, Filling, Framing
from ambilm.objectives.base import OBJECTIVES, Context, Cursor, Needs
from ambilm.objectives.masking import (
    Masked,
    boundaries,
    choose_tokens,
    mask_count,
    random_index,
    random_indices,
    ranges,
    weighted_indices,
)
from ambilm.objectives.segments import (
    backwards,
    excerpt,
    other_document,
    sentences_to_fill,
    split_in_two,
    word_starts,
)

FRAMING = Framing((), ("sep",), ("sep", "cls"), types=(0, 1), last_type=2, summary="last")
"""`A [SEP] B [SEP] [CLS]`."""
SHORTEST_WINDOW = 10
"""With memory, the second half of a row needs two tokens beside the special ones."""


@OBJECTIVES.register("xlnet")
class XLNet(Masked):
    mask_rate: float = Field(1 / 6, gt=0, le=1)
    """The share of tokens that are targets."""
    spans: bool = True
    """Predict spans that begin at word starts. Without it, targets are drawn one by one."""
    max_span: int = Field(5, ge=1, le=1000)
    """The longest span, in tokens. A length's chance is proportional to its inverse."""
    memory: bool = False
    """Read a block as one stream, in windows that see the states of earlier ones. Needs stream packing."""
    memory_length: int = Field(384, ge=1)
    """The most slots that memory holds."""
    bidirectional_data: bool = False
    """Read half of the text backwards, so that memory also holds what comes after a window."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if not self.spans:
            self._refuse_idle("max_span", because="without spans")
        if not self.memory:
            self._refuse_idle("memory_length", because="without memory")
        return self

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        reverse = self.bidirectional_data and rng.random() < 0.5
        if reverse:
            document = backwards(document)
        segments = [document]
        if len(document) > 1:
            segments = [*split_in_two(document, rng)]
            if rng.random() < 0.5 and (other := other_document(document, context.others, rng)):
                segments[1] = sentences_to_fill(backwards(other) if reverse else other, len(segments[1]), rng)
        return self._permute(segments, context, rng, reverse=reverse)

    def _check_memory(self, seq_len: int) -> None:
        if seq_len < SHORTEST_WINDOW:
            raise UserError(f"XLNet's memory needs a --seq-len of {SHORTEST_WINDOW} or more, not {seq_len}.")

    def _window(
        self, stream: Document, cursor: Cursor, seq_len: int, context: Context, rng: np.random.Generator
    ) -> Example:
        """A window starts half a row after the one before, and its first half is kept as the next memory.

        All lanes spend the same number of steps in their blocks. So a block that runs out of windows starts
        over, with memory reset, and does not leave its lane idle. It does so only once, or a nearly empty
        block would be learnt by heart.
        """
        reverse = self.bidirectional_data and cursor.may_reverse
        stride, width = seq_len // 2, seq_len - SPECIAL_SLOTS
        windows = 1 + max(0, math.ceil((len(stream) - width) / stride))
        if cursor.row >= 2 * windows:
            return Example.of([])
        index = cursor.row % windows
        memory = min(min(cursor.steps_in_block, index) * stride, self.memory_length)
        if reverse:
            stream = backwards(stream)
        start = index * stride
        text = excerpt(stream, start, start + width)
        if len(text) == 1:
            return self._permute([text], context, rng, reverse=reverse)

        reused = min(stride, len(text) - 2)
        cut = reused + len(split_in_two(excerpt(text, reused, len(text)), rng)[0])
        second = excerpt(text, cut, len(text))
        # A random segment comes from beyond the window and its memory, where it repeats no target.
        sides = excerpt(stream, 0, start - memory), excerpt(stream, start + width, len(stream))
        elsewhere = [side for side in sides if len(side)]
        if elsewhere and rng.random() < 0.5:
            second = sentences_to_fill(elsewhere[random_index(len(elsewhere), rng)], len(second), rng)
        example = self._permute([excerpt(text, 0, cut), second], context, rng, reverse, reused, memory)
        return replace(example, keep=np.arange(memory + reused)[-self.memory_length :])

    def _permute(
        self,
        segments: Sequence[Document],
        context: Context,
        rng: np.random.Generator,
        reverse: bool,
        reused: int = 0,
        memory: int = 0,
    ) -> Example:
        """Choose targets and a factorisation order, and lay out [`memory` slots, content, a query a target].

        The first `reused` tokens become the next window's memory. They are permuted among themselves and come
        first in the order, so that their hidden states hold nothing of the text that follows.
        """
        tokens, types, text = FRAMING.lay_out(context.vocabulary, *(segment.tokens for segment in segments))
        n, words = len(tokens), word_starts(segments)
        halves = [(0, reused), (reused, len(text))] if reused else [(0, len(text))]
        rate = self.rate(context)
        at = text[np.concatenate([low + self._targets(words[low:high], rate, rng) for low, high in halves])]

        ordered = np.ones(n, bool)  # Targets and special tokens are permuted. The rest is context for all.
        ordered[text] = False
        ordered[at] = True
        order = ordered.nonzero()[0]
        early = int(order.searchsorted(reused))
        rng.shuffle(order[:early])
        rng.shuffle(order[early:])

        size = memory + n + len(at)
        content, queries = slice(memory, memory + n), slice(memory + n, size)
        slots, kinds, reveal, document = np.zeros((4, size), np.int64)
        slots[:memory], slots[content], slots[queries] = MEMORY, tokens, QUERY
        kinds[content], kinds[queries] = types, types[at]
        positions = np.arange(size)
        positions[queries] = memory + at

        # `reveal` ascends: memory, reused context, reused permuted slots, other context, other permuted.
        ranks = reveal[content]
        ranks[order] = np.arange(1, len(order) + 1)
        if reused:
            ranks[reused:] = np.maximum(ranks[reused:], early) + 1
        reveal[:memory], reveal[queries] = -1, NEVER
        horizon = reveal.copy()
        horizon[queries] = ranks[at] - 1
        return Example(
            tokens=slots,
            positions=memory + n - 1 - positions if reverse else positions,
            types=kinds,
            document=document,
            reveal=reveal,
            horizon=horizon,
            targets={"token": Targets.of(np.arange(memory + n, size), tokens[at])},
        )

    def _targets(self, word_start: Bools, rate: float, rng: np.random.Generator) -> Ints:
        """The indices of the tokens to predict, ascending."""
        n = len(word_start)
        count = min(mask_count(rate, n), n - 1)  # One token stays as context, so that every query sees a key.
        if not (self.spans and count):
            return choose_tokens(n, count, rng)
        lengths = 1 + weighted_indices(_harmonic_sums(self.max_span), count, rng)
        lengths = lengths[: lengths.cumsum().searchsorted(count) + 1]
        lengths[-1] -= lengths.sum() - count
        rng.shuffle(lengths)

        # The text is shared out in proportion, so each span lies in a context of 1/rate times its length.
        ends = lengths.cumsum()
        earliest, latest = (ends - lengths) * n // count, ends * n // count - lengths
        words = boundaries(word_start)
        first = words.searchsorted(earliest)
        choices = words.searchsorted(latest, side="right") - first
        at_a_word = words[first + random_indices(choices, len(lengths), rng)]
        anywhere = earliest + random_indices(latest - earliest + 1, len(lengths), rng)
        return ranges(np.where(choices, at_a_word, anywhere), lengths)

    def needs(self) -> Needs:
        return Needs(segment_types=3, query_stream=True, memory=self.memory_length if self.memory else 0)

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", FRAMING, filling=Filling("query", "bidirectional", FRAMING))


@cache
def _harmonic_sums(longest: int) -> NDArray[np.float64]:
    """The running sum of the weights 1/k of the span lengths k."""
    return (1 / np.arange(1, longest + 1)).cumsum()

"""XLNet (Yang et al., arXiv 1906.08237): predict spans in a random order, through a stream of queries.

The text stays in order and no token is replaced. Each target has a content slot, which the targets after
it in the order see, and a query slot at the end, which sees only what comes before it in the order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import SPECIAL_SLOTS, Document
from ambilm.errors import UserError
from ambilm.example import MEMORY, NEVER, QUERY, Example, Ints
from ambilm.objectives.abilities import Abilities, Filling, Framing
from ambilm.objectives.base import OBJECTIVES, Context, Cursor, Needs
from ambilm.objectives.drafts import Drafted, frame_row, plain_targets
from ambilm.objectives.masked.spread_spans import Spans, draw_spans, place_spans
from ambilm.objectives.masking import (
    Masked,
    choose_tokens,
    mask_count,
    random_index,
)
from ambilm.objectives.segments import (
    Segment,
    backwards,
    choose_cut,
    excerpt,
    other_document,
    segment,
    sentences_to_fill,
    split,
)

FRAMING = Framing((), ("sep",), ("sep", "cls"), types=(0, 1), last_type=2, summary="last")
"""`A [SEP] B [SEP] [CLS]`."""
SHORTEST_WINDOW = 10
"""With memory, the second half of a row needs two tokens beside the special ones."""


@dataclass(slots=True)
class _Draft:
    """All that is random about one document's example."""

    segments: Sequence[Segment]
    reverse: bool
    spans: list[Spans]
    """The spans in its text, or with memory in each of the two halves. Without `spans` there are none."""
    singles: list[int]
    """Without `spans`: the index of each target in its text."""
    early: int
    """With memory: how many of its targets lie in the first half."""
    order: list[int]
    """A permutation of its targets and special tokens, which are numbered from left to right."""

    @property
    def targets(self) -> int:
        return len(self.order) - len(self.segments) - 1


@OBJECTIVES.register("xlnet")
class XLNet(Masked, Drafted):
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

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        reverse = self.bidirectional_data and rng.random() < 0.5
        if reverse:
            document = backwards(document)
        if len(document.tokens) == 1:
            return self._permute([segment(document)], context, rng, reverse)
        first, second = split(document, choose_cut(document, rng))
        other = other_document(document, context.others, rng) if rng.random() < 0.5 else None
        if other is not None:
            second = sentences_to_fill(backwards(other) if reverse else other, len(second.tokens), rng)
        return self._permute([first, second], context, rng, reverse)

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        """Each document has its content slots, and then a query for each of its targets."""
        counts = [draft.targets for draft in drafts]
        texts = [[each.tokens for each in draft.segments] for draft in drafts]
        row = frame_row(FRAMING, context.vocabulary, texts, queries=counts)
        if self.spans:
            at = row.slots(_span_targets(drafts), counts)
        else:
            at = row.slots(np.array([index for draft in drafts for index in draft.singles], np.int64), counts)
        queries = (row.tokens == QUERY).nonzero()[0]

        specials: list[int] = []
        shuffled: list[int] = []
        for draft, pair, start in zip(drafts, texts, row.starts.tolist(), strict=True):
            sep = start + len(pair[0])
            if len(pair) == 2:
                specials.append(sep)
                sep += 1 + len(pair[1])
            specials += sep, sep + 1
            shuffled += draft.order
            if draft.reverse:
                row.positions[start : sep + 2] = row.positions[start : sep + 2][::-1]
        # Targets and special tokens are permuted. The rest is context for all.
        permuted = np.concatenate([at, specials])
        permuted.sort()
        sizes = [len(draft.order) for draft in drafts]
        earlier = np.array([0, *accumulate(sizes[:-1])]).repeat(sizes)  # in the documents before each one's
        order = permuted[earlier + shuffled]

        reveal = np.zeros(len(row.tokens), np.int64)
        reveal[order] = np.arange(1, len(order) + 1) - earlier
        horizon = reveal.copy()
        reveal[queries], horizon[queries] = NEVER, reveal[at] - 1
        row.types[queries], row.positions[queries] = row.types[at], row.positions[at]
        return row.example({"token": plain_targets(queries, row.tokens[at])}, reveal, horizon)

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
            return self.lay_out([self._permute([segment(text)], context, rng, reverse)], context)

        reused = min(stride, len(text) - 2)
        cut = reused + choose_cut(excerpt(text, reused, len(text)), rng)
        first, second = split(text, cut)
        # A random segment comes from beyond the window and its memory, where it repeats no target.
        sides = excerpt(stream, 0, start - memory), excerpt(stream, start + width, len(stream))
        elsewhere = [side for side in sides if len(side)]
        if elsewhere and rng.random() < 0.5:
            second = sentences_to_fill(elsewhere[random_index(len(elsewhere), rng)], len(text) - cut, rng)
        draft = self._permute([first, second], context, rng, reverse, reused)
        example = self.lay_out([draft], context)
        if reused:
            _reveal_reused_first(example, reused, draft.early)
        keep = np.arange(memory + reused)[-self.memory_length :]
        return replace(_behind_memory(example, memory, reverse), keep=keep)

    def _permute(
        self,
        segments: Sequence[Segment],
        context: Context,
        rng: np.random.Generator,
        reverse: bool,
        reused: int = 0,
    ) -> _Draft:
        """Choose targets and a factorisation order.

        The first `reused` tokens become the next window's memory. They are permuted among themselves and come
        first in the order, so that their hidden states hold nothing of the text that follows.
        """
        n, rate = sum([len(each.tokens) for each in segments]), self.rate(context)
        spans: list[Spans] = []
        singles: list[int] = []
        counts = []
        for start, tokens in [(0, reused), (reused, n - reused)] if reused else [(0, n)]:
            # One token stays as context, so that every query sees a key.
            count = min(mask_count(rate, tokens), tokens - 1)
            counts.append(count)
            if not (self.spans and count):
                singles += (start + choose_tokens(tokens, count, rng)).tolist()
            if self.spans:
                spans.append(draw_spans(tokens, count, self.max_span, rng))

        early = counts[0] if reused else 0
        first, second = list(range(early)), list(range(early, sum(counts) + len(segments) + 1))
        if first:
            rng.shuffle(first)
        rng.shuffle(second)
        return _Draft(segments, reverse, spans, singles, early, first + second)

    def needs(self) -> Needs:
        return Needs(segment_types=3, query_stream=True, memory=self.memory_length if self.memory else 0)

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", FRAMING, filling=Filling("query", "bidirectional", FRAMING))


def _span_targets(drafts: Sequence[_Draft]) -> Ints:
    """The targets of each document in turn, as indices into its own text."""
    flags, stretches = [], []
    origins, edges = [], []  # where in the row's text each document starts, and each segment or stretch
    tokens = 0
    for draft in drafts:
        origins.append(tokens)
        edges.append(tokens + len(draft.segments[0].tokens))
        for each in draft.segments:
            flags.append(each.word_start)
        for stretch in draft.spans:
            stretches.append(stretch)
            edges.append(tokens)
            tokens += stretch.tokens
    word_start = np.concatenate([*flags, [True]])
    word_start[edges] = True  # No word runs on from one into the next.
    shifts: Ints = np.array(origins).repeat([draft.targets for draft in drafts])
    return place_spans(stretches, word_start) - shifts


def _reveal_reused_first(example: Example, reused: int, early: int) -> None:
    """Hide the rest of a window from its first `reused` tokens, of which `early` are targets.

    `reveal` then ascends: reused context, reused targets, other context, other permuted slots.
    """
    content = example.inputs
    later = np.maximum(example.reveal[reused:content], early) + 1
    example.reveal[reused:content] = example.horizon[reused:content] = later
    example.horizon[content + early :] += 1


def _behind_memory(example: Example, memory: int, reverse: bool) -> Example:
    """A window with `memory` slots before it, which all of its slots see."""
    zeros, counting = np.zeros(memory, np.int64), np.arange(memory)
    if reverse:
        positions = example.inputs + counting[::-1], example.positions
    else:
        positions = counting, example.positions + memory
    targets = example.targets["token"]
    return Example(
        tokens=np.concatenate([zeros + MEMORY, example.tokens]),
        positions=np.concatenate(positions),
        types=np.concatenate([zeros, example.types]),
        document=np.concatenate([zeros, example.document]),
        reveal=np.concatenate([zeros - 1, example.reveal]),
        horizon=np.concatenate([zeros - 1, example.horizon]),
        targets={"token": replace(targets, at=targets.at + memory)},
    )

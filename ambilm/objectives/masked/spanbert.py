"""SpanBERT (Joshi et al., arXiv 1907.10529): spans of whole words, also predicted from their two sides."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.document import Document, Vocabulary
from ambilm.example import Example, Floats, Ints, Targets
from ambilm.models.heads.base import BOUNDARY_OFFSETS
from ambilm.objectives.abilities import BERT_FRAMING, Abilities
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.drafts import Drafted, frame_row, plain_targets
from ambilm.objectives.masked.bert import encoder_abilities
from ambilm.objectives.masking import (
    Cloze,
    Rolls,
    boundaries,
    choose_spans,
    choose_tokens,
    ranges,
    weighted_indices,
)


@dataclass(slots=True)
class _Draft:
    text: Ints
    starts: list[int]
    """[spans]: the index of each masked span's first token, ascending."""
    lengths: list[int]
    fates: list[float]
    """[spans]: the draw that decides whether each is masked, replaced or kept."""
    picks: Rolls
    """A draw for each token that is replaced."""


@OBJECTIVES.register("spanbert")
class SpanBERT(Cloze, Drafted):
    spans: bool = True
    """Mask spans of whole words. Without it, tokens are drawn one by one."""
    span_p: float = Field(0.2, gt=0, le=1)
    """The parameter of the geometric distribution of span lengths, in words."""
    max_span: int = Field(10, ge=1, le=1000)
    """The longest span that is drawn, in words."""
    boundary_head: bool = True
    """Also predict each masked token from the two slots just outside its span."""

    @model_validator(mode="after")
    def _refuse_idle_span_settings(self) -> Self:
        if not self.spans:
            self._refuse_idle("span_p", "max_span", because="without spans")
        return self

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        n = len(document.tokens)
        count = _target_count(self.rate(context), n)
        if self.spans:
            edges = boundaries(document.word_start)
            units = choose_spans((edges[1:] - edges[:-1]).data, count, self.span_odds(), rng)
        else:
            edges, units = np.arange(n + 1), choose_tokens(n, count, rng).tolist()
        starts, lengths = _merge(units, edges.data)
        # There is a draw for each target, but all the targets of the k-th span go by the k-th.
        fates = rng.random(sum(lengths))[: len(lengths)].tolist()
        swapped = sum(
            [length for fate, length in zip(fates, lengths, strict=True) if fate < self.random_rate]
        )
        return _Draft(document.tokens, starts, lengths, fates, rng.random(swapped))

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        row = frame_row(BERT_FRAMING, context.vocabulary, [[draft.text] for draft in drafts])
        starts = row.slots(
            np.array([start for draft in drafts for start in draft.starts]),
            [len(draft.starts) for draft in drafts],
        )
        lengths = np.array([length for draft in drafts for length in draft.lengths])
        at = ranges(starts, lengths)
        targets = {"token": plain_targets(at, row.tokens[at])}
        if self.boundary_head:
            before = (starts - 1).repeat(lengths)  # [targets]: the slot just before each one's span
            after = (starts + lengths).repeat(lengths)
            offset = at - before - 1
            near = (offset < BOUNDARY_OFFSETS).nonzero()[0]
            sides = np.empty((len(near), 2), np.int64)
            sides[:, 0], sides[:, 1] = before[near], after[near]
            targets["boundary"] = Targets.of(sides, row.tokens[at[near]], offset=offset[near])
        fates = np.array([fate for draft in drafts for fate in draft.fates]).repeat(lengths)
        picks = np.concatenate([draft.picks for draft in drafts])
        self.corrupt(row.tokens, at, [(fates, picks)], context)
        return row.example(targets)

    def span_odds(self) -> tuple[float, ...]:
        """The relative probability of a span of one word, of two, and so on."""
        return _geometric(self.span_p, self.max_span)

    def random_tokens(self, rolls: Rolls, context: Context) -> Ints:
        if context.unigram is None:
            return super().random_tokens(rolls, context)
        return weighted_indices(_cumulative(context.unigram, context.vocabulary), rolls)

    def terms(self) -> dict[str, float]:
        return {"token": 1.0, "boundary": 1.0} if self.boundary_head else {"token": 1.0}

    def abilities(self) -> Abilities:
        return encoder_abilities(pairs=False)


@lru_cache(maxsize=4096)
def _target_count(rate: float, tokens: int) -> int:
    # Rounded first, because a product that should be whole can come out a hair above.
    return max(1, math.ceil(round(rate * tokens, 9)))


def _merge(units: list[int], edges: Sequence[int]) -> tuple[list[int], list[int]]:
    """The first token and the length of each run of adjacent `units`. Unit i starts at the token `edges[i]`.

    Spans that touch are one span, so the slots on either side of it are never masked.
    """
    units = sorted(units)
    starts, lengths = [edges[units[0]]], []
    for earlier, later in pairwise(units):
        if later > earlier + 1:
            lengths.append(edges[earlier + 1] - starts[-1])
            starts.append(edges[later])
    lengths.append(edges[units[-1] + 1] - starts[-1])
    return starts, lengths


@cache
def _geometric(p: float, longest: int) -> tuple[float, ...]:
    return tuple((1 - p) ** length for length in range(longest))


_running_sums: dict[int, NDArray[np.float64]] = {}


def _cumulative(unigram: Floats, vocabulary: Vocabulary) -> NDArray[np.float64]:
    """The running sum of `unigram` without special tokens, from which random replacements are drawn.

    Cached for as long as `unigram` lives: a pass over the vocabulary costs more than masking a row.
    """
    if id(unigram) not in _running_sums:
        odds = unigram.astype(np.float64)
        odds[list(vocabulary.special)] = 0
        _running_sums[id(unigram)] = odds.cumsum()
        weakref.finalize(unigram, _running_sums.pop, id(unigram))
    return _running_sums[id(unigram)]

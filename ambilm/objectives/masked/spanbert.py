"""SpanBERT (Joshi et al., arXiv 1907.10529): spans of whole words, also predicted from their two sides."""

import math
import weakref
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ambilm.document import Document, Vocabulary
from ambilm.example import Example, Floats, Ints, Targets
from ambilm.models.heads.base import BOUNDARY_OFFSETS
from ambilm.objectives.abilities import BERT_FRAMING, Abilities
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.masked.bert import encoder_abilities
from ambilm.objectives.masking import Cloze, boundaries, choose_spans, choose_tokens, ranges, weighted_indices


@OBJECTIVES.register("spanbert")
class SpanBERT(Cloze):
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

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        tokens, _, text = BERT_FRAMING.lay_out(context.vocabulary, document.tokens)
        # Rounded first, because a product that should be whole can come out a hair above.
        count = max(1, math.ceil(round(self.rate(context) * len(text), 9)))
        if self.spans:
            edges = boundaries(document.word_start)
            sizes = edges[1:] - edges[:-1]
            words = choose_spans(sizes, count, self.span_odds(), rng)
            at = text[ranges(edges[words], sizes[words])]
        else:
            at = text[choose_tokens(len(text), count, rng)]

        # Spans that touch are one span, so the slots on either side of it are never masked.
        breaks = np.concatenate([[True], at[1:] - at[:-1] > 1, [True]])
        span = breaks[:-1].cumsum() - 1  # [targets]: the number of each one's span
        targets = {"token": Targets.of(at, tokens[at])}
        if self.boundary_head:
            # [targets, 2]: the slots just before and just after each one's span.
            sides = np.array([at[breaks[:-1]] - 1, at[breaks[1:]] + 1]).T[span]
            offset = at - sides[:, 0] - 1
            near = offset < BOUNDARY_OFFSETS
            targets["boundary"] = Targets.of(sides[near], tokens[at[near]], offset=offset[near])
        return Example.of(self.corrupt(tokens, at, context, rng, groups=span), targets, reveal=0)

    def span_odds(self) -> tuple[float, ...]:
        """The relative probability of a span of one word, of two, and so on."""
        return _geometric(self.span_p, self.max_span)

    def random_tokens(self, count: int, context: Context, rng: np.random.Generator) -> Ints:
        if context.unigram is None:
            return super().random_tokens(count, context, rng)
        return weighted_indices(_cumulative(context.unigram, context.vocabulary), count, rng)

    def terms(self) -> dict[str, float]:
        return {"token": 1.0, "boundary": 1.0} if self.boundary_head else {"token": 1.0}

    def abilities(self) -> Abilities:
        return encoder_abilities(pairs=False)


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

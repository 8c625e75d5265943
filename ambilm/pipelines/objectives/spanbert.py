"""SpanBERT (Joshi et al., arXiv 1907.10529): spans of whole words, also predicted from their two sides."""

import math
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.example import Example, Ints, Targets
from ambilm.pipelines.document import Document
from ambilm.pipelines.objectives.abilities import BERT_FRAMING, Abilities
from ambilm.pipelines.objectives.base import Context
from ambilm.pipelines.objectives.bert import encoder_abilities
from ambilm.pipelines.objectives.contract import BOUNDARY_OFFSETS
from ambilm.pipelines.objectives.masking import Cloze, choose_tokens, cover, draw_lengths, ranges, starts_of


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
            starts = starts_of(document.word_start)
            sizes = np.diff(starts, append=len(text))
            words = cover(sizes, count, lambda draws: self.span_lengths(draws, rng), rng)
            at = text[ranges(starts[words], sizes[words])]
        else:
            at = text[choose_tokens(len(text), count, rng)]

        # Spans that touch are one span, so the slots on either side of it are never masked.
        breaks = at[1:] - at[:-1] > 1
        span = np.concatenate([[0], breaks.cumsum()])
        targets = {"token": Targets.of(at, tokens[at])}
        if self.boundary_head:
            first, last = at[np.append(True, breaks)][span], at[np.append(breaks, True)][span]
            near = at - first < BOUNDARY_OFFSETS
            sides = np.stack([first - 1, last + 1], axis=1)
            targets["boundary"] = Targets.of(sides[near], tokens[at[near]], offset=(at - first)[near])
        return Example.of(self.corrupt(tokens, at, context, rng, groups=span), targets, reveal=0)

    def span_lengths(self, count: int, rng: np.random.Generator) -> Ints:
        return draw_lengths((1 - self.span_p) ** np.arange(self.max_span), count, rng)

    def random_tokens(self, count: int, context: Context, rng: np.random.Generator) -> Ints:
        if context.unigram is None:
            return super().random_tokens(count, context, rng)
        odds = context.unigram.astype(np.float64)
        odds[list(context.vocabulary.special)] = 0
        return draw_lengths(odds, count, rng) - 1

    def terms(self) -> dict[str, float]:
        return {"token": 1.0, "boundary": 1.0} if self.boundary_head else {"token": 1.0}

    def abilities(self) -> Abilities:
        return encoder_abilities(pairs=False)

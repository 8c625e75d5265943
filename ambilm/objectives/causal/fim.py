"""Fill in the middle (Bavarian et al., arXiv 2207.14255): next tokens, with a text's middle moved last."""

import numpy as np
from pydantic import Field

from ambilm import Abilities, Context, Document, Example, GapPrompt, Needs, Objective, Targets
from ambilm.objectives.base import OBJECTIVES

_TOKENS = _PREFIX, _SUFFIX, _MIDDLE, _STOP = "<fim:prefix>", "<fim:suffix>", "<fim:middle>", "<fim:end>"


@OBJECTIVES.register("fim")
class FillInTheMiddle(Objective):
    """Every token has loss. A document that is not cut is read as `nxtuni` reads it."""

    fim_rate: float = Field(0.5, gt=0, le=1)
    """The share of documents that are cut, at two uniform places, into a prefix, a middle and a suffix."""
    suffix_first_rate: float = Field(0.5, ge=0, le=1)
    """The share of those that put the suffix first, so that the middle follows its prefix directly."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        text, end = document.tokens, context.vocabulary.end
        if rng.random() >= self.fim_rate:
            tokens = np.concatenate([[end], text, [end] if document.ends else text[:0]])
        else:
            cuts = [rng.integers(len(text) + 1), rng.integers(len(text) + 1)]
            low, high = min(cuts), max(cuts)
            prefix, middle, suffix = text[:low], text[low:high], text[high:]
            pre, suf, mid, stop = map(context.token, _TOKENS)
            if rng.random() < self.suffix_first_rate:
                tokens = np.concatenate([[end, pre, suf], suffix, [mid], prefix, middle, [stop]])
            else:
                tokens = np.concatenate([[end, pre], prefix, [suf], suffix, [mid], middle, [stop]])
        return Example.of(tokens[:-1], {"token": Targets.of(np.arange(len(tokens) - 1), tokens[1:])})

    def needs(self) -> Needs:
        return Needs(tokens=_TOKENS, extra_slots=1)

    def abilities(self) -> Abilities:
        parts = (_PREFIX, "before", _SUFFIX, "after", _MIDDLE)
        if self.suffix_first_rate > 0.5:
            parts = (_PREFIX, _SUFFIX, "after", _MIDDLE, "before")
        return Abilities(left_to_right=self.fim_rate < 1, gap=GapPrompt(("end", *parts), stop=_STOP))

"""Masked next-token prediction: under bidirectional attention, the slot before a mask predicts it."""

import numpy as np
from pydantic import Field

from ambilm.document import Document
from ambilm.example import Example, Targets
from ambilm.objectives.abilities import LM_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.masking import Cloze, choose_tokens, mask_count


@OBJECTIVES.register("mntp")
class MNTP(Cloze):
    """Framed and read like `nxtuni`, so the two mix well and a decoder can go on as an encoder."""

    random_rate: float = Field(0.0, ge=0, le=1)
    """The share of targets that show a random token instead of the mask."""
    keep_rate: float = Field(0.0, ge=0, le=1)
    """The share of targets that show their own token instead of the mask."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        tokens, _, text = LM_FRAMING.lay_out(context.vocabulary, document.tokens)
        hidden = text[choose_tokens(len(text), mask_count(self.rate(context), len(text)), rng)]
        targets = {"token": Targets.of(hidden - 1, tokens[hidden])}
        return Example.of(self.corrupt(tokens, hidden, context, rng), targets, reveal=0)

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", filling=Filling("previous", "bidirectional"))

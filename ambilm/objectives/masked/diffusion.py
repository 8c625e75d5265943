"""Masked diffusion: fill in masks at every rate, weighted so that the loss bounds the likelihood."""

import numpy as np

from ambilm.document import Document
from ambilm.example import Example, Targets
from ambilm.objectives.abilities import LM_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context, Objective
from ambilm.objectives.masking import choose_tokens, random_index


@OBJECTIVES.register("diffusion")
class Diffusion(Objective):
    """Masks a share t of the n tokens, with t uniform on 1/n, 2/n ... 1, and weights each target by 1/t.

    The expected loss equals that of masking each token with a chance uniform on (0, 1]. But no draw is
    empty and no weight exceeds n, so t needs no lower cut-off, which would bias the bound.
    """

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        tokens, _, text = LM_FRAMING.lay_out(context.vocabulary, document.tokens)
        n = len(text)
        at = text[choose_tokens(n, 1 + random_index(n, rng), rng)]
        targets = Targets.of(at, tokens[at], weight=n / len(at), normaliser=n)
        tokens[at] = context.vocabulary.mask
        return Example.of(tokens, {"token": targets}, reveal=0)

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", filling=Filling("in_place", "bidirectional"), diffusion=True)

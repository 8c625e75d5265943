"""Masked diffusion: fill in masks at every rate, weighted so that the loss bounds the likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ambilm.document import Document
from ambilm.example import Example, Ints, Targets
from ambilm.objectives.abilities import LM_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.drafts import Drafted, frame_row
from ambilm.objectives.masking import choose_tokens, random_index


@dataclass(slots=True)
class _Draft:
    text: Ints
    hidden: Ints
    """The indices of the masked tokens."""


@OBJECTIVES.register("diffusion")
class Diffusion(Drafted):
    """Masks a share t of the n tokens, with t uniform on 1/n, 2/n ... 1, and weights each target by 1/t.

    The expected loss equals that of masking each token with a chance uniform on (0, 1]. But no draw is
    empty and no weight exceeds n, so t needs no lower cut-off, which would bias the bound.
    """

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        n = len(document.tokens)
        return _Draft(document.tokens, choose_tokens(n, 1 + random_index(n, rng), rng))

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        row = frame_row(LM_FRAMING, context.vocabulary, [[draft.text] for draft in drafts])
        counts = [len(draft.hidden) for draft in drafts]
        at = row.slots(np.concatenate([draft.hidden for draft in drafts]), counts)
        weights = np.array([len(draft.text) / len(draft.hidden) for draft in drafts]).repeat(counts)
        normaliser = sum(len(draft.text) for draft in drafts)
        targets = Targets.of(at, row.tokens[at], weight=weights, normaliser=normaliser)
        row.tokens[at] = context.vocabulary.mask
        return row.example({"token": targets})

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", filling=Filling("in_place", "bidirectional"), diffusion=True)

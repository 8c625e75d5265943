"""Masked next-token prediction: under bidirectional attention, the slot before a mask predicts it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from ambilm.document import Document
from ambilm.example import Example, Ints
from ambilm.objectives.abilities import LM_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.drafts import Drafted, frame_row, plain_targets
from ambilm.objectives.masking import Cloze, Rolls, choose_tokens, mask_count


@dataclass(slots=True)
class _Draft:
    text: Ints
    hidden: Ints
    """The indices of the tokens to predict."""
    rolls: tuple[Rolls, Rolls]


@OBJECTIVES.register("mntp")
class MNTP(Cloze, Drafted):
    """Framed and read like `nxtuni`, so the two mix well and a decoder can go on as an encoder."""

    random_rate: float = Field(0.0, ge=0, le=1)
    """The share of targets that show a random token instead of the mask."""
    keep_rate: float = Field(0.0, ge=0, le=1)
    """The share of targets that show their own token instead of the mask."""

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        n = len(document.tokens)
        hidden = choose_tokens(n, mask_count(self.rate(context), n), rng)
        return _Draft(document.tokens, hidden, self.roll_fates(len(hidden), rng))

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        row = frame_row(LM_FRAMING, context.vocabulary, [[draft.text] for draft in drafts])
        hidden = row.slots(
            np.concatenate([draft.hidden for draft in drafts]), [len(draft.hidden) for draft in drafts]
        )
        targets = {"token": plain_targets(hidden - 1, row.tokens[hidden])}
        self.corrupt(row.tokens, hidden, [draft.rolls for draft in drafts], context)
        return row.example(targets)

    def abilities(self) -> Abilities:
        return Abilities("bidirectional", filling=Filling("previous", "bidirectional"))

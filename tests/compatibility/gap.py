"""The objective of docs/custom-objectives.md as released. It stands for a user's code, so never edit it."""

import numpy as np
from pydantic import Field

from ambilm import Abilities, Example, Filling, Objective, Targets


class Gap(Objective):
    width: int = Field(4, ge=1)
    """How many tokens the gap hides."""

    def example(self, document, context, rng):
        tokens = np.concatenate([[context.vocabulary.end], document.tokens])
        width = min(self.width, len(document))
        at = rng.integers(1, len(tokens) - width + 1) + np.arange(width)
        targets = {"token": Targets.of(at, tokens[at])}
        tokens[at] = context.vocabulary.mask
        return Example.of(tokens, targets, reveal=0)

    def abilities(self):
        return Abilities("bidirectional", filling=Filling("in_place", "bidirectional"))

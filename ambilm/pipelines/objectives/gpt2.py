"""GPT-2: each token predicts the next."""

import numpy as np

from ambilm.example import Example
from ambilm.pipelines.document import Document
from ambilm.pipelines.objectives.abilities import Abilities
from ambilm.pipelines.objectives.base import Context, Needs, Objective
from ambilm.pipelines.objectives.variants import NO_MASKS, rearrange


class GPT2(Objective):
    """The examples of `nxtuni`, without its parameters."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        return rearrange(document, context.vocabulary, NO_MASKS, n_bidir=0, n_predict=len(document) + 1)

    def needs(self) -> Needs:
        return Needs(isolation=False)

    def abilities(self) -> Abilities:
        return Abilities(left_to_right=True)

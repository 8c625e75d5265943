"""GPT-2: each token predicts the next."""

import numpy as np

from ambilm.objectives.abilities import Abilities
from ambilm.objectives.base import OBJECTIVES, Context
from ambilm.objectives.rearrangement import NO_MASKS, Choice, Rearranged


@OBJECTIVES.register("gpt2")
class GPT2(Rearranged):
    """The examples of `nxtuni`, without its parameters."""

    def choose(self, n: int, context: Context, rng: np.random.Generator) -> Choice:
        return Choice(NO_MASKS, n_bidir=0, n_predict=n)

    def abilities(self) -> Abilities:
        return Abilities(left_to_right=True)

"""The six variants of Artetxe et al., "On the Role of Bidirectionality in Language Model Pre-Training".

All are one function of three counts: `n_mask` tokens are masked and moved to the end, the first `n_bidir`
slots see one another, and the last `n_predict` slots carry loss.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.objectives.abilities import Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context, NoEffect
from ambilm.objectives.masking import Masked, choose_tokens, random_index
from ambilm.objectives.rearrangement import NO_MASKS, Choice, Rearranged

_KEYS = ("mask_rate", "attention", "predict", "causal_rate")
_TABLE = {
    "nxtuni": (0.0, "causal", "all", 0.0),
    "nxtpre": (0.0, "prefix", "all", 0.1),
    "mskuni": (0.15, "causal", "masks", 0.0),
    "mskbi": (0.15, "bidirectional", "masks", 0.0),
    "hybuni": (0.15, "causal", "all", 0.1),
    "hybpre": (0.15, "prefix", "all", 0.1),
}
VARIANTS = {name: dict(zip(_KEYS, values, strict=True)) for name, values in _TABLE.items()}


@OBJECTIVES.register(*VARIANTS)
class Variant(Masked, Rearranged):
    """Any of the six. Its `name` picks the defaults of the other keys from `VARIANTS`."""

    mask_rate: float = Field(0.0, ge=0, le=1)
    """Each token's chance of being masked and moved to the end."""
    attention: Literal["causal", "prefix", "bidirectional"] = "causal"
    """`n_bidir` is 0, uniform from 1 to n, or n."""
    predict: Literal["all", "masks"] = "all"
    """`all` trains the masks and every slot after the bidirectional ones; `masks` trains only the masks."""
    causal_rate: float = Field(0.0, ge=0, lt=1)
    """The share of documents that are left as plain left-to-right text instead."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_variant(cls, values: Any) -> Any:
        return (
            {**VARIANTS.get(values.get("name", ""), {}), **values} if isinstance(values, Mapping) else values
        )

    @model_validator(mode="after")
    def _refuse_pointless_settings(self) -> Self:
        named = VARIANTS.get(self.name, VARIANTS["nxtuni"])
        if not self._masks and (self.predict == "masks" or self.attention == "bidirectional"):
            raise ValueError("only masks are predicted here, so mask_rate must be above 0.")
        plain = not self._masks and self.attention == "causal"
        if plain and self.causal_rate not in (0, named["causal_rate"]):
            raise NoEffect("causal_rate has no effect when every document is plain causal text. Remove it.")
        if self.attention == "bidirectional" and self.predict not in ("masks", named["predict"]):
            raise NoEffect("predict has no effect when all slots are bidirectional. Remove it.")
        return self

    @property
    def _masks(self) -> bool:
        return bool(self.mask_rate or self.final_mask_rate)

    def _uses(self, key: str) -> bool:
        return self._masks or not key.endswith("mask_rate")

    def choose(self, n: int, context: Context, rng: np.random.Generator) -> Choice:
        if self.causal_rate and rng.random() < self.causal_rate:
            return Choice(NO_MASKS, n_bidir=0, n_predict=n)
        masked = NO_MASKS
        if self._masks:  # The first slot is no token of the text, so it is never hidden.
            masked = 1 + choose_tokens(n - 1, rng.binomial(n - 1, self.rate(context)), rng)
            masked.sort()
        if self.attention == "prefix":
            n_bidir = 1 + random_index(n, rng)
        else:
            n_bidir = n if self.attention == "bidirectional" else 0
        n_predict = len(masked) if self.predict == "masks" else max(n - n_bidir, len(masked))
        return Choice(masked, n_bidir, n_predict)

    def abilities(self) -> Abilities:
        predicts_next = self.predict == "all" and self.attention != "bidirectional"
        return Abilities(
            attention="bidirectional" if self.attention == "bidirectional" else "causal",
            left_to_right=predicts_next or self.causal_rate > 0,
            prefix=predicts_next and self.attention == "prefix",
            filling=Filling("moved", self.attention) if self._masks else None,
        )

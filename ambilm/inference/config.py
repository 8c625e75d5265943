"""How text is generated. Nothing here imports torch."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from ambilm.changes import non_default
from ambilm.settings import Settings

Share = Annotated[float, Field(ge=0, le=1)]


class GenerationConfig(Settings):
    """Greedy, unless there is a temperature or more than one beam."""

    max_tokens: PositiveInt = 50
    """The most tokens that are added. A diffusion model adds exactly so many."""
    temperature: float = Field(0.0, ge=0)
    """Above 0, tokens are sampled."""
    top_k: PositiveInt | None = None
    """Sample from only so many of the likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from only the likeliest tokens that together have this probability."""
    beams: PositiveInt = 1
    """The width of a beam search."""
    steps: PositiveInt | None = None
    """The forward passes over which masks are filled. Unset, one for each mask."""
    r_bidir: Share | None = None
    """The share of the text that is read bidirectionally."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the samples, together with the prompt."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.temperature and self.beams > 1:
            raise ValueError("a beam search does not sample. Give either --beams or --temperature.")
        if not self.temperature and non_default(self, "top_k", "top_p", "seed"):
            raise ValueError("--top-k, --top-p and --seed are for sampling. Add --temperature 1.")
        return self

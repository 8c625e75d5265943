"""AdamW's settings, and the learning rate as a pure function of the step."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from ambilm.settings import Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]
_WSD_DECAY = 0.2


class OptimizerConfig(Settings):
    """AdamW and its learning rate."""

    lr: PositiveFloat = 6e-4
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "wsd", "constant"] = "linear"
    """What follows the warm-up. `wsd` holds the peak, then falls linearly over the run's last `decay`."""
    warmup: float = Field(0.01, ge=0, le=1)
    """The share of the steps over which the rate climbs from zero."""
    decay: float | None = Field(None, gt=0, le=1)
    """For `wsd`, the share of the steps that decay. Unset, 0.2."""
    final_lr: float = Field(0.0, ge=0, le=1)
    """Where the decay ends, as a share of the peak."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.98)
    """The decay rates of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of Adam's second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled decay of matrices and embeddings. Biases and norms have none."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 turns clipping off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay is not None and self.schedule != "wsd":
            raise ValueError(f"decay has no effect on the {self.schedule} schedule; it belongs to wsd")
        if self.final_lr and self.schedule == "constant":
            raise ValueError("final_lr has no effect on the constant schedule")
        if self.schedule == "wsd" and self.warmup + (self.decay or _WSD_DECAY) > 1:
            raise ValueError("warmup and decay together are more than the whole run")
        return self

    def decay_start(self, steps: int) -> int:
        """How many of `steps` are done when the rate begins to fall."""
        if self.schedule == "wsd":
            return max(steps - round((self.decay or _WSD_DECAY) * steps), self._warmup_steps(steps))
        return steps if self.schedule == "constant" else self._warmup_steps(steps)

    def learning_rate(self, done: int, steps: int) -> float:
        """The rate of the update that follows `done` others. Neither the first nor the last is zero."""
        warmup, start = self._warmup_steps(steps), self.decay_start(steps)
        if done < warmup:
            return self.lr * (done + 1) / warmup
        fallen = max(done - start, 0) / max(steps - start, 1)
        left = (1 + math.cos(math.pi * fallen)) / 2 if self.schedule == "cosine" else 1 - fallen
        return self.lr * (self.final_lr + (1 - self.final_lr) * left)

    def _warmup_steps(self, steps: int) -> int:
        return math.ceil(round(self.warmup * steps, 6))

"""What all optimizers share: their common keys, the learning-rate schedule, and what each must declare."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PlainSerializer, PlainValidator, PositiveFloat, model_validator

from ambilm.changes import MayChange
from ambilm.models.parameters import is_layer_matrix
from ambilm.models.shapes import ParameterSpec
from ambilm.registry import Registry
from ambilm.settings import Settings

if TYPE_CHECKING:
    from torch.optim import Optimizer

_DEFAULT = "adamw"
_WSD_DECAY = 0.2


class OptimizerConfig(Settings):
    """An optimizer's settings. Each subclass is a file of this package.

    docs/guides/extending/optimizer.md shows how to add one.
    """

    # Subclasses must keep this default: it is also the optimizer of a stored run that names none.
    name: Annotated[str, MayChange.WITH_INIT_FROM] = _DEFAULT
    """Which optimizer. Each adds [keys of its own](#an-optimizer). A resume or a fork must keep it."""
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
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled decay of matrices and embeddings. Biases and norms have none."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 turns clipping off."""

    counts_steps: ClassVar[bool] = False
    """Whether it counts its updates in `state["step"]`, a scalar tensor, as torch's own optimizers do."""
    follows_mup: ClassVar[bool] = True
    """Whether `model.mup` scales its rates, weight decay and epsilon."""
    needs_whole_matrices: ClassVar[bool] = False
    """Whether it treats the layers' matrices as matrices. Their groups then have `"matrices": True`.

    The built optimizer is given `whole_matrices(function, partitions)`. That replaces the gradients of those
    flat partitions by what `function` makes of each whole matrix, wherever the rest of it lies.
    """

    @abstractmethod
    def initial_state(self) -> dict[str, float]:
        """The fp32 tensors that it keeps for a weight, in the weight's shape: each one's key and first value.

        Checkpoints hold exactly these, and the planner counts four bytes a parameter for each.
        """

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        """The torch optimizer. Each group has `params` and `weight_decay`, and gets its `lr` at every step.

        ZeRO replaces the `params` by flat fp32 partitions, so the update must treat each element by itself.
        """

    def matrix_state(self) -> dict[str, float]:
        """As `initial_state`, for the layers' matrices. It may differ only if it `needs_whole_matrices`."""
        return self.initial_state()

    def matrix_rate(self, widening: float) -> float:
        """Under `model.mup`: the factor on the rate of the layers' matrices, once they are so much wider."""
        return 1 / widening

    def matrix_flops(self, rows: int, columns: int) -> int:
        """Of the products that the update of one of the layers' matrices takes."""
        return 0

    def state_of(self, name: str, spec: ParameterSpec) -> dict[str, float]:
        """The state that it keeps for the model's parameter `name`."""
        return self.matrix_state() if is_layer_matrix(name, spec) else self.initial_state()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay is not None and self.schedule != "wsd":
            raise ValueError(f"decay has no effect on the {self.schedule} schedule; it belongs to wsd")
        if self.final_lr and self.schedule == "constant":
            raise ValueError("final_lr has no effect on the constant schedule")
        if self.schedule == "wsd" and self.warmup + self.decay_share > 1:
            raise ValueError("warmup and decay together are more than the whole run")
        return self

    @property
    def decay_share(self) -> float:
        """For `wsd`."""
        return self.decay or _WSD_DECAY

    def decay_start(self, steps: int) -> int:
        """How many of `steps` are done when the rate begins to fall."""
        if self.schedule == "wsd":
            return max(steps - round(self.decay_share * steps), self._warmup_steps(steps))
        return steps if self.schedule == "constant" else self._warmup_steps(steps)

    def learning_rate(self, done: int, steps: int) -> float:
        """The rate of the update that follows `done` others. Neither the first nor the last is zero."""
        warmup, start = self._warmup_steps(steps), self.decay_start(steps)
        if done < warmup:
            return self.lr * (done + 1) / warmup
        progress = max(done - start, 0) / max(steps - start, 1)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        return self.lr * (self.final_lr + (1 - self.final_lr) * left)

    def _warmup_steps(self, steps: int) -> int:
        return math.ceil(round(self.warmup * steps, 6))  # a product that should be whole can be a hair above


OPTIMIZERS = Registry[OptimizerConfig]("optimizer", OptimizerConfig, "ambilm.optimizers")


def inherited_keys(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a `later` config layer keeps of an `earlier` one. Another optimizer inherits only shared keys."""
    name = earlier.get("name", _DEFAULT)
    if later.get("name", name) == name:
        return earlier
    fields = OPTIMIZERS.built_in.get(str(name), OptimizerConfig).model_fields
    return {k: v for k, v in earlier.items() if k in OptimizerConfig.model_fields or k not in fields}


def optimizer_from(values: object) -> OptimizerConfig:
    """The optimizer that a config section names, with its settings."""
    if not isinstance(values, Mapping | OptimizerConfig):
        raise ValueError(f"give a section, as in `{{name: {_DEFAULT}, lr: 3e-4}}`, not {values!r}.")
    return OPTIMIZERS.get(str(dict(values).get("name", _DEFAULT))).model_validate(values)


AnyOptimizer = Annotated[
    OptimizerConfig,
    PlainValidator(optimizer_from),
    PlainSerializer(lambda optimizer, info: optimizer.model_dump(mode=info.mode)),
]
"""The type of a config field that holds any optimizer, and is saved with that optimizer's own keys."""

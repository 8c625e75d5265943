"""How a model is spread over processes, and which layouts can work."""

import math
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from ambilm.errors import UserError
from ambilm.models.config import ModelConfig
from ambilm.settings import Settings


class ParallelConfig(Settings):
    """The layout. The processes left over by `tensor` × `pipeline` are data-parallel replicas."""

    tensor: PositiveInt = 1
    """Ranks that share each layer and the vocabulary."""
    pipeline: PositiveInt = 1
    """Stages that the layers are divided among."""
    zero: Literal[1, 2, 3] = 1
    """What the replicas divide: 1 the optimizer state, 2 the gradients too, 3 the weights too."""
    sequence: bool = False
    """Divide the norms' and residuals' activations among the tensor ranks."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    offload: bool = False
    """Keep the optimizer's state, and take its step, on the host."""
    timeout: PositiveFloat = 1200.0
    """Seconds without progress after which a job of several processes ends with an error."""

    @property
    def model_ranks(self) -> int:
        return self.tensor * self.pipeline

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pipeline > 1 and self.zero > 1:
            raise ValueError(
                f"DeepSpeed cannot run a pipeline with ZeRO {self.zero}. The nearest layouts that work have "
                "parallel.zero=1 or parallel.pipeline=1"
            )
        if self.pipeline > 1 and self.offload:
            raise ValueError(
                "with offload, DeepSpeed's pipeline does not sum the tied embedding's bf16 gradients. The "
                "nearest layouts that work have parallel.offload=false or parallel.pipeline=1"
            )
        if self.sequence and self.tensor == 1:
            raise ValueError(
                "sequence parallelism divides activations among tensor ranks, and there is only one. "
                "Set parallel.tensor=2 or more, or parallel.sequence=false"
            )
        return self


def check_layout(parallel: ParallelConfig, model: ModelConfig, processes: int | None = None) -> None:
    """Refuse a layout that the model or the number of processes rules out, naming the nearest that works."""
    if _largest_tensor_size(model) % parallel.tensor:
        problem = (
            f"parallel.tensor={parallel.tensor} must divide the model's {model.kv_groups} key-value heads "
            f"and its MLP width of {model.inner_width}"
        )
    elif parallel.pipeline > model.layers:
        problem = f"parallel.pipeline={parallel.pipeline} is more than the model's {model.layers} layers"
    elif processes and processes % parallel.model_ranks:
        problem = (
            f"parallel.tensor={parallel.tensor} × parallel.pipeline={parallel.pipeline} needs a multiple of "
            f"{parallel.model_ranks} processes (see --nproc), and there are {processes}"
        )
    else:
        return
    tensor, pipeline = min(
        layouts(model, processes),
        key=lambda pair: (
            abs(math.log(pair[0] / parallel.tensor)) + abs(math.log(pair[1] / parallel.pipeline))
        ),
    )
    raise UserError(
        f"{problem}. The nearest layout that works is parallel.tensor={tensor} parallel.pipeline={pipeline}."
    )


def layouts(model: ModelConfig, processes: int | None) -> list[tuple[int, int]]:
    """Every (tensor, pipeline) that the model allows, on `processes` if that is given."""
    return [
        (tensor, pipeline)
        for tensor in range(1, model.kv_groups + 1)
        for pipeline in range(1, model.layers + 1)
        if _largest_tensor_size(model) % tensor == 0 and not (processes and processes % (tensor * pipeline))
    ]


def _largest_tensor_size(model: ModelConfig) -> int:
    """The tensor-parallel size must divide this."""
    return math.gcd(model.kv_groups, model.inner_width)

"""Reaching into DeepSpeed's bf16 optimizer, which has no public way to its buffers or to overlap.

tests/training/engine/test_gradients.py fails when these private names move.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bucket:
    """A parameter group of the bf16 optimizer. Its flat tensors are padded to divide among the replicas."""

    parameters: list[Any]
    weights: Tensor
    """In bf16. The parameters are views of it."""
    gradients: Tensor
    """In fp32. The parameters' `main_grad` are views of it."""
    master: Tensor
    """This replica's share of the weights, in fp32."""
    start: int
    """Where that share starts."""

    def own(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + len(self.master)]

    def own_gradients(self) -> Iterator[tuple[Any, Tensor]]:
        """This replica's share of the gradients, cut where one parameter ends and the next begins."""
        for parameter in self.parameters:
            if mapping := parameter._hp_mapping:
                place = mapping.hp_fragment_address
                yield parameter, self.own(self.gradients)[place.start : place.start + place.numel]


def expose_buckets(engine: Any) -> list[Bucket]:
    """Leave it to the caller to add to each parameter's `main_grad`, under DeepSpeed's bf16 optimizer."""
    optimizer, buckets = engine.optimizer, []
    for group, parameters in enumerate(optimizer.bf16_groups):
        for parameter, total in zip(parameters, optimizer.fp32_groups_gradients[group], strict=True):
            parameter.main_grad = parameter._hp_grad = total.view(parameter.shape)
        optimizer.fp32_groups_has_gradients[group] = [True] * len(parameters)
        master = optimizer.fp32_groups_flat_partition[group]
        flats = optimizer.bf16_groups_flat[group], optimizer.fp32_groups_gradients_flat[group]
        buckets.append(Bucket(parameters, *flats, master, optimizer.dp_rank * len(master)))
    optimizer.update_hp_grads = lambda **_: None  # it would look at every parameter for a gradient to add
    # DeepSpeed would zero the sums twice a step, and concatenate them in order to all-reduce them.
    optimizer.clear_hp_grads = lambda: None
    optimizer.zero_grad = partial(torch._foreach_zero_, optimizer.fp32_groups_gradients_flat)
    reduce = engine.buffered_allreduce_fallback
    engine.buffered_allreduce_fallback = lambda **_: reduce(elements_per_buffer=0)
    return buckets


def replace_reduction(
    engine: Any,
    after_backward: Callable[[], None],
    update: Callable[[torch.optim.Optimizer, float], float],
    wait_for_weights: Callable[[], None],
) -> None:
    """`update` takes the torch optimizer and the largest gradient norm, and returns the norm it found."""
    optimizer = engine.optimizer

    def step() -> None:
        optimizer._global_grad_norm = update(optimizer.optimizer, optimizer.clip_grad)

    engine.allreduce_gradients, optimizer.step = after_backward, step
    for parameter in engine.module.parameters():
        parameter.wait_for_weights = wait_for_weights

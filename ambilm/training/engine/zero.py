"""Importing DeepSpeed without a compiler, and reaching into its ZeRO optimizers.

This is the one module that uses DeepSpeed's private names. The layout and resume tests fail when those move.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed as deepspeed  # the others import it from here, so that these settings come first
from deepspeed import utils
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

# Otherwise the first collective on a CPU compiles a shared-memory extension.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
utils.logger.setLevel(logging.ERROR)
# DeepSpeed calls these collectives by their old names, at every step.
warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)", FutureWarning)

_NORM_PIECE = {"cpu": 2**20, "cuda": 2**25}  # elements of a gradient that are cast to fp64 at once


def patch_zero_memory(optimizer: Any) -> None:
    """Remove two needless copies that ZeRO 1 and 2 make.

    One is the fp32 master copy of weights that are fp32 already. The other is the fp64 copy of a whole
    gradient that is made to take its norm.
    """
    if not isinstance(optimizer, DeepSpeedZeroOptimizer) or optimizer.cpu_offload:
        return
    if optimizer.dtype == torch.float32:  # the weights can be their own masters
        for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
            master.data = optimizer.get_bit16_param_group(group)[0].data
        optimizer._link_all_hp_params()

    norm = optimizer.get_grad_norm_direct

    def norm_by_pieces(gradients: list[Tensor], parameters: list[nn.Parameter], **groups: Any) -> Any:
        real = (each for each in gradients if not getattr(each, "_zero_padding", False))
        pieces, owners = [], []
        for gradient, parameter in zip(real, parameters, strict=False):  # padding may follow
            for piece in gradient.flatten().split(_NORM_PIECE[gradient.device.type]):
                pieces.append(piece)
                owners.append(parameter)
        return norm(pieces, owners, **groups)

    optimizer.get_grad_norm_direct = norm_by_pieces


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


def wait_for_weights(parameter: nn.Parameter) -> None:
    """After a step, the bf16 weights may still be on their way from the other replicas."""
    vars(parameter).get("wait_for_weights", lambda: None)()


def destroy(engine: Any) -> None:
    """Autograd's references hide the cycles through a parameter's attributes from the garbage collector."""
    for parameter in engine.module.parameters():
        wait_for_weights(parameter)
        if hasattr(parameter, "main_grad"):
            del parameter.main_grad.listener, parameter.main_grad
        vars(parameter).pop("wait_for_weights", None)
    engine.destroy()


def receive_without_asking(engine: Any, next_input: Callable[[], Tensor]) -> None:
    """A pipeline would send each micro-batch's shape ahead, and the host would wait four times to read it."""
    engine._send_tensor_meta = lambda *_: None
    engine._recv_tensor_meta = lambda _: next_input()


def reset_state(optimizer: Any, make_state: Callable[[Tensor], dict[str, Tensor]]) -> None:
    """Give every partition its optimizer state now, so that a checkpoint can be loaded into it.

    A torch optimizer would make it only at its first step.
    """
    for flat in _partitions(optimizer):
        optimizer.optimizer.state[flat] = make_state(flat)
    if hasattr(optimizer, "_hp_optimizer_states_linked"):
        # Left to itself, DeepSpeed links parameters to their state when only the first group has any.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def partition_state(optimizer: Any) -> dict[str, Tensor]:
    """The optimizer state of this rank's first partition. All have the same keys and step count."""
    return dict(optimizer.optimizer.state[next(_partitions(optimizer))])


def read_state(parameter: nn.Parameter, key: str | None = None) -> Tensor:
    """The fp32 master weight, or its optimizer state `key`, gathered from ZeRO's partitions.

    It has the shape of this tensor-parallel rank's shard. All data-parallel ranks must call this.
    """
    if key is None:
        value: Tensor = utils.safe_get_full_fp32_param(parameter)
    else:
        value = utils.safe_get_full_optimizer_state(parameter, key)
    return value.detach()


def write_state(parameter: Any, value: Tensor, key: str | None = None) -> None:
    """The inverse of `read_state`. A weight is set in both copies: the master and the one that computes."""
    set_weight, set_state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
    working = parameter
    wait_for_weights(parameter)
    if hasattr(parameter, "ds_tensor"):
        # Under ZeRO 3 the `full` setters fail on a size that the number of ranks does not divide.
        set_weight, set_state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        working, size = parameter.ds_tensor, parameter.ds_tensor.numel()
        value = value.flatten()[parameter.ds_process_group.rank() * size :][:size]
        value = nn.functional.pad(value, (0, size - len(value)))
    if key is None:
        set_weight(parameter, value)
        working.data.copy_(value)
    else:
        set_state(parameter, value, key)


def drop_gathered(optimizer: Any) -> None:
    """ZeRO 3 keeps small weights whole between steps, and would go on using those after `write_state`."""
    if hasattr(optimizer, "empty_partition_cache"):
        optimizer.empty_partition_cache()


def _partitions(optimizer: Any) -> Iterator[Tensor]:
    """The flat fp32 tensors that the torch optimizer updates on this rank."""
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # ZeRO 3
        yield from optimizer.fp32_partitioned_groups_flat
    else:
        yield from (flat for group in optimizer.optimizer.param_groups for flat in group["params"])

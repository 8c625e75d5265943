"""Importing DeepSpeed without a compiler, and reaching into its ZeRO optimizers.

Only this and `gradients.buckets` use DeepSpeed's private names. The layout and resume tests cover them.
"""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

# An inherited value may be that of a process with other devices, such as one that submitted this job.
os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"

# Without nvcc, DeepSpeed prints a warning for each extension that it could not build. ambilm uses none.
with contextlib.redirect_stdout(io.StringIO()):
    import deepspeed as deepspeed  # the others import it from here, so that these settings come first
    from deepspeed import utils
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

# Otherwise the first collective on a CPU compiles a shared-memory extension.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
utils.logger.setLevel(logging.ERROR)
utils.logger.handlers = [logging.StreamHandler()]  # its own writes to what stdout was during the import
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
        pieces, owners = [], []
        for gradient, parameter in _without_padding(gradients, parameters):
            for piece in gradient.flatten().split(_NORM_PIECE[gradient.device.type]):
                pieces.append(piece)
                owners.append(parameter)
        return norm(pieces, owners, **groups)

    optimizer.get_grad_norm_direct = norm_by_pieces


def take_one_norm(optimizer: Any) -> None:
    """ZeRO 1 sums each group's norm over a pipeline's stages, and would hang if one had fewer groups."""

    def norm() -> Any:
        groups = enumerate(optimizer.params_in_partition)
        pairs = [pair for i, own in groups for pair in _without_padding(optimizer.averaged_gradients[i], own)]
        return optimizer.get_grad_norm_direct([pair[0] for pair in pairs], [pair[1] for pair in pairs])

    if isinstance(optimizer, DeepSpeedZeroOptimizer):
        optimizer.scaled_global_norm = norm


def _without_padding(gradients: list[Tensor], parameters: list[Any]) -> Iterator[tuple[Tensor, Any]]:
    real = (each for each in gradients if not getattr(each, "_zero_padding", False))
    return zip(real, parameters, strict=False)  # padding may follow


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


def reset_state(optimizer: Any, make_state: Callable[[Tensor, bool], dict[str, Tensor]]) -> None:
    """Give every partition its optimizer state now, so that a checkpoint can be loaded into it.

    A torch optimizer would make it only at its first step. `make_state` is also told the group's `matrices`.
    """
    for flat, group, _ in _partitions(optimizer):
        optimizer.optimizer.state[flat] = make_state(flat, group["matrices"])
    if hasattr(optimizer, "_hp_optimizer_states_linked"):
        # Left to itself, DeepSpeed links parameters to their state when only the first group has any.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def partition_state(optimizer: Any) -> dict[str, Tensor]:
    """The optimizer state of this rank's first partition. All have the same step count."""
    return dict(optimizer.optimizer.state[next(_partitions(optimizer))[0]])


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


class Pieces(NamedTuple):
    """How ZeRO divides the flattened elements of a parameter among the replicas."""

    parameter: nn.Parameter
    sizes: list[int]
    """By replica, in the order of the elements."""
    mine: slice
    """Where this replica's lie in its partition."""


def pieces_by_partition(optimizer: Any, replicas: dist.ProcessGroup) -> dict[Tensor, list[Pieces]]:
    """For each of this rank's flat fp32 partitions, all the parameters that any replica's has a part of."""
    found: dict[Tensor, list[Pieces]] = {}
    for flat, _, parameters in _partitions(optimizer):
        offset, found[flat] = 0, []
        for parameter in parameters:
            if hasattr(parameter, "ds_tensor"):  # ZeRO 3 pads each parameter, and divides it by itself
                first, total, share = 0, parameter.ds_numel, parameter.ds_tensor.numel()
                start, offset = offset, offset + share
            else:  # ZeRO 1 and 2 divide one buffer, of which the group's parameters are views
                first, total, share = parameter.storage_offset(), parameter.numel(), len(flat)
                start = min(max(first - replicas.rank() * share, 0), share)
            edges = [min(max(rank * share - first, 0), total) for rank in range(replicas.size() + 1)]
            sizes = [high - low for low, high in pairwise(edges)]
            found[flat].append(Pieces(parameter, sizes, slice(start, start + sizes[replicas.rank()])))
    return found


def _partitions(optimizer: Any) -> Iterator[tuple[Tensor, dict[str, Any], list[Any]]]:
    """The flat fp32 tensors that the torch optimizer updates on this rank, their groups and parameters."""
    groups = optimizer.optimizer.param_groups
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # ZeRO 3
        for index, flat in enumerate(optimizer.fp32_partitioned_groups_flat):
            yield flat, groups[optimizer.sub_group_to_group_id[index]], optimizer.fp16_groups[index]
    else:
        members = optimizer.bf16_groups if hasattr(optimizer, "bf16_groups") else optimizer.bit16_groups
        for group, parameters in zip(groups, members, strict=True):
            yield group["params"][0], group, parameters

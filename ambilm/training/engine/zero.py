"""Importing DeepSpeed without a compiler, and reaching into its ZeRO optimizers.

This is the one module that uses DeepSpeed's private names. The layout and resume tests fail when those move.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed import utils
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

# Otherwise the first collective on a CPU compiles a shared-memory extension.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
utils.logger.setLevel(logging.ERROR)
# DeepSpeed calls these collectives by their old names, at every step.
warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)", FutureWarning)

__all__ = [
    "MOMENTS",
    "adam_steps",
    "create_adam_state",
    "deepspeed",
    "drop_gathered",
    "patch_zero_memory",
    "read_state",
    "write_state",
]

MOMENTS = ("exp_avg", "exp_avg_sq")
_NORM_PIECE = {"cpu": 2**20, "cuda": 2**25}


def patch_zero_memory(optimizer: Any) -> None:
    """Under stages 1 and 2, do without a second copy of fp32 weights, and without whole gradients in fp64."""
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


def create_adam_state(optimizer: Any, steps: int) -> None:
    """Give every partition zeroed moments and a step count, which Adam would only make at its first step."""
    for flat in _partitions(optimizer):
        state = {moment: torch.zeros_like(flat, requires_grad=False) for moment in MOMENTS}
        optimizer.optimizer.state[flat] = state | {"step": torch.tensor(float(steps), device=flat.device)}
    if hasattr(optimizer, "_hp_optimizer_states_linked"):
        # Left to itself, DeepSpeed links parameters to their state when only the first group has any.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def adam_steps(optimizer: Any) -> int:
    """Fewer than the run's steps, if some were skipped."""
    return int(optimizer.optimizer.state[next(_partitions(optimizer))]["step"])


def read_state(parameter: nn.Parameter, moment: str | None = None) -> Tensor:
    """The master weight or a moment, joined from its partitions. All data-parallel ranks must call this."""
    if moment is None:
        value: Tensor = utils.safe_get_full_fp32_param(parameter)
    else:
        value = utils.safe_get_full_optimizer_state(parameter, moment)
    return value.detach()


def write_state(parameter: Any, value: Tensor, moment: str | None = None) -> None:
    """Keep this rank's partition of a weight, in both precisions, or of a moment."""
    set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
    working = parameter
    if hasattr(parameter, "ds_tensor"):
        # Under ZeRO 3 the `full` setters fail on a size that the number of ranks does not divide.
        set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        working, size = parameter.ds_tensor, parameter.ds_tensor.numel()
        value = value.flatten()[parameter.ds_process_group.rank() * size :][:size]
        value = nn.functional.pad(value, (0, size - len(value)))
    if moment is None:
        set_weight(parameter, value)
        working.data.copy_(value)
    else:
        set_moment(parameter, value, moment)


def drop_gathered(optimizer: Any) -> None:
    """ZeRO 3 keeps small weights whole between steps, and would go on using those after `write_state`."""
    if hasattr(optimizer, "empty_partition_cache"):
        optimizer.empty_partition_cache()


def _partitions(optimizer: Any) -> Iterator[Tensor]:
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        yield from optimizer.fp32_partitioned_groups_flat
    else:
        yield from (flat for group in optimizer.optimizer.param_groups for flat in group["params"])

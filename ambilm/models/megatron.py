"""All that ambilm takes from megatron-core, and what that needs in order to run on a CPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor, nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it warns of every optional CUDA extension that is absent
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_config import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

__all__ = [
    "MLP",
    "AttnMaskType",
    "MLPSubmodules",
    "ModuleSpec",
    "ProcessGroupCollection",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "buffers_on_any_device",
    "fuse_gradient_accumulation",
    "parallel_state",
    "skip_collectives",
    "tensor_parallel",
]

_LINEAR = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear

# Megatron asks for a CUDA setting that only affects how well its collectives overlap.
warnings.filterwarnings("ignore", message="When using (async grad allreduce|sequence parallelism)")


@contextmanager
def buffers_on_any_device() -> Iterator[None]:
    """Megatron's sequence-parallel collectives allocate on `torch.cuda.current_device()`, GPU or not."""
    original = torch.cuda.current_device
    if not torch.cuda.is_available():
        torch.cuda.current_device = lambda: torch.device("cpu")  # type: ignore[assignment,return-value]
    try:
        yield
    finally:
        torch.cuda.current_device = original


def skip_collectives(model: nn.Module) -> None:
    """Spare the linear layers their collectives, which cost the host a call each even in a group of one."""
    for module in model.modules():
        if isinstance(module, _LINEAR):
            module.explicit_expert_comm = True  # Megatron's name for leaving them to the caller


def fuse_gradient_accumulation(model: nn.Module, add: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Have the linear layers call `add(inputs, output_grad, weight.main_grad)` and return no weight gradient.

    Megatron expects that function of an Apex extension, which needs nvcc. It is one for the whole process.
    """
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add)
    for module in model.modules():
        if isinstance(module, _LINEAR):
            module.gradient_accumulation_fusion = True

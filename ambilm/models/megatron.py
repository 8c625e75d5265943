"""All that ambilm takes from megatron-core, and what that needs in order to run on a CPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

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
    "parallel_state",
    "tensor_parallel",
]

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

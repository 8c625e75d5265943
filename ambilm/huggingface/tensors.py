"""Rearranging one parameter between a Hugging Face checkpoint's layout and ambilm's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ambilm.huggingface.family import Link
from ambilm.models.config import ModelConfig


def join(link: Link, parts: Sequence[Tensor], config: ModelConfig) -> Tensor:
    """Our tensor, from those that `link.theirs` names."""
    if link.shape:
        parts = [part.reshape(link.shape).flatten(1).squeeze(0) for part in parts]
    if link.transposed:
        parts = [part.transpose(0, 1) for part in parts]
    if link.fused:
        parts = parts[0].chunk(3)
    if len(parts) == 3:
        return join_qkv(parts, config)
    return (torch.cat(list(parts)) if len(parts) > 1 else parts[0][link.first_row :]).contiguous()


def split(link: Link, tensor: Tensor, config: ModelConfig) -> dict[str, Tensor]:
    """Their tensors by name, each with memory of its own."""
    parts = (
        split_qkv(tensor, config) if link.fused or len(link.theirs) == 3 else tensor.chunk(len(link.theirs))
    )
    if link.fused:
        parts = [torch.cat(list(parts))]
    if link.transposed:
        parts = [part.transpose(0, 1) for part in parts]
    parts = [
        part.reshape(link.shape or part.shape).clone(memory_format=torch.contiguous_format) for part in parts
    ]
    return dict(zip(link.theirs, parts, strict=True))


def join_qkv(parts: Sequence[Tensor], config: ModelConfig) -> Tensor:
    """Megatron keeps each key-value group's rows together: its queries, its key, its value."""
    return torch.cat([part.unflatten(0, (config.kv_groups, -1)) for part in parts], 1).flatten(0, 1)


def split_qkv(tensor: Tensor, config: ModelConfig) -> Sequence[Tensor]:
    """The inverse of `join_qkv`: query, key and value, each [its heads × head width, ...]."""
    sizes = [config.attention_width // config.kv_groups, config.head_width, config.head_width]
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (config.kv_groups, -1)).split(sizes, 1)]

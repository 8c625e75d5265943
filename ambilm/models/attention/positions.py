"""Fixed functions of explicit position ids, always worked out in fp32."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sinusoid(positions: Tensor, width: int, base: float = 10_000.0) -> Tensor:
    """[positions, width]: all the sines, then all the cosines."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
    angles = positions[:, None].float() * (1.0 / base**exponents)
    return torch.cat([angles.sin(), angles.cos()], 1)


def rotate(tensors: Iterable[Tensor], positions: Tensor, base: float) -> list[Tensor]:
    """Rotary positions for [slots, heads, width], pairing channel i with i + width/2 as Llama does."""
    rotated = []
    for x in tensors:
        sin, cos = sinusoid(positions, x.shape[-1], base).to(x.dtype)[:, None].chunk(2, -1)
        first, second = x.chunk(2, -1)
        rotated.append(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    return rotated

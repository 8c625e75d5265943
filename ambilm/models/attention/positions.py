"""Fixed functions of explicit position ids, always worked out in fp32."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ambilm.models.config import RotaryScaling


def sinusoid(
    positions: Tensor, width: int, base: float = 10_000.0, scaling: RotaryScaling | None = None
) -> Tensor:
    """[positions, width]: all the sines, then all the cosines."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
    frequencies = 1.0 / base**exponents
    angles = positions[:, None].float() * (_slowed(frequencies, scaling) if scaling else frequencies)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _slowed(frequencies: Tensor, scaling: RotaryScaling) -> Tensor:
    if not scaling.original_positions:
        return frequencies / scaling.factor
    turns, low = frequencies * scaling.original_positions / (2 * math.pi), scaling.low_freq_factor
    kept = ((turns - low) / (scaling.high_freq_factor - low)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


def rotate(
    tensors: Iterable[Tensor], positions: Tensor, base: float, scaling: RotaryScaling | None = None
) -> list[Tensor]:
    """Rotary positions for [slots, heads, width], pairing channel i with i + width/2 as Llama does."""
    rotated = []
    for x in tensors:
        sin, cos = sinusoid(positions, x.shape[-1], base, scaling).to(x.dtype)[:, None].chunk(2, -1)
        first, second = x.chunk(2, -1)
        rotated.append(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    return rotated

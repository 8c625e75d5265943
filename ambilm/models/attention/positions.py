"""Fixed functions of explicit position ids. Their angles are always worked out in fp32."""

import math

import torch
from torch import Tensor

from ambilm.models.config import RotaryScaling
from ambilm.models.fast.regions import Region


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


def _rotate(query: Tensor, key: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate two of [slots, heads, width] by the `sinusoid` of their positions, [slots, width]."""
    sin, cos = waves[:, None].chunk(2, -1)

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)  # channel i is paired with i + width/2, as in Llama
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return turned(query), turned(key)


rotate = Region(_rotate, varying=3)

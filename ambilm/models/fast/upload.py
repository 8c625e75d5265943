"""Host arrays to the device, without waiting for it."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy through pinned memory. From any other, the host may first wait for all the GPU's queued work."""
    host = torch.tensor(values)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

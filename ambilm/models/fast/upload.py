"""Host arrays to the device, without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy through pinned memory. From any other, the host may first wait for all the GPU's queued work."""
    if device.type != "cuda":
        return torch.tensor(values).to(device, non_blocking=True)
    host = torch.as_tensor(np.require(values, requirements=["C", "W"]))  # pinning copies it anyway
    return host.pin_memory().to(device, non_blocking=True)

"""What a probe needs to know of a job in order to try a fast path as the job will use it."""

from dataclasses import dataclass

import torch

from ambilm.models.config import FastSetting, ModelSpec


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype
    setting: FastSetting
    """`train.fast_paths`."""
    training: bool
    tensor_size: int = 1
    sequence: bool = False
    """Whether hidden states are divided by slot among the tensor ranks."""

    @property
    def tuned_for_gpu(self) -> bool:
        """Whether to try the paths that are made for GPUs. A CPU takes them only when told to."""
        return self.setting is True or (self.setting == "auto" and self.device.type != "cpu")

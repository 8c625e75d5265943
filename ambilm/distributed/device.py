"""Choosing this process's device. It needs no process group."""

import os
import re
import socket
from pathlib import Path

import torch

from ambilm.errors import UserError

_DRIVER_FILE = Path("/proc/driver/nvidia/version")  # the kernel module's, so a container sees the host's
# CUDA's major version -> the oldest driver that runs it, from NVIDIA's "Minor Version Compatibility".
_OLDEST_DRIVER = {"12": 525, "13": 580}


def claim_device(local_rank: int | None = None) -> torch.device:
    """The GPU of this rank of the node, or the CPU if there is none. Without a rank, torch's current GPU.

    It refuses the CPU to a job that SLURM gave GPUs, which would otherwise hold them idle for days.
    """
    if not torch.cuda.is_available():
        if _slurm_gave_gpus():
            raise UserError(
                f"SLURM gave this job GPUs, but torch can use none on {socket.gethostname()}: "
                f"{describe_driver()}. Install a torch that suits the driver, and let any container see the "
                "GPUs. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to nothing."
            )
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if local_rank is None:
        local_rank = torch.cuda.current_device()
    elif count == 1 and "SLURM_LOCALID" in os.environ:  # SLURM may show each task only its own GPU
        local_rank, os.environ["LOCAL_RANK"] = 0, "0"
    if local_rank >= count:
        raise UserError(
            f"This node has {count} GPUs, too few for {local_rank + 1} processes. Start one per GPU."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def describe_driver() -> str:
    """The NVIDIA driver that is installed, and the one that this build of torch needs."""
    number = re.search(r"\d+(\.\d+)+", _DRIVER_FILE.read_text()) if _DRIVER_FILE.is_file() else None
    installed = f"the NVIDIA driver is {number[0]}" if number else "no NVIDIA driver is loaded"
    if not (cuda := torch.version.cuda):
        return f"{installed}, and torch {torch.__version__} is built without CUDA"
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0])
    needed = f"driver {oldest} or newer" if oldest else "a driver that supports it"
    return f"{installed}, and torch {torch.__version__} is built for CUDA {cuda}, which needs {needed}"


def _slurm_gave_gpus() -> bool:
    env = os.environ
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the user has hidden them
        return False
    # The first is a count. The others list indices, and are all that SLURM sets before version 21.08.
    return env.get("SLURM_GPUS_ON_NODE", "0") != "0" or bool(
        env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS")
    )

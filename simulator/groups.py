"""Telling the simulated NCCL the size of each new process group, which torch 2.16 and later ask it for."""

import ctypes
from typing import Any

from torch.distributed import distributed_c10d


def install() -> None:
    communicator = (ctypes.c_int * 2).in_dll(ctypes.CDLL(None), "simulator_next_communicator")
    make_group = distributed_c10d._new_process_group_helper

    def make_announced_group(size: int, rank: int | None, *args: Any, **kwargs: Any) -> Any:
        communicator[:] = size, rank or 0
        return make_group(size, rank, *args, **kwargs)

    distributed_c10d._new_process_group_helper = make_announced_group

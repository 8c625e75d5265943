"""Starting the ranks of a job on one machine, and recognising those that torchrun or srun started."""

import os
import re
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ambilm.errors import UserError
from ambilm.processes.children import call_in_children, usable_cores

T = TypeVar("T")


def launch(work: Callable[[], T], nproc: int) -> T:
    """Do `work` on `nproc` new ranks, and return the result of rank 0 or raise the error that ended them.

    With an `nproc` of 1 it is done in this process, which may be one of the ranks of torchrun or srun.
    """
    if count_ranks(nproc) == launched_ranks():
        return work()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = {f"rank {rank}": partial(_as_rank, work, rank, nproc, port) for rank in range(nproc)}
    return call_in_children(ranks, threads=max(usable_cores() // nproc, 1))["rank 0"]


def count_ranks(nproc: int) -> int:
    """How many ranks `launch` would do its work on."""
    if nproc < 1:
        raise UserError(f"--nproc must be at least 1, not {nproc}.")
    if nproc > 1 and launched_ranks() > 1:
        raise UserError(f"The launcher has already started {launched_ranks()} ranks. Leave out --nproc.")
    return max(nproc, launched_ranks())


def _as_rank(work: Callable[[], T], rank: int, size: int, port: int) -> T:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return work()


def order_cuda_streams(tensor_ranks: int) -> None:
    """Call this on each rank before it imports DeepSpeed or Megatron, which start CUDA.

    Megatron overlaps a tensor-parallel collective with a matrix product by launching it first, and the GPU
    keeps that order only if all streams share one hardware queue. Other layouts keep CUDA's eight queues,
    since with one the gradients' reduction would hold up the backward pass. A user's own setting wins.
    """
    if tensor_ranks > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def launcher_variables() -> dict[str, str]:
    """This process's place in its job, under torchrun's names."""
    env = os.environ
    # A world of one may be inherited, from a process that trained and then called sbatch.
    if "RANK" in env and (env.get("WORLD_SIZE", "1") != "1" or "TORCHELASTIC_RUN_ID" in env):
        return {
            "RANK": env["RANK"],
            "WORLD_SIZE": env["WORLD_SIZE"],
            "LOCAL_RANK": env.get("LOCAL_RANK", "0"),
        }
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, and not in the batch script itself
        port = 20_000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 10_000
        return {
            "RANK": env["SLURM_PROCID"],
            "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": env["SLURM_LOCALID"],
            "MASTER_ADDR": env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
            "MASTER_PORT": env.get("MASTER_PORT", str(port)),
        }
    return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}


def launched_ranks() -> int:
    return int(launcher_variables()["WORLD_SIZE"])


def is_main_rank() -> bool:
    """Whether this is rank 0, which prints and writes results. It needs no process group."""
    return launcher_variables()["RANK"] == "0"


def first_host(nodes: str) -> str:
    """`gpu[07-09,12],fat1` starts with `gpu07`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]

"""How many loader workers a rank gets when `data.workers` is not set. The number changes no batch.

A rank on a GPU gets enough to make tokens twice as fast as an H100 trains on them, as far as its share of the
job's cores allows. A rank on a CPU gets one, since training there is slow and needs the cores itself.
"""

import math
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ambilm.processes.cgroups import cgroup_folders
from ambilm.processes.children import usable_cores

_GPU_TOKENS_TIMES_PARAMETERS = 500_000 * 125e6
"""An H100 trains on about 500,000 tokens a second at 125m parameters, and on fewer in proportion above."""
_WORKER_TOKENS = 500_000
"""What one worker can be counted on for in a second: the slowest objective on short documents, with room for
the rest of a batch's preparation."""
_MARGIN = 2
"""For faster cards, slower cores and mixtures of many objectives."""
_MOST_WORKERS = 4
"""A model that would need more is so small that the training thread sets its pace."""

Allowances = dict[str, float]
"""Each limit on a process's cores, by a name that is equal for all the ranks that share that limit."""


def default_workers(
    *, on_gpu: bool, parameters: int, replica_ranks: int, gather: Callable[[Allowances], Sequence[Allowances]]
) -> int:
    """Choose this rank's number of workers. All ranks call this together, and `gather` collects from them.

    `replica_ranks` is the number of ranks that share one copy of the model. Each of those loads all of that
    copy's rows, at the pace of all their GPUs together.
    """
    if not on_gpu:
        return 1
    own = core_allowances()
    tokens = replica_ranks * _GPU_TOKENS_TIMES_PARAMETERS / parameters
    wanted = min(math.ceil(_MARGIN * tokens / _WORKER_TOKENS), _MOST_WORKERS)
    spare_cores = share_of_cores(own, gather(own)) - 1  # The training thread keeps one.
    return max(min(wanted, spare_cores), 1)


def share_of_cores(own: Allowances, everyones: Sequence[Allowances]) -> int:
    """Count a rank's whole cores, with each limit split evenly among the ranks that are under it."""
    shares = []
    for name, cores in own.items():
        ranks = sum(name in allowances for allowances in everyones)
        shares.append(cores / max(ranks, 1))
    return math.floor(min(shares))


def core_allowances(root: Path = Path("/")) -> Allowances:
    """Read the limits on this process: its CPU affinity, what SLURM granted, and its cgroups' quotas."""
    env, host = os.environ, socket.gethostname()
    affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else "all"
    allowances: Allowances = {f"{host} affinity {affinity}": usable_cores()}
    # SLURM binds tasks to their cores only where the cluster is set up to.
    if "SLURM_CPUS_ON_NODE" in env:
        allowances[f"{host} job"] = int(env["SLURM_CPUS_ON_NODE"])
    if "SLURM_CPUS_PER_TASK" in env and "SLURM_STEP_NUM_TASKS" in env:  # a task of srun, not the batch script
        allowances[f"{host} task {env.get('SLURM_PROCID')}"] = int(env["SLURM_CPUS_PER_TASK"])
    for version, folder in cgroup_folders("cpu", root):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # A container hides the folder, or the quota is "max".
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0:
                allowances[f"{host} quota {folder}"] = quota / period
    return allowances

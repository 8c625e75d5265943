"""All the ranks of a job: joining the default process group, and small collectives on the host."""

import functools
import os
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from ambilm.distributed.device import claim_device
from ambilm.distributed.launch import launcher_variables
from ambilm.errors import AmbilmError, UserError
from ambilm.models.config import Precision
from ambilm.models.placement import backend

T = TypeVar("T")

# A backstop only: the watchdog ends a stalled run, and says more than a collective's timeout does.
GROUP_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes results."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        """All-reduce a few numbers, in fp64 on the host."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank and gather the results. An `AmbilmError` on one is raised on all."""
        outcome: T | AmbilmError
        try:
            outcome = work()
        except AmbilmError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, AmbilmError):
                self.fail(result)
            results.append(result)
        return results

    def fail(self, error: AmbilmError) -> NoReturn:
        """Raise an error that all ranks raise together, so that only one prints it."""
        error.told, error.on_every_rank = not self.is_main, True
        raise error

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and give every rank its result or its `AmbilmError`."""
        return self.on_each_rank(lambda: [work()] if self.is_main else [])[0][0]

    def memory(self) -> int:
        """Bytes on the smallest GPU or host. In all and not just free, so that it is the same in each job."""
        if self.device.type == "cuda":
            total: int = torch.cuda.get_device_properties(self.device).total_memory
        else:
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(self.gather(total))

    def dtype(self, precision: Precision) -> torch.dtype:
        """`auto` is bf16 only if every rank computes it natively, since emulation is slower than fp32."""
        if precision == "auto":
            precision = "bf16" if all(self.gather(_has_bf16(self.device))) else "fp32"
        return torch.bfloat16 if precision == "bf16" else torch.float32


@functools.cache
def join(timeout: float = 1200.0) -> World:
    """Meet the other ranks that the launcher started, if any, waiting at most `timeout` seconds."""
    os.environ.update(launcher_variables())  # DeepSpeed reads these itself
    rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    device = claim_device(local_rank)
    if not dist.is_initialized():
        store: dist.Store = dist.HashStore()
        if size > 1:
            _spare_descriptors()
            store = next(dist.rendezvous("env://", rank, size, timeout=timedelta(seconds=timeout)))[0]
            store.set_timeout(GROUP_TIMEOUT)
        dist.init_process_group(backend(), store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT)
    if dist.get_world_size() != size:
        raise RuntimeError(
            f"the launcher started {size} ranks, but a group of {dist.get_world_size()} exists"
        )
    world = World(rank, size, device)
    # On CPUs too, since this connects gloo's neighbours, and a rank notices the death only of those.
    gpus = world.gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else rank)
    if len(set(gpus)) < size:
        world.fail(UserError(f"Some of the {size} processes share a GPU. Start one per GPU."))
    return world


def _spare_descriptors() -> None:
    """Gloo connects every pair of ranks in every group, which at 128 ranks passes the usual 1,024 files."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")  # connect a pair only when it first talks
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))

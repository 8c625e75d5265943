"""The plainest layout in which a run fits the memory of a rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ambilm.distributed.layout import ParallelConfig, check_layout, layouts
from ambilm.distributed.memory import GIB, USABLE
from ambilm.errors import UserError
from ambilm.runs.config import RunConfig
from ambilm.studies.planning.workload import Workload


@dataclass(frozen=True)
class Hardware:
    ranks: int
    node_ranks: int
    gpu: bool
    memory_gib: float | None


@dataclass(frozen=True)
class Layout:
    parallel: ParallelConfig
    micro_batch: int
    memory: int
    """Bytes on the fullest rank."""


def choose_layout(config: RunConfig, workload: Workload, hardware: Hardware) -> Layout:
    """Whatever the run's settings fix stays fixed. With no known memory, that is everything."""
    check_layout(config.parallel, config.model, hardware.ranks)
    limit = USABLE * GIB * (hardware.memory_gib or math.inf)
    leanest = math.inf
    for parallel in _candidates(config, hardware) if hardware.memory_gib else [config.parallel]:
        if hardware.ranks // parallel.model_ranks > config.train.global_batch:
            continue
        laid_out = config.model_copy(update={"parallel": parallel})
        footprint = laid_out.footprint(workload.spec, workload.seq_len, hardware.ranks, hardware.gpu)
        given = config.train.micro_batch
        for rows in [min(given, footprint.share)] if given else footprint.micro_batches():
            memory = footprint.peak(rows)
            if memory <= limit:
                return Layout(parallel, rows, memory)
            leanest = min(leanest, memory)
    if leanest == math.inf:
        raise UserError(
            f"With {hardware.ranks} ranks, train.global_batch={config.train.global_batch} leaves some "
            "replicas no row. Use fewer ranks, or a larger batch."
        )
    raise UserError(
        f"It needs {leanest / GIB:.1f} GiB a rank in the leanest layout on {hardware.ranks} ranks, and "
        f"{limit / GIB:.1f} of the profile's memory_gib are usable. Give it more nodes, or fix fewer of "
        "parallel.* and train.micro_batch."
    )


def _candidates(config: RunConfig, hardware: Hardware) -> Iterator[ParallelConfig]:
    """From the least to the most work and traffic. Tensor ranks stay within a node.

    ZeRO 2 and 3 come after every way to divide the model, since they reduce all gradients each micro-batch.
    """
    given = config.parallel.model_dump(exclude_unset=True)
    shapes = sorted(layouts(config.model, hardware.ranks), key=lambda shape: (math.prod(shape), shape[1]))
    for recompute, zero in product((False, True), (1, 2, 3)):
        for tensor, pipeline in shapes:
            values = {"tensor": tensor, "pipeline": pipeline, "zero": zero, "recompute": recompute}
            across_nodes = hardware.node_ranks % tensor and "tensor" not in given
            if across_nodes or any(given.get(key, value) != value for key, value in values.items()):
                continue
            try:
                yield ParallelConfig.parse(values | given)
            except UserError:
                continue

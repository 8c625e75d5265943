"""A real engine of any size as rank 0 of many, on a simulated device without values.

torch's allocator, compiler and NCCL group all run. The other ranks do not exist, and nothing waits for them.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from ambilm.distributed.world import World
from ambilm.models.config import ModelSpec
from ambilm.models.fast import paths
from ambilm.runs.config import RunConfig
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.optimizer import new_state


def first_rank(config: RunConfig, spec: ModelSpec, ranks: int) -> Engine:
    """Build the engine in the config's layout and micro-batch. A process can do this only once."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    torch.testing.assert_close = lambda *_, **__: None
    paths._failure = _run_without_judging
    engine = Engine(
        spec,
        config.objective.terms(),
        World(0, 1, torch.device("cuda", 0)),  # of one, so that the host's collectives return at once
        parallel=config.parallel,
        optimizer=config.optimizer,
        global_batch=config.train.global_batch,
        micro_batch=config.train.micro_batch,
        dtype=torch.bfloat16,
        seed=0,
        fast_paths=config.train.fast_paths,
    )
    zero.reset_state(engine.optimizer, lambda flat, matrices: new_state(config.optimizer, flat, 0, matrices))
    return engine


def _run_without_judging(probe: Callable[[], None]) -> None:
    """A probe compiles and launches as ever, and a fault in that is raised. It has no values to compare."""
    try:
        probe()
    except ArithmeticError:
        return

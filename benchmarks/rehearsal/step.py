"""Builds the real engine on the meta device, runs two steps, and sums up the second."""

import math
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before DeepSpeed is imported, so that it takes no real GPU

from ambilm.distributed.memory import GIB, RUNTIME
from ambilm.distributed.world import World
from ambilm.errors import AmbilmError, UserError
from ambilm.example import Example, pack
from ambilm.models.fast import paths
from ambilm.models.flops import Work, training_flops
from ambilm.runs.config import RunConfig
from ambilm.studies.planning import costs
from ambilm.studies.planning.memory import Layout
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine, StepResult
from ambilm.training.engine.optimizer import new_state
from rehearsal import attention, prices, regions
from rehearsal.recorder import Recorder
from rehearsal.rows import SEQ_LEN, VOCAB_SIZE, made_up_rows
from rehearsal.timeline import timeline

_MICRO_BATCHES = 3  # the first and the last of a step differ from the rest, for which the second stands


@dataclass(frozen=True)
class Estimate:
    mfu_range: list[float]
    """The MFU to expect, going by the shares of their own ceilings that published runs have reached."""
    mfu: float
    """The ceiling, at which `tokens_per_s` and all the times are given."""
    tokens_per_s: int
    peak_gib: float
    """Live tensors, without the runtime's own memory or the allocator's fragments."""
    planned_gib: float
    """`ambilm plan`'s figure, which includes `runtime_gib`."""
    runtime_gib: float
    peak_at: str
    step_s: float
    time: dict[str, float]
    """Shares of the step. `communication` is the part that nothing hides, and `idle` waits for the host."""
    per_step: dict[str, float]
    layout: dict[str, Any]
    fast_paths: str


def rehearse(config: RunConfig, layout: Layout, ranks: int, document_length: int) -> Estimate:
    """Rehearse a step. That patches torch, DeepSpeed and ambilm for good, so it works once a process."""
    try:
        return _rehearse(config, layout, ranks, document_length)
    except AmbilmError:
        raise
    except Exception as error:  # code that reads a tensor's values can fail in any way where there are none
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"These settings cannot be rehearsed. On the meta device, {place.name} in {place.filename} "
            f"raised {type(error).__name__}: {paths.first_line(error)}"
        ) from error


def _rehearse(config: RunConfig, layout: Layout, ranks: int, document_length: int) -> Estimate:
    spec = config.model_spec(VOCAB_SIZE, SEQ_LEN)
    parallel, micro_batch = layout.parallel, layout.micro_batch
    replicas = ranks // parallel.model_ranks
    share = math.ceil(config.train.global_batch / replicas)
    micro_batches = math.ceil(share / micro_batch)
    skipped = max(micro_batches - _MICRO_BATCHES, 0)
    rows = made_up_rows(config.objective, share - skipped * micro_batch, document_length)

    recorder = Recorder()
    _pretend(ranks, recorder)
    if parallel.sequence:  # Megatron makes its buffers on the "current GPU", which would be the CPU
        on_meta = partial(patch.object, torch.cuda, "current_device", lambda: torch.device("meta"))
        sys.modules[Engine.__module__].buffers_on_any_device = on_meta
    with recorder:
        engine = _MarkedEngine(
            spec,
            config.objective.terms(),
            World(0, 1, torch.device("meta")),  # of one, so that the host's collectives return at once
            parallel=parallel,
            optimizer=config.optimizer,
            global_batch=len(rows) * replicas,
            micro_batch=micro_batch,
            dtype=torch.bfloat16,
            seed=0,
            fast_paths=config.train.fast_paths,
        )
        zero.reset_state(
            engine.optimizer, lambda flat, matrices: new_state(config.optimizer, flat, 0, matrices)
        )
        for lane in engine.lanes:  # XLNet's memory, as an earlier step would have left it
            if length := config.objective.needs().memory:
                states = torch.empty(spec.config.layers, length, spec.config.width, device="meta").bfloat16()
                engine.memory[lane] = dict(enumerate(states))
        engine.step(rows, 0, 1e-4)
        start = _mark()
        engine.step(rows, 1, 1e-4)
        end = _mark()

    second, third = engine.marks[1:3] if skipped else (start, start)
    spent = {
        key: value - start.get(key, 0) + skipped * (third.get(key, 0) - second.get(key, 0))
        for key, value in end.items()
    }
    seconds = sum(spent[kind] for kind in timeline.totals)
    flops = sum(training_flops(spec, row) for row in rows) * config.train.global_batch / len(rows)
    tokens = sum(row.inputs for row in rows) * config.train.global_batch / len(rows)
    ceiling = flops / ranks / seconds / prices.PEAK_FLOPS
    return Estimate(
        mfu_range=[round(share * ceiling, 4) for share in costs.PUBLISHED_SHARES],
        mfu=round(ceiling, 4),
        tokens_per_s=round(tokens / seconds),
        peak_gib=round(recorder.peak / GIB, 2),
        planned_gib=round(layout.memory / GIB, 2),
        runtime_gib=RUNTIME["cuda"] / GIB,
        peak_at=recorder.peak_at,
        step_s=round(seconds, 4),
        time={
            kind: round(spent[kind] / seconds, 4)
            for kind in sorted(timeline.totals, key=lambda kind: -spent[kind])
        },
        per_step={key: round(spent[key], 4) for key in timeline.counts},
        layout=parallel.model_dump(exclude={"timeout"})
        | {"micro_batch": micro_batch, "micro_batches": micro_batches},
        fast_paths=paths.describe(engine.fast),
    )


class _MarkedEngine(Engine):
    """This engine notes the timeline's totals as each micro-batch starts, and sets the price of a launch.

    The host's time for a micro-batch, or for the update, is spread evenly over its launches. The first step
    counts those for the second.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.marks: list[dict[str, float]] = []
        self._starts: list[float] = []  # the count of launches as each part of this step began
        self._launches: list[float] = []  # in each part of the step before
        super().__init__(*args, **kwargs)

    def step(self, rows: Sequence[Example], done: int, lr: float) -> tuple[StepResult, float]:
        self.marks, self._starts = [], []
        timeline.launch_seconds = 0  # a real run makes its batches ahead, in another thread
        result = super().step(rows, done, lr)
        edges = [*self._starts, timeline.counts["launches"]]
        self._launches = [end - start for start, end in pairwise(edges)]
        return result

    def _forward(self, hidden: Tensor) -> Tensor:
        self.marks.append(_mark())
        spec, work = self.model.spec, Work().add(pack(list(self._batch_queue[0].rows.values())))
        logits = work.targets["token"] * spec.vocab_size / self.mesh.placement.tensor_size
        self._begin_part(costs.host_micro_batch(spec.config.layers, logits, self.model.recompute))
        return super()._forward(hidden)

    def _result(self, normalisers: Mapping[str, float]) -> StepResult:
        self._begin_part(costs.host_update())
        return super()._result(normalisers)

    def _begin_part(self, host_seconds: float) -> None:
        if self._launches:
            timeline.launch_seconds = max(host_seconds / self._launches[len(self._starts)], prices.LAUNCH)
        self._starts.append(timeline.counts["launches"])


def _mark() -> dict[str, float]:
    return {**timeline.totals, **timeline.counts}


def _pretend(ranks: int, recorder: Recorder) -> None:
    """Make the meta device pass for a GPU, and this process for the first of `ranks`."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    FakeWork.wait = lambda work, *_: recorder.waited(work)
    accelerator = zero.deepspeed.get_accelerator()
    accelerator.device_name = accelerator.current_device_name = lambda *_: "meta"
    accelerator.available_memory = lambda *_: 2**50
    # Some operators lose their gradient when compiled on this device, which would hide part of the step.
    warnings.filterwarnings("error", ".*an autograd kernel was not registered")
    paths._failure = lambda _: None  # there are no values for a probe to compare
    for name, module in list(sys.modules.items()):
        for table in vars(module).values() if name.startswith("ambilm.") else ():  # those by device type
            if isinstance(table, dict) and "cuda" in table:
                table["meta"] = table["cuda"]
            elif isinstance(table, set) and "cuda" in table:
                table.add("meta")
    attention.install()
    regions.install(recorder)

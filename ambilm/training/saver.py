"""Saving a run's checkpoints, in the background where the host has the memory for it.

In the background a save has three stages, and training waits only for the first:

1. The ranks gather the state, and each copies its share into host memory.
2. A thread on each rank writes that share.
3. Once all have finished, rank 0's thread commits the checkpoint, and only then prunes older ones.

The threads call no collective, since those must come in the same order on every rank. The loop asks after
each step whether any rank is `busy`, and calls `advance` if none is.
"""

import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ambilm.io.units import in_bytes
from ambilm.models.config import FastSetting
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import PLAIN, FastPath, verified
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.processes.host_memory import available_memory
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.state import Draft, gather_files, save_checkpoint, written_sizes

# Of the host's free memory. The rest is for what comes after the check: the loader's workers, the compiler,
# XLNet's memory, and the pages of the files being written.
_STAGING_SHARE = 0.5


class Saver:
    """Every rank must make the same calls, except `busy` and `close`."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, setting: FastSetting) -> None:
        self._engine, self._tokenizer, world = engine, tokenizer, engine.world
        self.fast = PLAIN
        if Job(engine.model.spec, world.device, torch.float32, setting, training=True).tuned_for_gpu:
            probe = partial(_check_staging, _staged_on_this_host(engine), world.device)
            self.fast = verified({FastPath.BACKGROUND_CHECKPOINTS: probe}, world.gather, world.rank)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._work: list[Future[None]] = []
        """What this rank's thread has been given in the current stage."""
        self._next_stage: Callable[[], None] | None = None

    def save(self, path: Path, record: CheckpointRecord, then: Callable[[], None]) -> None:
        """Save the engine's state as it is now. Rank 0 calls `then` once the checkpoint is whole."""
        engine = self._engine
        if not self.fast:
            save_checkpoint(engine, path, self._tokenizer, record)
            engine.world.on_rank0(then)
            return
        self.wait()
        draft = Draft(engine, path, self._tokenizer, record)
        self._work = [self._thread.submit(draft.write, *file) for file in gather_files(engine, True, _stage)]
        self._next_stage = partial(self._commit, draft, then)

    def busy(self) -> bool:
        """Whether this rank's thread is still at work."""
        return not all(each.done() for each in self._work)

    def advance(self) -> None:
        """Finish the current stage of a save and start the next. A failed write is raised on every rank."""
        work, stage, self._work, self._next_stage = self._work, self._next_stage, [], None
        for each in work:
            each.result()
        if stage:
            stage()

    def wait(self) -> None:
        """Until the last checkpoint is committed."""
        while self._next_stage:
            self.advance()

    def close(self) -> None:
        """Abandon any save after its current file, so that nothing writes to a folder that is unlocked."""
        self._thread.shutdown(cancel_futures=True)

    def _commit(self, draft: Draft, then: Callable[[], None]) -> None:
        draft.collect()
        if self._engine.world.is_main:
            self._work = [self._thread.submit(lambda: then() if draft.commit() else None)]
        self._next_stage = draft.fail_if_any_rank_did


def _stage(tensor: Tensor) -> Tensor:
    """A copy on the host. A GPU fills pinned memory several times faster, and torch reuses it next time."""
    try:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    except RuntimeError:  # the system will pin no more
        staged = torch.empty(tensor.shape, dtype=tensor.dtype)
    return staged.copy_(tensor)  # blocking, so the thread never reads a copy that is still on its way


def _staged_on_this_host(engine: Engine) -> int:
    """The bytes that the ranks of this host stage together."""
    sizes, host = written_sizes(engine), socket.gethostname()
    if engine.world.device.type == "cuda":  # torch rounds each pinned allocation up to a power of two
        sizes = [1 << (size - 1).bit_length() for size in sizes]
    return sum(size for where, size in engine.world.gather((host, sum(sizes))) if where == host)


def _check_staging(needed: int, device: torch.device) -> None:
    if needed > _STAGING_SHARE * (free := available_memory()):
        raise MemoryError(
            f"{socket.gethostname()} would hold {in_bytes(needed)} of a checkpoint, and may use only "
            f"{_STAGING_SHARE:.0%} of its {in_bytes(free)} of free memory"
        )
    sample = torch.arange(2.0**12, device=device).view(64, 64).T
    if not _stage(sample).equal(sample.cpu()):
        raise ArithmeticError("a tensor changed on its way to the host")

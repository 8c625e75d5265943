"""Long-lived processes for the CUDA tests. None can be forked, and each start takes many seconds."""

import gc
import multiprocessing
import os
import socket
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ambilm.models.attention import flex
from ambilm.models.fast import regions
from tests.models.attention import kernels

SHORT_PROBES = {"cuda": 256}  # rows: the CPU computes all that a probe does


@contextmanager
def regions_as_written():
    """Run each region uncompiled, and FlexAttention from its tables by its definition."""
    with (
        patch.object(regions.Region, "_compiled", property(lambda region: region.function)),
        patch.object(flex, "flex_attention", kernels.flex_attention),
        patch.dict(regions.PROBE_ROWS, SHORT_PROBES),
    ):
        yield


@contextmanager
def process(**variables):
    """Yield an executor of one new process, which has these variables as well."""
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _settle)
    with patch.dict(os.environ, variables):
        pid = executor.submit(os.getpid)  # the first task starts it
    [child] = executor._processes.values()
    try:
        yield executor
    finally:
        pid.cancel()
        child.kill()  # it may be waiting in a collective for a rank that has failed
        executor.shutdown(cancel_futures=True)


def without_gpus():
    return process(CUDA_VISIBLE_DEVICES="", LD_PRELOAD="")


class TwoRanks:
    """Two ranks with a simulated GPU each, which stay for the next job unless one of them fails."""

    def __init__(self):
        self._stack, self._ranks = ExitStack(), []

    def run(self, work, *arguments, compiled=False):
        if not self._ranks:
            self._start()
        futures = [rank.submit(_on_rank, compiled, work, *arguments) for rank in self._ranks]
        finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for future in finished:
            if future.exception():
                self.close()
                raise future.exception()
        return [future.result() for future in futures]

    def close(self):
        self._stack.close()
        self._ranks = []

    def _start(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for rank in ("0", "1"):
            started = process(**job, RANK=rank, LOCAL_RANK=rank, CUDA_VISIBLE_DEVICES="0,1")
            self._ranks.append(self._stack.enter_context(started))


def _settle():
    import ambilm.training.rank  # noqa: F401

    gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts


def _on_rank(compiled, work, *arguments):
    with patch.dict(regions.PROBE_ROWS, SHORT_PROBES) if compiled else regions_as_written():
        return work(*arguments)

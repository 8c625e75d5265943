"""torch's `DataLoader` with worker processes, set up so that they fail and end cleanly.

This is the one module that uses private names of DataLoader's iterator, which has no public way to list its
workers or to stop them. The tests of a killed worker and of closing fail if those names move.
"""

import gc
import io
import os
import pickle
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ambilm.errors import AmbilmError, UserError
from ambilm.processes.children import NOT_IMPORTABLE, FreshContext, environment


def from_workers(pipelines: Sequence[Iterable[Any]], prefetch: int) -> Generator[Any, None, None]:
    """An item of each pipeline in rotation. Each runs in its own worker, up to `prefetch` items ahead."""
    loader = _DataLoader(
        _OnePerWorker(pipelines),
        batch_size=None,
        num_workers=len(pipelines),
        collate_fn=_pickled,
        prefetch_factor=prefetch,
        multiprocessing_context=FreshContext(),
        generator=torch.Generator(),  # or it would draw a seed from torch's global one
    )
    with environment(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
        items: Any = iter(loader)
    waiting = False

    def check_workers(*_: object) -> None:
        for code in (worker.exitcode for worker in items._workers if waiting):
            if code:
                cause = " It may have run out of memory." if code == -signal.SIGKILL else ""
                raise AmbilmError(f"A loader worker ended early, with exit code {code}.{cause}") from None

    # A worker that dies while it sends leaves `next` waiting for the rest, and only a signal interrupts that.
    # torch's own handler of SIGCHLD would raise wherever the trainer is, even in the middle of a save.
    on_main_thread = threading.current_thread() is threading.main_thread()
    torchs_handler = signal.signal(signal.SIGCHLD, check_workers) if on_main_thread else None
    try:
        while True:
            waiting = True
            check_workers()
            try:
                item = pickle.loads(next(items))
            except StopIteration:
                return
            except RuntimeError:  # which is what DataLoader makes of any error, once a worker is dead
                check_workers()
                raise
            waiting = False
            if isinstance(item, AmbilmError):
                raise item
            yield item
    finally:
        waiting = False
        items._shutdown_workers()
        if on_main_thread:
            signal.signal(signal.SIGCHLD, torchs_handler)


class _DataLoader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """torch warns of more workers than cores, but ours also wait for storage, and the user chose them."""


class _OnePerWorker(IterableDataset[Any]):
    """Worker i runs pipeline i. It sends an `AmbilmError` as an item, since DataLoader would put a traceback
    into the message of one that is raised."""

    def __init__(self, pipelines: Sequence[Iterable[Any]]) -> None:
        self.pipelines = pipelines

    def __getstate__(self) -> bytes:
        return pickle.dumps(self.pipelines)

    def __setstate__(self, state: bytes) -> None:
        self.pickled = state  # loaded in `__iter__`, from where a failed import can be reported

    def __iter__(self) -> Iterator[Any]:
        os.dup2(2, 1)  # what an objective prints must stay out of the trainer's `--json`
        worker = get_worker_info()
        assert worker
        try:
            try:
                pipeline = pickle.loads(self.pickled)[worker.id]
            except (AttributeError, ImportError) as error:
                raise UserError(NOT_IMPORTABLE.format(error)) from None
            gc.freeze()  # or every full collection would walk all that torch's import made
            yield from pipeline
        except AmbilmError as error:
            yield error


def _pickled(item: object) -> bytes:
    """Takes the place of DataLoader's collation, which would turn arrays into tensors in shared memory."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {np.ndarray: _reduce_array}
    pickler.dump(item)
    return buffer.getvalue()


def _reduce_array(array: np.ndarray) -> Any:
    """Sending a batch costs as much as masking it, so int64 arrays travel as uint16 where that is exact."""
    bits = np.bitwise_or.reduce(array, None) if array.dtype == np.int64 else -1  # negative if any value is
    if bits == 0:
        return np.zeros, (array.shape, array.dtype)
    if 0 < bits < 1 << 16:
        return _from_uint16, (array.shape, array.astype(np.uint16).tobytes())
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array.ravel().data))


def _from_uint16(shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.ndarray(shape, np.uint16, data).astype(np.int64)

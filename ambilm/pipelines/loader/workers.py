"""Generators that run in processes of their own.

`multiprocessing` would either fork a parent that holds CUDA and threads, or import its `__main__` again,
and torch with it. A worker here is a plain `python -m`, which reads its job from standard input and
answers on standard output. Only these two pipes carry pickles, and both ends are ours.
"""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import IO, Any, TypeVar

import numpy as np

from ambilm.errors import AmbilmError, UserError

T = TypeVar("T")

# SLURM and terminals signal whole groups, and the trainer needs its data until it has saved.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_NOT_IMPORTABLE = (
    "Loader workers cannot import the objective ({}). Define it at the top level of a module other than "
    "the script that you run, or use 0 workers."
)


def in_lockstep(jobs: Sequence[Callable[[], Iterable[T]]], prefetch: int) -> Generator[list[T], None, None]:
    """The next item of every job, each of which runs in a worker, up to `prefetch` items ahead."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(job, prefetch))) for job in jobs]
        while (items := [worker.take() for worker in workers])[0] is not None:
            yield items


def write_reply(item: object, file: IO[bytes]) -> None:
    """Pickle `item`, in half the time that numpy's own way takes over a batch's many small arrays."""
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {np.ndarray: _reduce_array}
    pickler.dump(item)
    file.flush()


def _reduce_array(array: np.ndarray) -> Any:
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array.ravel().data))


class _Worker:
    def __init__(self, job: Callable[[], Iterable[Any]], prefetch: int) -> None:
        try:
            request = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError) as error:
            raise UserError(_NOT_IMPORTABLE.format(error)) from None
        path = os.pathsep.join(entry or os.curdir for entry in sys.path)
        environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # The child inherits the mask, so it is safe even before it can ignore the signals itself.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        self._room = threading.Semaphore(prefetch)
        self._ready: SimpleQueue[Any] = SimpleQueue()
        self._closed = False
        threading.Thread(target=self._relay, args=(request,), daemon=True).start()

    def take(self) -> Any:
        """The job's next item, or None after its last."""
        item = self._ready.get()
        self._room.release()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.wait()
        self._room.release()

    def _relay(self, request: bytes) -> None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            with requests, replies:
                requests.write(request)
                requests.flush()
                while self._room.acquire() and not self._closed:
                    self._ready.put(pickle.load(replies))
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self._process.wait()
            cause = " It may have run out of memory." if code == -signal.SIGKILL else ""
            self._ready.put(AmbilmError(f"A loader worker ended early, with exit code {code}.{cause}"))
        except Exception as error:
            self._ready.put(error)


def _serve(parent: int) -> None:
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an objective prints must not land among the replies.

    def send(item: object) -> None:
        try:
            write_reply(item, replies)
        except BrokenPipeError:
            os._exit(0)

    try:
        try:
            job = pickle.load(sys.stdin.buffer)
        except (AttributeError, ImportError) as error:
            raise UserError(_NOT_IMPORTABLE.format(error)) from None
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
        for item in job():
            send(item)
        send(None)
    except AmbilmError as error:
        send(error)
    except Exception:
        send(RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}"))


def _die_with(parent: int) -> None:
    """Standard input closes with the parent, unless it has forked a child that keeps the pipe open."""
    while os.getppid() == parent and not select.select([0], [], [], 1.0)[0]:
        pass
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

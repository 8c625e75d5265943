"""An ordered map over worker processes that reads its input only a little ahead."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from ambilm.errors import UserError
from ambilm.processes.children import follow_parent

Task = TypeVar("Task")
Result = TypeVar("Result")

_work: Callable[[Any], Any]
"""In a worker: the function to apply, inherited once instead of pickled with each task."""


def map_in_order(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """`map(work, tasks)` on up to `workers` processes. `Executor.map` would read all of `tasks` at once.

    Workers are forked, so they share `work` without copying it, and scripts need no `__main__` guard.
    """
    tasks = iter(tasks)
    first = list(islice(tasks, workers))
    if len(first) < 2:
        yield from map(work, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (work,))
    pending: deque[Future[Result]] = deque()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, most likely for lack of memory. Run the command again with fewer "
            "--workers: it will resume."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the library's threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    follow_parent()


def _run(task: Any) -> Any:
    return _work(task)

"""Child processes. They are `multiprocessing`'s, and end when their parent does.

A `FreshProcess` is a new interpreter: ranks and loader workers are these, since their
parent may hold CUDA or threads, which a fork does not survive. A parent that holds neither forks instead, so
that its children share what it has loaded, and each of those calls `follow_parent`.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any, TypeVar

from ambilm.errors import AmbilmError, Interrupted, UserError, from_os_error
from ambilm.processes.signals import STOP_SIGNALS, on_stop_signals

T = TypeVar("T")

_SECONDS_TO_END = 5.0  # after one child fails, how long the others get to end by themselves
_PR_SET_PDEATHSIG = 1
NOT_IMPORTABLE = (
    "Other processes cannot import your class ({}). Define it at the top level of a module other than the "
    "script that you run."
)


def usable_cores() -> int:
    """The cores that this process may run on, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def follow_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this child the signal `number` when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():
        os.kill(os.getpid(), number)


class FreshProcess(SpawnProcess):
    """A spawned process that does not run the user's script again, which so needs no `__main__` guard.

    It starts with the stop signals blocked, and they stay so unless its target unblocks them. SLURM and
    terminals signal whole groups, and a trainer needs its loader workers until it has saved.
    """

    def start(self) -> None:
        script, parent = sys.modules["__main__"], multiprocessing.current_process()
        is_daemon = parent.daemon
        try:
            sys.modules["__main__"] = ModuleType("__main__")
            parent.daemon = False  # as in a user's `Pool`. Its ban on children is for those that outlive it.
            with _stop_signals_blocked():
                super().start()
        except (pickle.PicklingError, AttributeError) as error:
            raise UserError(NOT_IMPORTABLE.format(error)) from None
        finally:
            sys.modules["__main__"], parent.daemon = script, is_daemon

    def run(self) -> None:
        follow_parent()
        super().run()

    def terminate(self) -> None:
        self.kill()  # SIGTERM may be blocked


class FreshContext(SpawnContext):
    """For a library that starts its own workers."""

    Process = FreshProcess

    def __init__(self) -> None:
        with _stop_signals_blocked():
            pass  # the library's first queue would start the resource tracker with SIGUSR1 unblocked


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals in this thread, so that children started within begin with them blocked.

    One such child is multiprocessing's resource tracker, which SIGUSR1 would kill.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()  # its first call unblocks two of the three
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set variables for the children that start within. numpy and torch read theirs as they are imported."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def call_in_children(calls: Mapping[str, Callable[[], T]], threads: int | None = None) -> dict[str, T]:
    """Run each call in a fresh process of the given name, passing stop signals on, and return the results.

    If any fails, the others are ended and the error that came first is raised here. `threads` is each child's
    OMP_NUM_THREADS, unless the user has set that.
    """
    children: dict[Connection[Any, Any], FreshProcess] = {}
    limit = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))} if threads else {}

    def forward(number: int) -> None:
        for child in children.values():
            if child.pid and child.is_alive():
                os.kill(child.pid, number)

    with on_stop_signals(forward), environment(**limit):
        try:
            for name, call in calls.items():
                ours, theirs = multiprocessing.Pipe(duplex=False)
                with theirs:
                    (child := FreshProcess(target=_answer, args=(call, theirs), name=name)).start()
                children[ours] = child
            return _results(children)
        finally:
            for child in children.values():
                child.kill()
                child.join()


def _answer(call: Callable[[], object], pipe: "Connection[Any, Any]") -> None:
    """In a child: send the parent the call's result, or its error."""
    os.setsid()  # or a terminal's Ctrl-C would arrive twice: directly, and from the parent
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        outcome = call()
    except AmbilmError as error:
        error.told, outcome = False, error  # the parent prints it
    except (Exception, KeyboardInterrupt) as error:
        if not (outcome := from_os_error(error)):
            traceback.print_exc()
            outcome = AmbilmError(f"{multiprocessing.current_process().name} failed: {error!r}")
    sys.stdout.flush()
    pipe.send(outcome)


def _results(children: Mapping["Connection[Any, Any]", FreshProcess]) -> dict[str, Any]:
    waiting, deadline = dict(children), None
    results: dict[str, Any] = {}
    failures: list[AmbilmError] = []
    while waiting and (ready := wait(list(waiting), deadline and max(deadline - time.monotonic(), 0))):
        for pipe in filter(ready.__contains__, children):
            child = waiting.pop(pipe)
            try:
                results[child.name] = outcome = pipe.recv()
            except EOFError:
                # A child that died is the cause, and the errors of the others are only its echo.
                failures.insert(0, _without_answer(child))
            else:
                if isinstance(outcome, AmbilmError):
                    failures.append(outcome)
        if deadline is None and not all(isinstance(each, Interrupted) for each in failures):
            deadline = time.monotonic() + _SECONDS_TO_END
    for child in () if waiting else children.values():
        child.join(_SECONDS_TO_END)
    if failures:
        raise min(failures, key=lambda each: isinstance(each, Interrupted))
    return results


def _without_answer(child: FreshProcess) -> AmbilmError:
    child.join()
    code = child.exitcode or 0
    if -code in STOP_SIGNALS:
        return Interrupted("Stopped. Run it again to go on.")
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
    return AmbilmError(f"{child.name} {ending}.")

"""Python processes that start warm: as forks of one server, which has imported what `preload.py` lists.

A warm process has its own arguments, environment, folder, streams, signals and exit code. Its parent is the
server, and what libraries read from the environment as they are imported is as it was when the tests began.
So start a real interpreter to test either of those, or to test what a command imports.

This module overrides private names of `subprocess` and `multiprocessing`. `test_fork_server.py` covers them.
"""

import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from unittest import mock

from tests.paths import ROOT

_FIRST_ENVIRONMENT = dict(os.environ)
_ColdPopen = subprocess.Popen


def context():
    """Return the `multiprocessing` context whose processes start warm."""
    if os.environ.get("AMBILM_TEST_GPUS"):  # importing DeepSpeed touches the GPU, which no fork survives
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(["tests.preload"])
    # The server outlives the test that first needs it, so it must not take that test's folder or variables.
    with contextlib.chdir(ROOT), mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class WarmPopen(_ColdPopen):
    """A `Popen` of `[sys.executable, "-m", module, ...]` that starts warm."""

    def __init__(self, args, *, cwd=None, env=None, start_new_session=False, **streams):
        assert args[0] == sys.executable and args[1] == "-m", args
        assert streams.keys() <= {"stdin", "stdout", "stderr", "text"}, streams
        self._settings = (os.path.abspath(cwd or "."), dict(env or os.environ), start_new_session)  # noqa: PTH100
        super().__init__(args, **streams)

    def _execute_child(self, args, *options):
        pipes = options[9:15]  # both ends for each of the three streams, with -1 for one that is inherited
        ends = (pipes[0], pipes[3], pipes[5])
        with contextlib.ExitStack() as stack:
            streams = []
            for number, end in enumerate(ends):
                streams.append(stack.enter_context(Connection(os.dup(number if end == -1 else end))))
            arguments = [str(argument) for argument in args[2:]]
            self._process = context().Process(target=_run_module, args=(arguments, streams, *self._settings))
            self._process.start()
        self.pid = self._process.pid
        self._close_pipe_fds(*pipes)

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


class _PopenWithWarmRunner(_ColdPopen):
    def __new__(cls, args, *more, **options):
        is_module = isinstance(args, list) and args[:2] == [sys.executable, "-m"]
        if is_module and args[2].startswith("ambilm.") and not more:
            return WarmPopen(args, **options)
        return super().__new__(cls)


def start_local_jobs_warm():
    """From now on, a module of ambilm that ambilm itself starts, as the runner of local jobs, starts warm."""
    subprocess.Popen = _PopenWithWarmRunner


def serve_children_too():
    """In the server: let its children ask it for warm processes, and not start servers of their own."""
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    start_local_jobs_warm()


def _run_module(arguments, streams, folder, environment, new_session):
    """In a child of the server: do what `python -m` would."""
    if new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        with stream:
            os.dup2(stream.fileno(), number)
    # The server's own stream objects remember what they were opened on, such as whether it could seek.
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False, errors="backslashreplace")
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    # A new program has no parent for `follow_parent` to check, and no resource tracker yet.
    multiprocessing.process._parent_process = None
    resource_tracker._resource_tracker.__init__()
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)

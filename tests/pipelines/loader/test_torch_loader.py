"""DataLoader's workers: what reaches the trainer, and how they fail and end."""

import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from itertools import count
from types import ModuleType

import numpy as np
import psutil
import pytest

from ambilm.errors import AmbilmError, UserError
from ambilm.pipelines.loader.torch_loader import from_workers


class Pids:
    def __iter__(self):
        print("Not for standard output.", flush=True)
        for _ in count():
            yield os.getpid(), bytes(200_000)  # More than a pipe holds, so the worker waits in mid-send.


class Failing:
    def __init__(self, error):
        self.error = error

    def __iter__(self):
        yield 1
        raise self.error


def test_pipelines_take_turns_and_end_without_a_warning_about_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with warnings.catch_warnings(action="error"):
        assert list(from_workers([range(3), range(10, 13)], 1)) == [0, 10, 1, 11, 2, 12]


def test_arrays_arrive_as_they_were_and_not_as_tensors():
    values = [[], [0, 0], [0, 65_535], [65_536, 1], [-1, 5], [2**40], [[1, 2], [3, 4]]]
    arrays = [np.array(each, np.int64) for each in values]
    arrays += [arrays[-1].T, np.arange(9)[::-2], np.zeros((0, 2), np.int64), np.array([0.5, 0], np.float32)]
    (received,) = from_workers([[arrays]], 1)
    for found, sent in zip(received, arrays, strict=True):
        assert type(found) is np.ndarray and found.flags.writeable
        np.testing.assert_array_equal(found, sent, strict=True)


def test_a_worker_outlives_signals_holds_no_lock_prints_aside_and_ends_on_close(tmp_path, capfd):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        items = from_workers([Pids()], 1)
        pid = next(items)[0]
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(pid, number)
    assert [next(items)[0] for _ in range(8)] == [pid] * 8
    items.close()
    assert not psutil.pid_exists(pid)
    assert capfd.readouterr() == ("", "Not for standard output.\n")


@pytest.mark.parametrize("while_waiting", [False, True])
def test_a_worker_killed_in_mid_send_is_reported_when_its_rows_are_needed(while_waiting):
    items = from_workers([Pids()], 2)
    worker = psutil.Process(next(items)[0])
    time.sleep(0.5)
    if while_waiting:
        worker.suspend()
        killer = subprocess.Popen(["sh", "-c", f"sleep 1; kill -9 {worker.pid}"])
    else:
        worker.kill()
        time.sleep(0.5)  # The trainer may be saving now, so nothing is raised here.
    with pytest.raises(AmbilmError, match=r"exit code -9\. It may have run out of memory"):
        list(items)
    assert not while_waiting or killer.wait() == 0


def test_a_bug_comes_back_with_its_traceback_at_its_step():
    items = from_workers([Failing(KeyError("a bug"))], 2)
    assert next(items) == 1
    with pytest.raises(KeyError, match=r"(?s)in __iter__.*KeyError: 'a bug'"):
        next(items)
    assert not multiprocessing.active_children()


def test_a_users_mistake_comes_back_as_it_was_raised():
    items = from_workers([Failing(UserError("One line."))], 2)
    assert next(items) == 1
    with pytest.raises(UserError, match=r"\AOne line\.\Z"):
        next(items)


def test_what_a_worker_cannot_import_is_explained(monkeypatch, capfd):
    only_here = ModuleType("only_here")
    only_here.Items = type("Items", (), {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", only_here)
    for pipeline in (lambda: [1], only_here.Items()):
        with pytest.raises(UserError, match="top level of a module"):
            next(from_workers([pipeline], 1))
    assert "Traceback" not in capfd.readouterr().err


def two_items():
    return list(from_workers([range(2)], 1))


def test_a_process_of_a_users_pool_can_have_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(two_items).get(120) == [0, 1]


def test_a_busy_worker_dies_with_a_killed_parent_and_never_runs_its_script(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        "import sys, time\n"
        "from ambilm.pipelines.loader.torch_loader import from_workers\n"
        "print('script', file=sys.stderr, flush=True)\n"
        "items = from_workers([enumerate(map(time.sleep, [0, 600]))], 2)\n"
        "print(next(items), flush=True)\n"
        "time.sleep(600)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"(0, None)\n"
            children = [child.cmdline() for child in psutil.Process(parent.pid).children()]
            assert sum("--multiprocessing-fork" in command for command in children) == 1
        finally:
            parent.kill()
        # The worker shares this pipe, so it closes only once both have gone.
        messages = parent.communicate(timeout=60)[1].decode().splitlines()
    # After a SIGKILL, multiprocessing says that it has removed the queues' semaphores.
    assert [line for line in messages if "resource_tracker" not in line] == ["script"]

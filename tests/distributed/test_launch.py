"""Ranks that `nproc` starts. None of these imports torch."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from ambilm.distributed.launch import launch
from ambilm.errors import AmbilmError, Interrupted, UserError


def place():
    return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]


def last_rank_does(action):
    """The others wait, as they would in a collective."""
    if os.environ["RANK"] == "1":
        action()
    time.sleep(60)


def refuse():
    raise UserError("No such thing.")


def test_the_result_is_that_of_rank_0_and_the_environment_is_left_alone(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    before = dict(os.environ)
    assert launch(place, 3) == ["0", "0", "3"]
    assert int(launch(partial(os.getenv, "OMP_NUM_THREADS"), 2)) == max(len(os.sched_getaffinity(0)) // 2, 1)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (refuse, UserError, "No such thing"),
        (partial(divmod, 1, 0), AmbilmError, "rank 1 failed: ZeroDivisionError"),
        (partial(signal.raise_signal, signal.SIGKILL), AmbilmError, "rank 1 was killed by SIGKILL"),
    ],
)
def test_one_ranks_failure_ends_all_and_reaches_the_caller(action, kind, message, monkeypatch):
    monkeypatch.setattr("ambilm.processes.children._SECONDS_TO_END", 0.2)
    with pytest.raises(AmbilmError, match=message) as raised:
        launch(partial(last_rank_does, action), 2)
    assert type(raised.value) is kind and not raised.value.told


def test_a_stop_signal_counts_as_an_interruption():
    with pytest.raises(Interrupted):
        launch(partial(signal.raise_signal, signal.SIGTERM), 2)


def test_work_that_ranks_cannot_import_is_refused():
    with pytest.raises(UserError, match="top level of a module"):
        launch(lambda: None, 2)


def test_a_script_needs_no_main_guard_and_its_ranks_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import functools, os, time\n"
        "from ambilm.distributed.launch import launch\n"
        "print(launch(functools.partial(os.getenv, 'WORLD_SIZE'), 2), flush=True)\n"
        "launch(functools.partial(exec, 'import time; print(flush=True); time.sleep(60)'), 2)\n"
    )
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as script:
        assert [script.stdout.readline() for _ in range(3)] == [b"2\n", b"\n", b"\n"]
        children = psutil.Process(script.pid).children()
        script.kill()
    _, left = psutil.wait_procs(children, timeout=5)
    assert len(children) >= 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in left)

import fcntl
import os
import signal
import subprocess
import sys
from functools import partial
from itertools import count

import psutil
import pytest

from ambilm.errors import AmbilmError, UserError
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.workers import in_lockstep


def pids():
    print("Not a reply.")
    for _ in count():
        yield os.getpid(), bytes(200_000)  # More than a pipe holds, so the worker is never far ahead.


def fail():
    yield 1
    raise KeyError("a bug")


def imports(location):
    from ambilm.objectives import objective_from
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.pipelines.loader.loader import Loader

    settings = {"seed": 0, "global_batch": 1, "total_steps": 1, "lanes": range(1)}
    list(Loader(CorpusMix([(Corpus.open(location), 1)]), objective_from("unilm"), **settings).steps(0))
    yield set(sys.modules)


def test_jobs_advance_together_and_end():
    assert list(in_lockstep([partial(range, 3), partial(range, 10, 13)], 1)) == [[0, 10], [1, 11], [2, 12]]


def test_a_worker_outlives_signals_holds_no_lock_and_ends_on_close(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        items = in_lockstep([pids], 1)
        pid = next(items)[0][0]
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(pid, number)
    assert [next(items)[0][0] for _ in range(8)] == [pid] * 8
    items.close()
    assert not psutil.pid_exists(pid)


def test_a_killed_worker_is_reported():
    items = in_lockstep([pids], 1)
    os.kill(next(items)[0][0], signal.SIGKILL)
    with pytest.raises(AmbilmError, match="exit code -9"):
        list(items)


def test_a_bug_comes_back_with_its_traceback_at_its_step():
    items = in_lockstep([fail], 2)
    assert next(items) == [1]
    with pytest.raises(RuntimeError, match=r"(?s)in fail.*KeyError: 'a bug'"):
        next(items)


def test_what_a_worker_cannot_import_is_explained():
    with pytest.raises(UserError, match="top level of a module"):
        next(in_lockstep([lambda: [1]], 1))


def test_workers_import_no_torch(tmp_path):
    from tests.corpora import make_corpus

    ((modules,),) = in_lockstep([partial(imports, make_corpus(tmp_path, documents=20))], 1)
    assert "ambilm.pipelines.loader.loader" in modules and not modules & {
        "torch",
        "transformers",
        "tokenizers",
    }


def test_a_busy_worker_dies_with_a_killed_parent_and_never_runs_its_script(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        "import sys, time, functools\n"
        "from ambilm.pipelines.loader.workers import in_lockstep\n"
        "print('script', file=sys.stderr, flush=True)\n"
        "job = functools.partial(enumerate, map(time.sleep, [0, 600]))\n"
        "items = in_lockstep([job], 1)\n"
        "print(next(items), flush=True)\n"
        "time.sleep(600)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"[(0, None)]\n"
            assert len(psutil.Process(parent.pid).children()) == 1
        finally:
            parent.kill()
        # The worker shares this pipe, so it closes only once both have gone.
        assert parent.communicate(timeout=60)[1] == b"script\n"

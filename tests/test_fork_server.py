"""A process that starts warm behaves as a real interpreter does."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests import mlflow_database
from tests.fork_server import WarmPopen

PROGRAM = """
import os, sys, time
print(sys.argv[1:], os.getcwd(), os.environ["GREETING"], os.getsid(0) == os.getpid(), input(), flush=True)
print("tests.preload" in sys.modules, file=sys.stderr, flush=True)  # the server ignores a failed import
time.sleep(float(sys.argv[1]))
sys.exit(3)
"""


def start(popen, folder, seconds):
    (folder / "program.py").write_text(PROGRAM)
    return popen(
        [sys.executable, "-m", "program", str(seconds)],
        cwd=folder,
        env=os.environ | {"GREETING": "hello"},
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_only_the_imports_differ_from_a_cold_start(tmp_path):
    with start(subprocess.Popen, tmp_path, 0) as cold, start(WarmPopen, tmp_path, 0) as warm:
        expected = f"['0'] {tmp_path} hello True typed\n"
        assert cold.communicate("typed\n") == (expected, "False\n")
        assert warm.communicate("typed\n") == (expected, "True\n")
    assert cold.returncode == warm.returncode == 3


def test_a_signal_ends_a_warm_process(tmp_path):
    with start(WarmPopen, tmp_path, 600) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_copied_database_has_the_schema_that_mlflow_makes(tmp_path):
    from sqlalchemy import create_engine

    def schema(name, initialize):
        initialize(create_engine(f"sqlite:///{tmp_path / name}"))
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            names = connection.execute("SELECT type, name FROM sqlite_master").fetchall()
            return sorted(names), connection.execute("SELECT * FROM alembic_version").fetchall()

    assert schema("copied.db", mlflow_database._copy) == schema("made.db", mlflow_database._migrate)

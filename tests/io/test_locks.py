import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

from ambilm.errors import UserError
from ambilm.io.locks import holder, locked

HOLD = """
import sys, pathlib
from ambilm.io.locks import locked
with locked(pathlib.Path(sys.argv[1]), ""):
    print(flush=True)
    input()
"""


def test_a_lock_names_its_holder_and_ends_with_it(tmp_path):
    lock = tmp_path / "lock"
    assert holder(lock) is None
    with subprocess.Popen([sys.executable, "-c", HOLD, lock], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert holder(lock) == (socket.gethostname(), process.pid)
        with (
            pytest.raises(UserError, match=f"Taken by process {process.pid} on"),
            locked(lock, "Taken by {holder}", wait=0),
        ):
            pass
        process.kill()
    assert holder(lock) is None
    with locked(lock, "", wait=0):
        assert holder(lock).pid == os.getpid()


def test_a_filesystem_without_locks_is_refused(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(UserError, match="filesystem without locks"), locked(tmp_path / "lock", "", wait=0):
        pytest.fail("the work began without a lock")
    assert holder(tmp_path / "lock") is None

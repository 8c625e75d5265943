"""The `ambilm` command in its own process, started warm. `fork_server.py` says what that changes."""

import subprocess
import sys

from tests.fork_server import WarmPopen

AMBILM = (sys.executable, "-m", "ambilm")
"""The command for `subprocess`, which starts it cold."""


def start_command(*arguments, **options):
    """Start the command, with the `options` of `Popen`."""
    return WarmPopen([*AMBILM, *map(str, arguments)], **options)


def command(*arguments, code=0, cwd=None, env=None):
    """Run the command to its end, and check its exit code unless `code` is None.

    With an `env` it starts cold, since libraries read their variables as they are imported.
    """
    start = subprocess.Popen if env else WarmPopen
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start([*AMBILM, *map(str, arguments)], cwd=cwd, env=env, **pipes) as process:
        try:
            out, err = process.communicate()
        finally:
            process.kill()  # if the test has timed out
    assert code in (None, process.returncode), out + err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)

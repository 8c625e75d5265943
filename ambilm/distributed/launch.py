"""Starting the ranks of a job on one machine, and recognising those that torchrun or srun started."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from ambilm.errors import Interrupted, UserError
from ambilm.io.progress import say
from ambilm.processes.pool import usable_cores
from ambilm.processes.signals import on_stop_signals

_SECONDS_TO_REPORT = 5.0  # after one rank fails, how long the others get to end by themselves
_PR_SET_PDEATHSIG = 1


def launcher_variables() -> dict[str, str]:
    """This process's place in its job, under torchrun's names."""
    env = os.environ
    # A world of one may be inherited, from a process that trained and then called sbatch.
    if "RANK" in env and (env.get("WORLD_SIZE", "1") != "1" or "TORCHELASTIC_RUN_ID" in env):
        return {
            "RANK": env["RANK"],
            "WORLD_SIZE": env["WORLD_SIZE"],
            "LOCAL_RANK": env.get("LOCAL_RANK", "0"),
        }
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, and not in the batch script itself
        port = 20_000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 10_000
        return {
            "RANK": env["SLURM_PROCID"],
            "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": env["SLURM_LOCALID"],
            "MASTER_ADDR": env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
            "MASTER_PORT": env.get("MASTER_PORT", str(port)),
        }
    return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}


def launched_ranks() -> int:
    return int(launcher_variables()["WORLD_SIZE"])


def first_host(nodes: str) -> str:
    """`gpu[07-09,12],fat1` starts with `gpu07`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def should_spawn(nproc: int) -> bool:
    """Whether this process is to start `nproc` ranks, rather than be one."""
    if nproc < 1:
        raise UserError(f"--nproc must be at least 1, not {nproc}.")
    if nproc > 1 and launched_ranks() > 1 and os.environ.get("AMBILM_SPAWNED") != str(nproc):
        raise UserError(f"The launcher has already started {launched_ranks()} ranks. Leave out --nproc.")
    return nproc > 1 and launched_ranks() == 1


def spawn(arguments: Sequence[str], nproc: int) -> int:
    """Run `ambilm ARGUMENTS` as `nproc` ranks, passing on stop signals. Return the job's exit code."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // nproc, 1))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    job = {"WORLD_SIZE": nproc, "AMBILM_SPAWNED": nproc, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:
        for process in ranks:
            process.send_signal(number)

    with on_stop_signals(forward):
        try:
            for rank in range(nproc):
                place = {
                    name: str(value) for name, value in (job | {"RANK": rank, "LOCAL_RANK": rank}).items()
                }
                command = [sys.executable, "-m", "ambilm", *arguments]
                # A session of its own keeps a terminal's Ctrl-C from reaching a rank twice.
                env = defaults | dict(os.environ) | place
                ranks.append(
                    subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=_die_with_parent)
                )
            return _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    code, deadline = 0, float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        # A rank that a signal killed is the cause, and the errors of the others are its echo.
        failed = sorted((each, rank) for rank, each in enumerate(codes) if each not in (None, 0))
        if failed and code in (0, Interrupted.exit_code):
            code, rank = failed[0]
            if code < 0:
                say(f"error: rank {rank} was killed by {signal.Signals(-code).name}.")
            if code != Interrupted.exit_code:
                deadline = time.monotonic() + _SECONDS_TO_REPORT
        if None not in codes or time.monotonic() > deadline:
            return 128 - code if code < 0 else code
        time.sleep(0.05)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

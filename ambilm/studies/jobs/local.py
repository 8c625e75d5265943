"""Runs a study's jobs on this machine: `python -m ambilm.studies.jobs.local WIDTH`, with the jobs on stdin.

Importing the training stack takes longer than a small run does. So this process imports it once, computes
nothing itself, and forks each job.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from ambilm.errors import AmbilmError, Interrupted
from ambilm.io.progress import say
from ambilm.processes.pool import usable_cores
from ambilm.processes.signals import STOP_SIGNALS, on_stop_signals
from ambilm.runs.folder import Run
from ambilm.studies.job import Job

_SHARED_IMPORTS = (
    "ambilm.cli.main",
    "ambilm.inference.model",
    "ambilm.training.rank",
    "mlflow.store.tracking.sqlalchemy_store",
)


@dataclass(frozen=True)
class LocalJob:
    job: Job
    after: Sequence[str]
    """The names of the jobs that must succeed first."""
    nproc: int


def run_locally(orders: Sequence[LocalJob], width: int) -> None:
    """Run `width` jobs at a time, in order. Those whose prerequisite fails are left out."""
    share = max(usable_cores() // (width * max(order.nproc for order in orders)), 1)
    threads = {"OMP_NUM_THREADS": str(share)} if width > 1 else {}
    rows = [
        [each.job.study, str(each.job.run.path), each.job.task, each.after, each.nproc] for each in orders
    ]
    command = [sys.executable, "-m", __name__, str(width)]
    # A session of its own, so that Ctrl-C reaches each job once.
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, env=threads | dict(os.environ), start_new_session=True
        ) as runner,
        on_stop_signals(runner.send_signal),
    ):
        runner.communicate(json.dumps(rows).encode())
    if runner.returncode == Interrupted.exit_code or -runner.returncode in STOP_SIGNALS:
        raise Interrupted("Stopped. Submit the study again to continue it.")
    if runner.returncode:
        raise AmbilmError(f"The process that runs the jobs ended with code {runner.returncode}.")


def _serve(waiting: list[LocalJob], width: int) -> LocalJob:
    """Return in each child, with its order. The parent exits when all are done."""
    running: dict[int, Job] = {}
    codes: dict[str, int] = {}
    stops: list[int] = []
    submitter = os.getppid()

    def stop(number: int) -> None:
        stops.append(number)
        for pid in running:
            os.kill(pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: stop(received))
    began, total = time.monotonic(), len(waiting)
    while running or not stops:
        ready = [order for order in waiting if all(codes.get(name) == 0 for name in order.after)]
        if ready and len(running) < width and not stops:
            waiting.remove(order := ready[0])
            elapsed = timedelta(seconds=round(time.monotonic() - began))
            say(f"{elapsed}  starting {total - len(waiting)}/{total}: {order.job.name}")
            if not (pid := os.fork()):
                return order
            running[pid] = order.job
        elif not running:
            break
        elif (ended := os.waitpid(-1, os.WNOHANG))[0] in running:
            job, code = running.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])
            if code < 0:  # an evaluation has nothing to save, so a stop simply ends it
                code = Interrupted.exit_code if -code in stops else 128 - code
            codes[job.name] = code
            job.exits_file.write_text(f"{codes[job.name]}\n")
            if code and not stops:
                say(f"{job.name} failed. See {job.log}")
        else:
            time.sleep(0.05)
            if os.getppid() != submitter and not stops:
                stop(signal.SIGTERM)
    sys.exit(Interrupted.exit_code if stops else 0)


def _become(order: LocalJob) -> NoReturn:
    """Do what `python -m` would, but for its last second of tearing down the imported modules."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    with order.job.log.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv, code = order.job.command(order.nproc), 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Exception:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C during the imports
    gc.disable()  # they make millions of objects and no garbage
    import torch

    rows = json.load(sys.stdin)
    orders = [LocalJob(Job(study, Run(Path(run)), task), *rest) for study, run, task, *rest in rows]
    if not torch.cuda.device_count():  # with a GPU these imports start CUDA, which no fork survives
        for module in _SHARED_IMPORTS:
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    _become(_serve(orders, int(sys.argv[1])))


if __name__ == "__main__":
    _main()

"""Running a study's jobs on this machine.

Importing the training stack takes longer than a small run does. So one fresh process, the runner, imports it
once, computes nothing itself, and forks each job.
"""

import gc
import importlib
import os
import runpy
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.context import ForkProcess

from ambilm.errors import Interrupted
from ambilm.io.progress import say
from ambilm.processes.children import call_in_children, follow_parent, usable_cores
from ambilm.processes.signals import STOP_SIGNALS, on_stop_signals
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
    after: Sequence[Job]
    """The jobs that must succeed first."""
    nproc: int


def run_locally(jobs: Sequence[LocalJob], width: int) -> None:
    """Run `width` jobs at a time, in order. Those whose prerequisite fails are left out."""
    share = max(usable_cores() // (width * max(each.nproc for each in jobs)), 1)
    runner = partial(_run_all, list(jobs), width)
    call_in_children({"The process that runs the jobs": runner}, threads=share if width > 1 else None)


def _run_all(waiting: list[LocalJob], width: int) -> None:
    follow_parent(signal.SIGTERM)  # if `submit` is killed, the jobs save and stop
    _import_training_stack()
    running: dict[Job, ForkProcess] = {}
    codes: dict[Job, int] = {}
    stops: list[int] = []

    def stop(number: int) -> None:
        stops.append(number)
        for process in running.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    began, total = time.monotonic(), len(waiting)
    with on_stop_signals(stop):
        while True:
            ready = [each for each in waiting if all(codes.get(job) == 0 for job in each.after)]
            if ready and len(running) < width and not stops:
                waiting.remove(first := ready[0])
                elapsed = timedelta(seconds=round(time.monotonic() - began))
                say(f"{elapsed}  starting {total - len(waiting)}/{total}: {first.job.name}")
                running[first.job] = ForkProcess(target=_run_one, args=(first,))
                running[first.job].start()
            elif running:
                ended = wait([process.sentinel for process in running.values()])
                job = next(job for job, process in running.items() if process.sentinel in ended)
                codes[job] = _exit_code(running.pop(job), stops)
                job.exits_file.write_text(f"{codes[job]}\n")
                if codes[job] and not stops:
                    say(f"{job.name} failed. See {job.log}")
            else:
                break
    if stops:
        raise Interrupted("Stopped. Submit the study again to continue it.")


def _import_training_stack() -> None:
    gc.disable()  # the imports make millions of objects and no garbage
    import torch

    if not torch.cuda.device_count():  # with a GPU these imports start CUDA, which no fork survives
        for module in _SHARED_IMPORTS:
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run_one(local: LocalJob) -> None:
    """In a fork of the runner: do what `python -m` would, with all output in the job's log."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    follow_parent(signal.SIGTERM)
    with local.job.log.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv = local.job.command(local.nproc)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _exit_code(process: ForkProcess, stops: Sequence[int]) -> int:
    """As a shell would give it, except that a job which a stop signal ended counts as interrupted."""
    process.join()
    code = process.exitcode or 0
    if -code in stops:  # an evaluation has nothing to save, so it does not catch the signal
        return Interrupted.exit_code
    return 128 - code if code < 0 else code

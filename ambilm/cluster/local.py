"""Running a study's jobs on this machine.

Importing the training stack takes longer than a small run does. So one fresh process, the runner, imports it
once, computes nothing itself, and forks each job. Jobs never share a GPU, since each sizes its batches to
fill one.
"""

import gc
import importlib
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.context import ForkProcess

from ambilm.cluster.job import JobFiles, JobId, Launch
from ambilm.errors import AmbilmError, Diverged, Interrupted, exit_on_error
from ambilm.io.progress import say
from ambilm.processes.children import follow_parent, usable_cores
from ambilm.processes.signals import STOP_SIGNALS, on_stop_signals

_SHARED_IMPORTS = (
    "ambilm.cli.main",
    "ambilm.inference.model",
    "ambilm.training.rank",
    "mlflow.store.tracking.sqlalchemy_store",
)


@dataclass(frozen=True)
class LocalJob:
    files: JobFiles
    launch: Launch
    after: Sequence[JobId]
    """The jobs that must succeed first."""


def run_locally(jobs: Sequence[LocalJob], width: int) -> None:
    """Run `width` jobs at a time, in order. One waits until its GPUs are free.

    A job whose prerequisite fails is left out.
    """
    share = max(usable_cores() // (width * max(each.launch.ranks for each in jobs)), 1)
    threads = {"OMP_NUM_THREADS": str(share)} if width > 1 else {}
    env = threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}  # plugins may lie there
    # A program, and the only child of `submit`. In its own session, or a Ctrl-C would reach it twice.
    runner = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, env=env, start_new_session=True
    )
    with runner, on_stop_signals(runner.send_signal):
        runner.communicate(pickle.dumps((list(jobs), width)))
    if runner.returncode == Interrupted.exit_code or -runner.returncode in STOP_SIGNALS:
        raise Interrupted("Stopped. Submit the study again to continue it.")
    if runner.returncode:
        raise AmbilmError(
            f"The process that runs the jobs ended with {runner.returncode}, and its jobs stop too."
        )


def _run_all(waiting: list[LocalJob], width: int) -> None:
    follow_parent(signal.SIGTERM)  # if `submit` is killed, the jobs save and stop
    _import_training_stack()
    free = _visible_gpus()
    gpu_count = len(free)
    if width > 1 and 0 < gpu_count < sum(sorted(each.launch.ranks for each in waiting)[-width:]):
        say(f"Each job gets its own GPUs. There are {gpu_count}, so fewer than {width} jobs may run at once.")
    running: dict[JobId, ForkProcess] = {}
    held: dict[JobId, list[str]] = {}
    codes: dict[JobId, int] = {}
    stops: list[int] = []

    def stop(number: int) -> None:
        stops.append(number)
        for process in running.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    began = time.monotonic()
    files = {each.files.id: each.files for each in waiting}
    with on_stop_signals(stop):
        while True:
            ready = [each for each in waiting if all(codes.get(job) == 0 for job in each.after)]
            # A job that needs more GPUs than there are gets them all, and its own error says what to do.
            ready = [each for each in ready if min(each.launch.ranks, gpu_count) <= len(free)]
            if ready and len(running) < width and not stops:
                first = ready[0]
                job, ranks = first.files.id, first.launch.ranks
                waiting.remove(first)
                elapsed = timedelta(seconds=round(time.monotonic() - began))
                say(f"{elapsed}  starting {len(files) - len(waiting)}/{len(files)}: {first.files.name}")
                held[job], free = free[:ranks], free[ranks:]
                running[job] = ForkProcess(target=_run_one, args=(first, held[job]))
                running[job].start()
            elif running:
                ended = wait([process.sentinel for process in running.values()])
                job = next(job for job, process in running.items() if process.sentinel in ended)
                codes[job] = _exit_code(running.pop(job), stops)
                free += held.pop(job)
                files[job].exits.write_text(f"{codes[job]}\n")
                if codes[job] and not stops:
                    ending = "diverged" if codes[job] == Diverged.exit_code else "failed"
                    say(f"{files[job].name} {ending}. See {files[job].log}")
            else:
                break
    if stops:
        sys.exit(Interrupted.exit_code)


def _visible_gpus() -> list[str]:
    """Name the GPUs as CUDA_VISIBLE_DEVICES would. torch counts them through NVML, and starts no CUDA."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")[:count]] if named else list(map(str, range(count)))


def _import_training_stack() -> None:
    gc.disable()  # the imports make millions of objects and no garbage
    if not _visible_gpus():  # with a GPU these imports start CUDA, which no fork survives
        for module in _SHARED_IMPORTS:
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run_one(local: LocalJob, gpus: Sequence[str]) -> None:
    """Do what `python -m` would, in a fork of the runner and with all output in the job's log."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    follow_parent(signal.SIGTERM)
    with local.files.log.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    sys.argv = list(local.launch.command)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _exit_code(process: ForkProcess, stops: Sequence[int]) -> int:
    """Give the exit code as a shell would, but count a job that a stop signal ended as interrupted."""
    process.join()
    code = process.exitcode or 0
    if -code in stops:  # an evaluation has nothing to save, so it does not catch the signal
        return Interrupted.exit_code
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with exit_on_error():
        _run_all(*pickle.load(sys.stdin.buffer))

"""Where each job of a study stands. Results on disk come first, then the queue, then how it last ended."""

import json
import os
import re
import signal
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

from ambilm.errors import Diverged, Interrupted
from ambilm.io.locks import Holder
from ambilm.io.progress import say
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import PEER_LOST, Run
from ambilm.studies.job import ATTEMPT, TRAIN, Job, Receipt, submitter
from ambilm.studies.jobs import slurm
from ambilm.studies.study import Study

State = Literal[
    "new", "waiting", "running", "done", "failed", "stopped", "blocked", "not applicable", "unknown"
]

_BROKEN = ("failed", "stopped", "blocked")

_TAIL_BYTES = 2**18
_LINES_FOR_PACE = 20
_ERROR = re.compile(
    r"^(?:\[rank\d+\]: )?(error: .*|[\w.]+(?:Error|Exception)\b.*|.*: command not found)$", re.M
)
# SLURM's state -> what slurmstepd logs for it (all there is without sacct), and what the user is told.
_KILLED = {
    "TIMEOUT": ("DUE TO TIME LIMIT", "reached the time limit. Raise `time` or `save_before` in the profile"),
    "OUT_OF_MEMORY": ("oom.kill", "ran out of the node's memory. Ask for more with a --mem directive"),
    "NODE_FAIL": ("DUE TO NODE FAILURE", "lost a node"),
    "PREEMPTED": ("DUE TO PREEMPTION", "was pre-empted, and the partition does not requeue"),
}


@dataclass(frozen=True)
class JobStatus:
    run: str
    task: str
    state: State
    detail: str | None = None
    """The first real error, why it waits, or why it does not apply."""
    step: int | None = None
    steps: int | None = None
    eta: float | None = None
    """Seconds of training left at the recent pace, without any wait in the queue."""
    slurm_id: str | None = None
    log: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")


def status(study: Study) -> list[JobStatus]:
    """One entry for each run's training, then one for each evaluation of each run."""
    receipts = {job: job.receipt() for job in (study.job(cell, task) for cell, task in study.tasks())}
    # The queue is read first: a job that ends in between has then left its result.
    try:
        queue = slurm.look_up([each.slurm_id for each in receipts.values() if each and each.slurm_id])
    except slurm.SlurmError as error:
        say(f"warning: {error}")
        queue = None
    if (holder := submitter(study.folder)) == (socket.gethostname(), os.getpid()):
        holder = None  # `submit` is asking, before it starts anything
    finished = {cell.name: _finished_tasks(cell.run) for cell in study.cells}
    found: dict[Job, JobStatus] = {}
    for cell, task in study.tasks():
        job = study.job(cell, task)
        receipt = receipts[job]
        state: State
        if detail := study.refusal(cell, task):
            state = "not applicable"
        elif task in finished[cell.name]:
            state, detail = "done", None
        else:
            state, detail = _state_of_submission(job, receipt, queue, holder)
        broken = [found[each].run for each in study.prerequisites(cell, task) if found[each].state in _BROKEN]
        if broken and state in ("new", "waiting", "stopped"):
            state, detail = "blocked", f"needs {broken[0]}"
        log = str(job.log) if job.log.is_file() else None
        slurm_id = receipt.slurm_id if receipt else None
        entry = JobStatus(cell.name, task, state, detail, slurm_id=slurm_id, log=log)
        found[job] = _with_progress(entry, cell.run) if task == TRAIN and cell.run.exists() else entry
    return list(found.values())


def in_queue(jobs: Iterable[Job]) -> dict[Job, str]:
    """The ids of those jobs that SLURM has yet to end."""
    ids = {job: receipt.slurm_id for job in jobs if (receipt := job.receipt()) and receipt.slurm_id}
    queue = slurm.look_up(list(ids.values()))
    live = {id: queued.name for id, queued in queue.items() if not queued.ended}
    return {job: id for job, id in ids.items() if id in live and job.is_called(live[id])}


def _final_step(run: Run) -> int | None:
    """The last step of a run that has finished."""
    found = complete_checkpoints(run)
    return found[-1].step if found and found[-1].step == found[-1].record.total_steps else None


def _finished_tasks(run: Run) -> set[str]:
    if (step := _final_step(run)) is None:
        return set()
    return {TRAIN, *(each["name"] for each in run.evaluations() if each["step"] == step)}


def _state_of_submission(
    job: Job, receipt: Receipt | None, queue: Mapping[str, slurm.Queued] | None, holder: Holder | None
) -> tuple[State, str | None]:
    """For a job without a result. `queue` is None if SLURM is down, and `holder` is a local `submit`."""
    if receipt is None:
        return "new", None
    exits, ending = job.exits(), ""
    if receipt.slurm_id:
        if queue is None:
            return "unknown", "SLURM cannot be asked"
        queued = queue.get(receipt.slurm_id)
        if queued and job.is_called(queued.name):  # ids come round again
            if queued.state == "PENDING":
                return "waiting", "requeued" if exits else queued.reason
            if not queued.ended:
                return "running", None
            ending = queued.state
    elif (receipt.host, receipt.pid) == holder and not exits:
        return "running" if job.log.exists() else "waiting", None
    if receipt.cancelled or ending == "CANCELLED" or not job.log.exists():
        if ending in ("", "CANCELLED"):
            return "stopped", "cancelled" if receipt.cancelled or ending else "never started"
        return "failed", f"SLURM says {ending}, and there is no log. Can the nodes write to {job.log.parent}?"
    return state_from_log(job, ending, exits[-1] if exits else None)


def state_from_log(job: Job, ending: str, code: int | None) -> tuple[State, str]:
    """Why a job ended, from SLURM's final state if it knows one, the log and the last exit code."""
    log = _tail(job.log).rpartition(ATTEMPT)[2]
    for state, (trace, cause) in _KILLED.items():
        if ending == state or re.search(f"slurmstepd.*{trace}", log):
            return "failed", cause
    if re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ \*\*\*", log):
        return "stopped", "cancelled"
    if code == Interrupted.exit_code:
        return "stopped", "saved and stopped" if job.task == TRAIN else "interrupted"
    recorded = job.run.first_error() if job.task == TRAIN else None
    causes = [line for line in _ERROR.findall(f"{recorded or ''}\n{log}") if not PEER_LOST.search(line)]
    if causes:
        cause = causes[0].removeprefix("error: ")
        return "failed", f"diverged: {cause}" if code == Diverged.exit_code else cause
    if code is None:
        return "stopped", "ended without an exit code"
    if code - 128 in set(signal.Signals):
        return "failed", f"killed by {signal.Signals(code - 128).name}"
    lines = (recorded or log).splitlines()
    own = [line for line in lines if line and not line.startswith(("srun:", "slurmstepd"))]
    return "failed", f"exit code {code}: {own[-1]}" if own else f"exit code {code}"


def _with_progress(entry: JobStatus, run: Run) -> JobStatus:
    if entry.state == "done":
        return replace(entry, step=(step := _final_step(run)), steps=step)
    # A long run's metrics take megabytes, and their last line may be half written.
    rows = _tail(run.metrics_file).split("\n")[:-1][-_LINES_FOR_PACE:]
    lines, steps = [json.loads(row) for row in rows], run.settings()["train"]["steps"]
    step = lines[-1]["step"] if lines else 0
    paces = [line["seconds_per_step"] for line in lines]
    eta = median(paces) * (steps - step) if paces and entry.active else None
    return replace(entry, step=step, steps=steps, eta=eta)


def _tail(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")

"""Where each job of a study stands. Results on disk come first, then the queue, then how it last ended."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import Literal

from ambilm.cluster import slurm
from ambilm.cluster.ending import explain_ending, last_attempt_in
from ambilm.io.locks import Holder
from ambilm.io.progress import say
from ambilm.runs.folder import Run
from ambilm.studies.cells import Cell
from ambilm.studies.job import TRAIN, TUNE, Job, Receipt, in_queue, submitter
from ambilm.studies.jobs import backlog
from ambilm.studies.outcomes import Outcome, outcomes
from ambilm.studies.study import Study
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.trials import Trials, trials_of

State = Literal[
    "new",
    "waiting",
    "held",
    "running",
    "done",
    "stale",
    "failed",
    "stopped",
    "blocked",
    "not applicable",
    "unknown",
]

ACTIVE = frozenset({"waiting", "held", "running"})
FOR_TRIALS = "for the trials"
"""What a promised job waits for."""
_BROKEN = ("failed", "stopped", "blocked")

_LINES_FOR_PACE = 20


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
        return self.state in ACTIVE


def status(study: Study) -> list[JobStatus]:
    """One entry for each run's training, then one for each evaluation of each run. Any trials come first."""
    if not (study := study.current()).searches:
        return _states(study, {})
    trials = trials_of(study)
    objective_of = {cell.name: str(cell.trial_of) for cell in trials.study.cells}
    tried = [
        _as_trial(each, trials, study.choices.get(objective_of[each.run]))
        for each in _states(trials.study, {})
    ]
    obstacles = {objective_of[each.run]: f"needs {each.run}" for each in tried[::-1] if each.state in _BROKEN}
    obstacles |= trials.obstacles
    return [*tried, *_states(study, obstacles)]


def _as_trial(entry: JobStatus, trials: Trials, choice: Choice | None) -> JobStatus:
    """One that has diverged has done its part, and so has one whose objective has made its choice."""
    if entry.run in trials.diverged:
        return replace(
            entry, state="done" if entry.task == TRAIN else "not applicable", detail="diverged", eta=None
        )
    if choice and entry.state != "not applicable":
        chosen = any(trial.run == entry.run and trial.values == choice.values for trial in choice.trials)
        return replace(entry, state="done", detail="chosen" if chosen else None, eta=None)
    return entry


def _states(study: Study, obstacles: Mapping[str, str]) -> list[JobStatus]:
    """`obstacles` says, for some objectives, why their trials cannot choose."""
    # First the backlog, then the queue, then the results: a job that moves on in between is still seen.
    unqueued, feeder = backlog.waiting(study), study.own_job(backlog.FEEDER)
    tuner = study.own_job(TUNE)
    receipts = {
        job: job.receipt() for job in (feeder, *(study.job(cell, task) for cell, task in study.tasks()))
    }
    try:
        queue = slurm.look_up([each.slurm_id for each in receipts.values() if each and each.slurm_id])
        # Twice, since the feeder may just have been replaced.
        fed = bool(unqueued) and any(in_queue([feeder, tuner]) for _ in range(2))
        tuning = bool(study.searches) and ((fed and tuner in unqueued) or bool(in_queue([tuner])))
    except slurm.SlurmError as error:
        say(f"warning: {error}")
        queue, fed, tuning = None, True, True
    if (holder := submitter(study.folder)) == (socket.gethostname(), os.getpid()):
        holder = None  # `submit` is asking, before it starts anything
    finished, found = outcomes(study), dict[Job, JobStatus]()
    for cell, task in study.tasks():
        job, outcome = study.job(cell, task), finished.get(cell.name)
        receipt = receipts[job]
        state: State
        if detail := study.refusal(cell, task):
            state = "not applicable"
        elif outcome and _is_done(study, cell, task, outcome):
            state, detail = "done", None
            if task == TRAIN and not outcome.has_weights:
                detail = outcome.damage or "its weights are deleted"
        elif outcome and task in outcome.unkept and task not in outcome.stale:
            state, detail = "not applicable", "The run did not keep that checkpoint."
        elif job in unqueued:
            state, detail = ("waiting", "for room in the queue") if fed else ("stopped", "never queued")
        elif receipt and receipt.after_tuning:
            state, detail = _state_of_promise(receipt, (receipt.host, receipt.pid) == holder or tuning, tuner)
        else:
            state, detail = _state_of_submission(job, receipt, queue, holder)
            if outcome and task in outcome.stale and state in ("new", "stopped"):
                state, detail = "stale", outcome.stale[task]
            elif outcome and outcome.damage and task == TRAIN and state == "new":
                state, detail = "failed", outcome.damage
        broken = [found[each].run for each in study.prerequisites(cell, task) if found[each].state in _BROKEN]
        if broken and state in ("new", "waiting", "stopped", "unknown"):
            state, detail = "blocked", f"needs {broken[0]}"
        causes = [obstacles[name] for name in sorted(study.tuned_first(cell)) if name in obstacles]
        if causes and state in ("new", "stopped") and detail != "cancelled":
            state, detail = "blocked", causes[0]
        log = str(job.log) if job.log.is_file() else None
        slurm_id = receipt.slurm_id if receipt else None
        found[job] = JobStatus(cell.name, task, state, detail, slurm_id=slurm_id, log=log)
        if task == TRAIN and state == "done" and outcome:
            found[job] = replace(found[job], step=outcome.record.step, steps=outcome.record.step)
        elif task == TRAIN and cell.run.exists():
            found[job] = _with_progress(found[job], cell.run)
    return list(found.values())


def _is_done(study: Study, cell: Cell, task: str, outcome: Outcome) -> bool:
    """Deleted weights are trained again only if a checkpoint allows it, and a score still needs them."""
    if task != TRAIN:
        return task in outcome.results
    if outcome.damage:
        return not outcome.can_resume
    wanted = {label for label in study.evaluations if not study.refusal(cell, label)} - outcome.unkept
    return (
        outcome.has_weights or not outcome.can_resume or (bool(wanted) and wanted <= outcome.results.keys())
    )


def _state_of_promise(receipt: Receipt, kept: bool, tuner: Job) -> tuple[State, str | None]:
    """`kept` is whether what should start the job, `tuner` or a local `submit`, is still there."""
    if receipt.cancelled:
        return "stopped", "cancelled"
    if kept:
        return "waiting", FOR_TRIALS
    if not receipt.host and (exits := tuner.exits()) and exits[-1]:
        return "failed", f"after the trials: {state_from_log(tuner, '', exits[-1])[1]}"
    return "stopped", "never started"


def _state_of_submission(
    job: Job, receipt: Receipt | None, queue: Mapping[str, slurm.Queued] | None, holder: Holder | None
) -> tuple[State, str | None]:
    """For a job without a result. `queue` is None if SLURM is down, and `holder` is a local `submit`."""
    if receipt is None:
        return "new", None
    exits, ending = job.exits(), ""
    if receipt.slurm_id:
        # Away from the cluster, the log is all there is.
        if queue is None and (slurm.available() or not exits):
            return "unknown", "SLURM cannot be asked"
        queued = (queue or {}).get(receipt.slurm_id)
        if queued and job.is_called(queued.name):  # ids come round again
            if queued.held:
                return "held", f"{queued.reason}: `scontrol release {receipt.slurm_id}` lets it start"
            if queued.state == "PENDING":
                return "waiting", "requeued" if exits else queued.reason
            if not queued.ended:
                return "running", None
            ending = queued.state
    elif (receipt.host, receipt.pid) == holder and not exits:
        return "running" if job.log.exists() else "waiting", None
    if exits[-1:] == [0]:  # its result has since been removed or outdated, or the budget has grown
        return "new", None
    if receipt.cancelled or ending == "CANCELLED" or not job.log.exists():
        if ending in ("", "CANCELLED"):
            return "stopped", "cancelled" if receipt.cancelled or ending else "never started"
        return "failed", f"SLURM says {ending}, and there is no log. Can the nodes write to {job.log.parent}?"
    return state_from_log(job, ending, exits[-1] if exits else None)


def state_from_log(job: Job, ending: str, code: int | None) -> tuple[State, str]:
    """Why a job ended, from SLURM's final state if it knows one, the log and the last exit code."""
    recorded = job.run.first_error() if job.task == TRAIN else None
    found = explain_ending(last_attempt_in(job.log) or "", ending, code, recorded)
    return "failed" if found.failed else "stopped", found.reason


def _with_progress(entry: JobStatus, run: Run) -> JobStatus:
    lines, steps = list(islice(run.metrics_backwards(), _LINES_FOR_PACE)), run.record().steps
    step = lines[0]["step"] if lines else 0
    paces = [line["seconds_per_step"] for line in lines if "seconds_per_step" in line]
    eta = median(paces) * (steps - step) if paces and entry.state in ("waiting", "running") else None
    if entry.state == "running" and lines and (stuck := lines[0].get("steps_at_unigram_loss")):
        entry = replace(entry, detail=f"at the unigram loss for {stuck:,} steps")
    return replace(entry, step=step, steps=steps, eta=eta)

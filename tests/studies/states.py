"""The states of a study as plain values, with no folder and no queue behind them."""

from dataclasses import replace

from ambilm.cluster.ending import explain_ending
from ambilm.cluster.job import Attempt, JobId
from ambilm.cluster.slurm import Queued
from ambilm.runs.checkpoints import Checkpoint, CheckpointRecord, checkpoint_path
from ambilm.runs.saved import SavedWork
from ambilm.studies.diff import difference
from ambilm.studies.job_record import JobRecord
from ambilm.studies.jobs.batch import site_for
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.state import JobState, RunState, Snapshot


def site_of(study):
    return site_for(study, None, None, Workloads(study.config, needs_data=False, warn=False))


def submitted(study, name, *, queued=None, exits=(), log=None, earlier=None, **record):
    """The job `RUN/TASK` as `study` would submit it. `queued` is SLURM's state and reason for it."""
    job = study.jobs[JobId(*name.split("/"))]
    record = job.record(site_of(study), earlier.record if earlier else JobRecord()).updated(**record)
    known = Queued(f"study/{name}", *queued.split()) if queued else None
    ending = None
    if log is not None:
        ending = explain_ending(log, known.state if known else "", exits[-1] if exits else None)
    return JobState(record, known, tuple(map(Attempt, exits)), log is not None, ending)


def checkpoint(cell, step, steps):
    """One that the run saved at `step`, under a budget of `steps`."""
    settings = cell.config.model_dump(mode="json")
    settings["train"] |= {"steps": steps, "tokens": None, "flops": None}
    record = CheckpointRecord(step=step, seq_len=32, config=settings)
    return Checkpoint(checkpoint_path(cell.run, step), record)


def run_with(*checkpoints, results=(), recent=(), **work):
    """A run that has these checkpoints, and stands at the last of them."""
    last = checkpoints[-1].record
    saved = replace(SavedWork(last.config, last, checkpoints, has_checkpoint_folders=True), **work)
    by_place = {(each.name, each.step): each for each in results}
    return RunState(saved, last if last.finished else None, by_place, tuple(recent))


def diff_of(study, jobs=(), runs=(), **more):
    """`jobs` has a `JobState` for each `RUN/TASK`, and `runs` a `RunState` for each name."""
    by_id = {JobId(*name.split("/")): state for name, state in dict(jobs).items()}
    return difference(study.spec, Snapshot(jobs=by_id, runs=dict(runs), **more))


def table(diff):
    """Each job's state and action, by `RUN/TASK`."""
    return {str(job): (each.state, each.action.name) for job, each in diff.jobs.items()}

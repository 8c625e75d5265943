"""A tuned study runs in waves: trials, then those that widen a grid or take their choice, and last its runs.

`submit` starts the first wave, and marks the study's own jobs as deferred. Once a wave has ended, `next_wave`
records the choices and finds the next. On this machine `submit` calls it. Under SLURM a small job does, whose
program this is: `python -m ambilm.studies.jobs.waves SETTINGS.yaml`. Queued scripts call it by that name. It
may be in a container without SLURM's commands, so it only fills the backlog, which its script then feeds.
"""

import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ambilm.cluster import backlog
from ambilm.cluster.job import JobId
from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError, exit_on_error
from ambilm.io.progress import say
from ambilm.settings import read_yaml, require_format
from ambilm.studies.config import FORMAT, StudyConfig
from ambilm.studies.diff import Action, StudyDiff, difference
from ambilm.studies.graph import Choices, Study, build_study
from ambilm.studies.job_record import REPORT, TUNE, submitting
from ambilm.studies.jobs.batch import Batch, site_for
from ambilm.studies.jobs.queueing import add_to_backlog
from ambilm.studies.jobs.tracking import parent_for_jobs
from ambilm.studies.kinds.base import JobSpec
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.spec import spec_of
from ambilm.studies.study import read_difference
from ambilm.studies.tuning.choices import Choice, write_choices
from ambilm.studies.tuning.grid import TRIAL


def refuse_conflicts(diff: StudyDiff, trials_only: bool = False) -> None:
    for job in diff.to(Action.REFUSE):
        if job.trial_of or not trials_only:
            raise UserError(f"{diff.study.files(job.id).name} {diff.jobs[job.id].refusal}")


def settle(diff: StudyDiff, dry_run: bool = False) -> StudyDiff:
    """Record the choice of each search whose trials are over, and return the difference with those."""
    made: dict[str, Choice] = {}
    while diff.tuning.choices:  # one choice can be what the finished trials of another search were given
        refuse_conflicts(diff, trials_only=True)
        made |= diff.tuning.choices
        snapshot = replace(diff.snapshot, choices={**diff.snapshot.choices, **made})
        diff = difference(diff.study.spec, snapshot)
        assert made.keys() <= diff.study.choices.keys(), "a choice stands as soon as it is made"
    if made and not dry_run:
        refuse_conflicts(diff)  # or a new choice would replace the one that existing runs were made with
        write_choices(diff.study.folder, diff.snapshot.choices)
    for label, choice in made.items():
        say(f"{label} takes {choice.describe()}.")
    return diff


def forget_unlisted_trials(diff: StudyDiff) -> None:
    """Withdraw the records of trials from another grid, so that `next_wave` can start them again."""
    for job, state in diff.snapshot.jobs.items():
        if job.run.startswith(TRIAL) and job not in diff.jobs and not state.in_queue:
            diff.study.files(job).clear_attempts()
            state.record.withdrawn().write(diff.study.files(job))


def defer(diff: StudyDiff, jobs: Collection[JobId], **runner: Any) -> None:
    """Have `jobs`, and no others, start once the trials are over. `runner` is that of a local `submit`."""
    for job in {*jobs, *(each.id for each in _deferred(diff))}:
        record = diff.snapshot.job(job).record.withdrawn()
        record.updated(deferred=True, cancelled=job not in jobs, **runner).write(diff.study.files(job))


def next_wave(study: Study, cluster: Cluster | None, nproc: int | None, workloads: Workloads) -> Batch:
    """Find the jobs that follow a wave of trials, once none of those is running."""
    diff = settle(read_difference(study, queue=False))
    study = diff.study
    jobs = _further_trials(diff)
    if jobs:
        refuse_conflicts(diff, trials_only=True)
    else:
        jobs = [job for job in _deferred(diff) if study.is_settled(job) and not job.trial_of]
    return Batch(diff, site_for(study, cluster, nproc, workloads), jobs)


def _further_trials(diff: StudyDiff) -> list[JobSpec]:
    """List the trials that can now start, of the searches that were submitted or that a job waits for."""
    study, snapshot = diff.study, diff.snapshot
    wanted = {cell.trial_of for cell in study.trials if snapshot.job(cell.training).record.is_submitted}
    for job in _deferred(diff):
        wanted.update(study.tuned_first(job.cell))
    further: dict[JobId, JobSpec] = {}
    for job in diff.to(Action.START):
        record = snapshot.job(job.id).record
        is_ready = all(need in further or diff.jobs[need].state == "done" for need in job.needs)
        has_failed = record.cancelled or (record.is_submitted and not record.deferred)
        if job.trial_of in wanted and is_ready and study.is_settled(job) and not has_failed:
            further[job.id] = job
    return list(further.values())


def _deferred(diff: StudyDiff) -> list[JobSpec]:
    jobs = []
    for job in diff.study.jobs.values():
        record = diff.snapshot.job(job.id).record
        if record.deferred and not record.cancelled:
            jobs.append(job)
    return jobs


def _fill_backlog(file: Path) -> None:
    values = read_yaml(file)
    require_format(values.get("format"), FORMAT, file)
    study = build_study(spec_of(StudyConfig.parse(values["study"], str(file))), Choices())
    with submitting(study.folder):
        workloads = Workloads(study.config, needs_data=True)
        batch = next_wave(study, Cluster.parse(values["cluster"]), None, workloads)
        last = TUNE if batch.holds_trials else REPORT
        backlog.remove(study.folder, {*batch.ids, last})
        batch.prepare(parent_for_jobs(batch.diff))
        add_to_backlog(batch, last)


if __name__ == "__main__":
    with exit_on_error():
        _fill_backlog(Path(sys.argv[1]))

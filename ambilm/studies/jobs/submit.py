"""`submit`: applying a study's difference, on SLURM or on this machine."""

import os
import socket
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from ambilm.cluster.job import JobId
from ambilm.cluster.local import LocalJob, run_locally
from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.studies.design import mixed_rules
from ambilm.studies.diff import ACTIVE, Action, StudyDiff
from ambilm.studies.graph import Study
from ambilm.studies.job_record import submitting
from ambilm.studies.jobs.batch import Batch, site_for
from ambilm.studies.jobs.checks import check_corpora, checked_batch
from ambilm.studies.jobs.queueing import enqueue, withdraw
from ambilm.studies.jobs.tracking import Unreachable, close_parent, parent_for_jobs, tracking_uri
from ambilm.studies.jobs.waves import defer, forget_unlisted_trials, next_wave, refuse_conflicts, settle
from ambilm.studies.kinds.base import JobSpec, Site
from ambilm.studies.kinds.training import Training
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import read_difference
from ambilm.studies.tuning.cautions import tuning_warnings
from ambilm.training.preflight import sources_of
from ambilm.training.restart import restore_version


@dataclass(frozen=True)
class Submission:
    run: str
    task: str
    script: str
    """The sbatch script, or for a local job its command."""
    slurm_id: str | None = None


def submit(
    study: Study,
    cluster: Cluster | None = None,
    *,
    dry_run: bool = False,
    nproc: int | None = None,
    jobs: int = 1,
    only: str | Sequence[str] = (),
) -> list[Submission]:
    """Start every job that is neither done nor under way. Nothing starts unless all pass their checks.

    With a cluster this returns once they are queued. Without one it runs them, `jobs` at a time and each
    training on `nproc` processes, and returns when they have ended: `status` then says how.
    `only` has names or patterns of runs, sizes, objectives or evaluations. What those need is started too.
    With `tune`, the trials come first, and the study's own jobs follow by themselves.
    """
    if jobs < 1 or (cluster and jobs > 1):
        raise UserError(
            "--jobs is how many jobs run at once on this machine: 1 or more, and without --cluster."
        )
    patterns = [only] if isinstance(only, str) else only or ["*"]
    workloads = Workloads(study.config, needs_data=not dry_run)
    if not dry_run and not study.folder.exists():  # a mistake is to leave no folder behind
        study.select(patterns)
        site_for(study, cluster, nproc, workloads)
    with nullcontext() if dry_run else submitting(study.folder):
        diff = _difference_to_apply(study, cluster, patterns, dry_run)
        site = site_for(diff.study, cluster, nproc, workloads)
        check_corpora(diff, site)
        trials, own = _due(diff, site, patterns, dry_run)
        batches, ids = [trials, own] if trials else [own], dict[JobId, str]()
        if not dry_run:
            _note_moved_corpora(diff, site)
        if not dry_run and (trials or own.jobs):
            _refuse_two_stores(study, cluster)
            withdraw(study, [job for batch in batches for job in batch.ids])
            if trials:
                forget_unlisted_trials(diff)
            if cluster:
                ids = _queue(own, trials)
            else:
                batches = _run_here(own, trials, workloads, jobs)
    started = []
    for batch in batches:
        for job, script in batch.scripts.items():
            was_deferred_before = trials is not None and batch is own and diff.jobs[job].deferred
            if not was_deferred_before:
                started.append(Submission(job.run, job.task, script, ids.get(job)))
    return started


def _difference_to_apply(
    study: Study, cluster: Cluster | None, patterns: Sequence[str], dry_run: bool
) -> StudyDiff:
    """Read the difference and refuse it if need be. Then record new choices and put earlier runs back."""
    diff = read_difference(study)
    for job, found in () if dry_run else diff.jobs.items():
        if found.state == "unknown":
            raise UserError("SLURM cannot be asked which jobs are still running, so nothing was started.")
        if found.state in ACTIVE and not cluster:
            name = study.files(job).name
            raise UserError(f"{name} is in SLURM's queue. Give --cluster, or cancel the study.")
    diff = settle(diff, dry_run)
    refuse_conflicts(diff)
    selected = diff.study.select(patterns)
    restored = [job for job in diff.to(Action.RESTORE) if job.id in selected]
    for training in restored:
        _restore(training, diff, dry_run)
    if restored and not dry_run:
        diff = read_difference(study)
        refuse_conflicts(diff)
    return diff


def _restore(job: JobSpec, diff: StudyDiff, dry_run: bool) -> None:
    assert isinstance(job, Training)
    version, run = job.version_to_restore(diff.snapshot), job.cell.run
    assert version
    budget = f"its budget of {version.record.total_steps:,} steps"
    if dry_run:
        say(f"{job.cell.name} would go back to {budget}. What it then lacks is not listed.")
        return
    with run.locked():
        set_aside = restore_version(run, version)
    run.log(f"{job.cell.name} is back at step {version.record.step:,} of {budget}.")
    if set_aside:
        run.log(f"What it did under the other budget is in {set_aside.path}")


def _due(diff: StudyDiff, site: Site, patterns: Sequence[str], dry_run: bool) -> tuple[Batch | None, Batch]:
    """Make a batch of the trials that can start, or None if no trial is left, and one of all other jobs."""
    study = diff.study
    selected = study.select(patterns)
    due = [job for job in diff.to(Action.START) if job.id in selected or diff.jobs[job.id].deferred]
    trials = [job for job in due if job.trial_of and study.is_settled(job)]
    own = [job for job in due if not (job.trial_of and study.is_settled(job))]
    for warning in (*tuning_warnings(study), *mixed_rules(study)):
        say(f"warning: {warning}")
    if trials or any(job.trial_of and diff.jobs[job.id].under_way for job in study.jobs.values()):
        own_batch = checked_batch(diff, site, own, dry_run)
        return checked_batch(diff, site, trials, dry_run), own_batch
    return None, checked_batch(diff, site, _without_untuned(study, own), dry_run)


def _without_untuned(study: Study, jobs: Collection[JobSpec]) -> list[JobSpec]:
    """Drop the jobs of objectives whose tuning failed."""
    dropped = [job for job in jobs if not study.is_settled(job)]
    for name in dict.fromkeys(job.cell.objective if job.cell else job.id.task for job in dropped):
        say(f"warning: {name} cannot start, since its trials chose no values. See `ambilm status`.")
    return [job for job in jobs if study.is_settled(job)]


def _note_moved_corpora(diff: StudyDiff, site: Site) -> None:
    """An evaluation looks for the held-out text where its run's config says, so that is kept up to date."""
    for name, resolved in site.runs.items():
        work, run = diff.snapshot.run(name).work, resolved.cell.run
        if work.config and work.last and resolved.workload.data:
            sources = [source.model_dump() for source in sources_of(resolved.workload.data)]
            if work.config.values["data"]["sources"] != sources:
                run.record().with_sources(sources).write(run.config_file)


def _refuse_two_stores(study: Study, cluster: Cluster | None) -> None:
    if cluster and study.cells[0].config.tracking.enabled and tracking_uri(study).startswith("sqlite:"):
        if any("MLFLOW_TRACKING_URI=" in line for line in cluster.setup):
            raise UserError(
                "Only the profile's `setup` sets MLFLOW_TRACKING_URI, so the study and its runs would "
                "go to different stores. Export it where you submit, too."
            )
        say("warning: SQLite is unsafe on many shared filesystems. Set MLFLOW_TRACKING_URI to a server.")


def _queue(own: Batch, trials: Batch | None) -> dict[JobId, str]:
    parent = parent_for_jobs(own.diff)
    if trials is None:
        return enqueue(own, parent, deferred=None)
    defer(own.diff, own.ids)
    return enqueue(trials, parent, deferred=own)


def _run_here(own: Batch, trials: Batch | None, workloads: Workloads, width: int) -> list[Batch]:
    """Run the trials, wave after wave, and then the study's own jobs. Return every batch that ran."""
    study, parent = own.study, parent_for_jobs(own.diff)
    runner = {"host": socket.gethostname(), "pid": os.getpid()}
    if trials:
        defer(own.diff, own.ids, **runner)
    batches = [trials or own]
    try:
        while batches[-1].jobs:
            batch = batches[-1]
            batch.prepare(parent, **runner)
            what = "job(s) of trials" if batch.holds_trials else "job(s)"
            say(f"Running {len(batch.jobs)} {what} here, with their logs in {study.folder / 'jobs'}.")
            local = [
                LocalJob(study.files(job.id), batch.launches[job.id], batch.after(job)) for job in batch.jobs
            ]
            run_locally(local, width)
            if not batch.holds_trials:
                break
            batches.append(next_wave(study, None, own.site.nproc, workloads))
    finally:
        if study.cells[0].config.tracking.enabled:
            with suppress(Unreachable):  # opening it has warned already
                close_parent(study)
    return batches

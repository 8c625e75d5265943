"""Starting whatever a study still lacks, on SLURM or on this machine."""

import os
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from ambilm.cluster.job import Launch
from ambilm.cluster.local import LocalJob, run_locally
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import check_syntax
from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.runs.checkpoints import last_saved
from ambilm.studies.edits import refuse_changes, refuse_new_budget, refuse_orphans
from ambilm.studies.job import TRAIN, Job, Receipt, submitting
from ambilm.studies.jobs.batch import Batch, Site
from ambilm.studies.jobs.checks import (
    check_inputs,
    check_nodes_can_start,
    check_packages,
    check_weights_exist,
    is_passed,
    warn_of_unscored,
)
from ambilm.studies.jobs.queueing import enqueue, make_room
from ambilm.studies.jobs.status import FOR_TRIALS, JobStatus, status
from ambilm.studies.jobs.tracking import Unreachable, close_parent, parent_for_jobs, tracking_uri
from ambilm.studies.jobs.waves import forget_unlisted, next_wave, promise, refuse_retuning, settle
from ambilm.studies.planning.resolve import Resolved, resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study
from ambilm.studies.tuning.cautions import tuning_warnings
from ambilm.studies.tuning.trials import trials_of
from ambilm.training.preflight import sources_of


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
    study, patterns = study.current(), [only] if isinstance(only, str) else only or ["*"]
    site = Site(cluster, nproc, Workloads(study.config, needs_data=not dry_run))
    chosen, tuned = study.select(patterns), study.objectives_to_tune(patterns)
    resolve(study, cluster, site.workloads, nproc)  # so that a mistake leaves no folder behind
    with nullcontext() if dry_run else submitting(study.folder):
        study = study if dry_run else settle(study)
        refuse_retuning(study, site.workloads)
        states = {study.job_called(each.run, each.task): each for each in status(study)}
        promised = {job for job, entry in states.items() if entry.detail == FOR_TRIALS}
        own = _checked_batch(study, site, states, chosen | promised, dry_run)
        trials = _trials_due(study, site, states, tuned, dry_run)
        if not trials:
            own.due = _settled(study, own.due)
        batches, ids = [trials, own] if trials else [own], dict[Job, str]()
        if not dry_run:
            _note_moved_corpora({name: run for batch in batches for name, run in batch.runs.items()})
        if (trials or own.due) and not dry_run:
            _refuse_two_stores(study, cluster)
            make_room(study, [job for batch in batches for job in batch.due])
            if trials:
                forget_unlisted(trials.study)
            if cluster:
                ids = _queue(own, trials)
            else:
                batches = _run_here(own, trials, jobs)
    started = ((batch, job) for batch in batches for job in batch.due if not (trials and job in promised))
    return [Submission(job.run_name, job.task, batch.script(job), ids.get(job)) for batch, job in started]


def _checked_batch(
    study: Study, site: Site, states: Mapping[Job, JobStatus], chosen: Collection[Job], dry_run: bool
) -> Batch:
    """Those of the `chosen` jobs that are due."""
    due = [job for job in _due(study, states, bool(site.cluster), dry_run) if job in chosen]
    batch = Batch(study, site, due, [job for job, entry in states.items() if entry.active])
    due = batch.due = [job for job in due if not is_passed(batch.runs[job.run_name], job.task)]
    check_inputs(study, batch.runs, due, warn=dry_run)
    check_weights_exist(study, batch.runs, due)
    if not study.holds_trials:
        warn_of_unscored(study, due)
    check_packages(study, due, site.cluster, warn=dry_run)
    scripts = list(map(batch.script, due))
    if site.cluster and due:
        check_syntax(scripts[0])
        check_nodes_can_start(site.cluster, scripts, warn=dry_run)
    return batch


def _trials_due(
    study: Study, site: Site, states: Mapping[Job, JobStatus], objectives: Collection[str], dry_run: bool
) -> Batch | None:
    """None unless a trial is to start or is under way."""
    if not study.searches:
        return None
    for warning in tuning_warnings(study):
        say(f"warning: {warning}")
    trials = trials_of(study).study
    trials = replace(trials, cells=tuple(cell for cell in trials.cells if cell.trial_of not in study.choices))
    jobs = {trials.job(cell, task): cell.trial_of for cell, task in trials.tasks()}
    chosen = {job for job, objective in jobs.items() if objective in objectives}
    batch = _checked_batch(trials, site, states, chosen, dry_run)
    return batch if batch.due or any(states[job].active for job in jobs) else None


def _settled(study: Study, due: Sequence[Job]) -> list[Job]:
    """Without those of an objective whose trials are over and could not choose."""
    unsettled = {cell.name: cell.objective for cell in study.cells if not study.is_settled(cell)}
    for objective in dict.fromkeys(unsettled[job.run_name] for job in due if job.run_name in unsettled):
        say(f"warning: {objective} cannot start, since its trials chose no values. See `ambilm status`.")
    return [job for job in due if job.run_name not in unsettled]


def _due(study: Study, states: Mapping[Job, JobStatus], queued: bool, dry_run: bool) -> list[Job]:
    due: dict[Job, None] = {}
    for cell, task in study.tasks():
        job = study.job(cell, task)
        entry = states[job]
        if entry.state == "unknown" and not dry_run:
            raise UserError("SLURM cannot be asked which jobs are still running, so nothing was started.")
        if entry.active and not queued and not dry_run:
            raise UserError(f"{job.name} is in SLURM's queue. Give --cluster, or cancel the study.")
        under_way = entry.active and entry.detail != FOR_TRIALS  # a promised job has been given nothing yet
        has_output = entry.state in ("done", "stale") or (task == TRAIN and bool(last_saved(cell.run)))
        if has_output or under_way:
            refuse_changes(study, cell, task)
        if under_way and task == TRAIN:
            refuse_new_budget(study, cell)
        if has_output:
            refuse_orphans(study, cell, task)
        # An evaluation that is done or waiting is of weights that more training will replace.
        retrained = task != TRAIN and any(each in due for each in study.prerequisites(cell, task))
        outdated = retrained and entry.state != "not applicable"
        if outdated or not (under_way or entry.state in ("done", "not applicable")):
            due[job] = None
    return list(due)


def _note_moved_corpora(runs: Mapping[str, Resolved]) -> None:
    """An evaluation looks for the held-out text where the run's config says."""
    for run in runs.values():
        if run.workload.data and (folder := run.cell.run).exists() and last_saved(folder):
            record, now = folder.record(), [source.model_dump() for source in sources_of(run.workload.data)]
            if record.values["data"]["sources"] != now:
                record.with_sources(now).write(folder.config_file)


def _refuse_two_stores(study: Study, cluster: Cluster | None) -> None:
    if cluster and study.cells[0].config.tracking.enabled and tracking_uri(study).startswith("sqlite:"):
        if any("MLFLOW_TRACKING_URI=" in line for line in cluster.setup):
            raise UserError(
                "Only the profile's `setup` sets MLFLOW_TRACKING_URI, so the study and its runs would "
                "go to different stores. Export it where you submit, too."
            )
        say("warning: SQLite is unsafe on many shared filesystems. Set MLFLOW_TRACKING_URI to a server.")


def _queue(own: Batch, trials: Batch | None) -> dict[Job, str]:
    (trials or own).write_settings(parent_for_jobs(own.study))
    if trials:
        promise(own.study, own.due, Receipt())
    return enqueue(own, trials)


def _local_job(batch: Batch, job: Job) -> LocalJob:
    ranks = batch.ranks(job)
    return LocalJob(
        job.files, Launch(job.command(ranks), ranks), [each.files.id for each in batch.after(job)]
    )


def _run_here(own: Batch, trials: Batch | None, width: int) -> list[Batch]:
    """Returns every wave that ran."""
    study, receipt = own.study, Receipt(host=socket.gethostname(), pid=os.getpid())
    waves, parent = [trials or own], parent_for_jobs(study)
    if trials:
        promise(study, own.due, receipt)
    try:
        while True:
            (batch := waves[-1]).write_settings(parent)
            for job in batch.due:
                job.record(receipt)
            if batch.due:
                what = "jobs of trials" if batch.study.holds_trials else "jobs"
                say(f"Running {len(batch.due)} {what} here, with their logs in {study.folder / 'jobs'}.")
                run_locally([_local_job(batch, job) for job in batch.due], width)
            if not batch.study.holds_trials:
                return waves
            waves.append(next_wave(study.current(), own.site))
    finally:
        if study.cells[0].config.tracking.enabled:
            with suppress(Unreachable):  # opening it has warned already
                close_parent(study)

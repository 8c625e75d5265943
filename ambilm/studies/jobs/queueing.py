"""Giving a study's jobs to SLURM, with a last one that writes the report or, after trials, goes on."""

import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ambilm.cluster import backlog, slurm
from ambilm.cluster.backlog import FEEDER
from ambilm.cluster.job import JobFiles, JobId, Launch
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import render_header, render_script
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.yaml import dump_yaml
from ambilm.records.stamp import stamp
from ambilm.studies.config import FORMAT
from ambilm.studies.graph import Study
from ambilm.studies.job_record import REPORT, TUNE, JobRecord
from ambilm.studies.jobs.batch import Batch
from ambilm.studies.kinds.base import Site
from ambilm.studies.tuning.grid import TRIAL

_SECONDS_FOR_FEEDER = 120
_ADVICE = "Submit again for the rest. If the site limits your jobs, first set `max_jobs` in the profile."


def in_queue(study: Study, jobs: Iterable[JobId]) -> dict[JobId, str]:
    """Ask which of these jobs SLURM has now. A feeder may have queued some since the snapshot."""
    ids = {job: JobRecord.read(study.files(job)).slurm_id for job in jobs}
    return slurm.in_queue({job: id for job, id in ids.items() if id})


def stop_feeder(study: Study) -> bool:
    """Cancel the jobs that feed the backlog, or wait for one that runs. Return whether there was one."""
    deadline, found = time.monotonic() + _SECONDS_FOR_FEEDER, False
    while ids := list(in_queue(study, [FEEDER, TUNE]).values()):
        if time.monotonic() > deadline:
            raise UserError(f"The job {ids[0]} is still queueing this study's jobs. Try again in a moment.")
        slurm.cancel(ids, only_pending=True)
        time.sleep(0.5)
        found = True
    return found


def withdraw(study: Study, jobs: Collection[JobId]) -> None:
    """Withdraw the earlier submissions of these jobs, such as a blocked one that SLURM has yet to drop."""
    if not stop_feeder(study):  # what waits was left by a lost feeder, or belongs to a copy's original
        backlog.remove(study.folder, backlog.waiting(study.folder))
    outdated = {*jobs, REPORT, TUNE}
    backlog.remove(study.folder, outdated)
    slurm.cancel(list(in_queue(study, outdated).values()))


def enqueue(batch: Batch, mlflow_parent: str | None, deferred: Batch | None) -> dict[JobId, str]:
    """Queue a batch, and return the ids that SLURM has. If it is of trials, `deferred` is to follow them."""
    study, cluster = batch.study, batch.site.cluster
    assert cluster
    records = batch.prepare(mlflow_parent)
    _prepare_helpers(batch, deferred, cluster)
    last = study.files(TUNE if deferred else REPORT)
    followed = [job.id for job in study.jobs.values() if job.trial_of or not deferred]
    waiting = backlog.waiting(study.folder)
    if cluster.max_jobs or waiting:
        for files in map(study.files, waiting):  # the feeder needs a record in which to put each id
            JobRecord.read(files).write(files)
        add_to_backlog(batch, last.id)
        backlog.feed(study.files(FEEDER))
        return in_queue(study, followed)

    ids = in_queue(study, followed)
    for count, job in enumerate(batch.jobs):
        try:
            after = [ids[need] for need in batch.after(job) if need in ids]
            ids[job.id] = slurm.enqueue(batch.scripts[job.id], after)
        except slurm.SlurmError as error:
            raise UserError(f"{error}\n{count} of {len(batch.jobs)} jobs are queued. {_ADVICE}") from None
        records[job.id].updated(slurm_id=ids[job.id]).write(study.files(job.id))
    try:
        slurm_id = slurm.enqueue(last.script.read_text(), list(ids.values()), however_they_end=True)
    except slurm.SlurmError as error:
        lack = "the report. Run `ambilm report` later"
        if deferred:
            lack = "those that follow the trials. Submit again later"
        raise UserError(f"{error}\nAll the jobs are queued, but for {lack}.") from None
    JobRecord(role=last.id.task, slurm_id=slurm_id).write(last)
    return ids


def add_to_backlog(batch: Batch, last: JobId) -> None:
    """Add a prepared batch, and then `last`, which is REPORT or TUNE and has its script already."""
    study = batch.study
    for job in batch.jobs:
        backlog.add(study.files(job.id), batch.after(job))
    JobRecord.read(study.files(last)).write(study.files(last))
    backlog.add_last(study.files(last), TRIAL if last == TUNE else "")


def _prepare_helpers(batch: Batch, deferred: Batch | None, cluster: Cluster) -> None:
    """Write the files of the report's job, the feeder, and any job that follows the trials."""
    study, request = batch.study, _smallest_request(batch.study, cluster)
    settings = study.config.model_dump(mode="json") | {"out": str(study.folder)}
    mounts = _read_by_the_study(study, batch.site)

    report, feeder, tune = map(study.files, (REPORT, FEEDER, TUNE))
    launch = Launch(["ambilm", "report", str(report.settings)], nodes=1, mounts=mounts)
    _prepare_helper(report, render_script(report, launch, request), settings)
    _prepare_helper(feeder, backlog.feeder_script(feeder, request), None)
    if deferred:
        for later in (*batch.launches.values(), *deferred.launches.values()):
            mounts += later.mounts
        launch = Launch(["ambilm.studies.jobs.waves", str(tune.settings)], nodes=1, mounts=mounts)
        both = {**stamp(FORMAT), "study": settings, "cluster": cluster.model_dump(mode="json")}
        _prepare_helper(tune, render_script(tune, launch, request) + backlog.then_feed(feeder), both)


def _prepare_helper(files: JobFiles, script: str, settings: dict[str, Any] | None) -> None:
    files.clear_attempts()
    JobRecord(role=files.id.task).write(files)
    write_atomically(files.script, script)
    if settings is not None:
        write_atomically(files.settings, dump_yaml(settings))


def _read_by_the_study(study: Study, site: Site) -> list[Path]:
    """List what a job must see in order to read the study's file and judge its results."""
    choosing = [search.by for search in study.searches.values() if search.by]
    mounts = list(study.spec.layers.files.values())
    for entry in (*study.evaluations.values(), *choosing):
        mounts += [path for path in entry.paths() if path.exists()]
    for cell in study.cells:
        mounts += study.jobs[cell.training].launch(site).mounts
    return mounts


def _smallest_request(study: Study, cluster: Cluster) -> Cluster:
    """Ask for one core and no GPU, unless the partition takes no job without a GPU."""
    request = cluster.for_evaluation(1).without_gpus()
    try:
        slurm.check_requests([render_header(study.files(REPORT), request) + "true\n"])
    except slurm.SlurmError:
        return cluster.for_evaluation(1)
    return request

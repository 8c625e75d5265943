"""Stopping a study. Training saves first if it has the time, and a later `submit` carries on."""

import os
import signal
import socket

from ambilm.cluster import backlog, slurm
from ambilm.cluster.backlog import FEEDER
from ambilm.errors import UserError
from ambilm.studies.graph import Study
from ambilm.studies.job_record import REPORT, TUNE, JobRecord, recorded_jobs, submitter
from ambilm.studies.jobs.queueing import stop_feeder


def cancel(study: Study) -> list[str]:
    """Cancel the jobs that are queued or running, even those no longer in the file. Return their names."""
    stop_feeder(study)
    unqueued = backlog.waiting(study.folder)
    backlog.remove(study.folder, unqueued)
    records = {job: JobRecord.read(study.files(job)) for job in {*recorded_jobs(study.folder), *unqueued}}
    queued = slurm.in_queue({job: record.slurm_id for job, record in records.items() if record.slurm_id})
    holder, local = submitter(study.folder), set()
    for job, record in records.items():
        if record.is_run_by(holder) and not study.files(job).attempts():
            local.add(job)
        elif record.deferred and not record.cancelled:
            unqueued.add(job)
    if holder and local and holder.host != socket.gethostname():
        raise UserError(f"The study is running on {holder.host}, outside SLURM. Cancel it there.")

    stopped = sorted({*queued, *local, *unqueued})
    for job in stopped:
        records[job].updated(cancelled=True).write(study.files(job))
    slurm.cancel(list(queued.values()))
    if holder and local:
        os.kill(holder.pid, signal.SIGTERM)
    return [study.files(job).name for job in stopped if job not in (FEEDER, REPORT, TUNE)]

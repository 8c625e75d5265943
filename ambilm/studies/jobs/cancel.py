"""Stopping a study. Training saves first if it has the time, and a later `submit` carries on."""

import os
import signal
import socket
from dataclasses import replace

from ambilm.errors import UserError
from ambilm.studies.job import recorded_jobs, submitter
from ambilm.studies.jobs import slurm
from ambilm.studies.jobs.status import in_queue
from ambilm.studies.study import Study


def cancel(study: Study) -> list[str]:
    """Cancel the jobs that are queued or running, even those no longer in the file. Return their names."""
    receipts = {job: receipt for job in recorded_jobs(study.name, study.folder) if (receipt := job.receipt())}
    queued = in_queue(receipts)
    holder = submitter(study.folder)
    local = [job for job, each in receipts.items() if (each.host, each.pid) == holder and not job.exits()]
    if holder and local and holder.host != socket.gethostname():
        raise UserError(f"The study is running on {holder.host}, outside SLURM. Cancel it there.")
    for job in (*queued, *local):
        job.record(replace(receipts[job], cancelled=True))
    slurm.cancel(list(queued.values()))
    if holder and local:
        os.kill(holder.pid, signal.SIGTERM)
    return [job.name for job in (*queued, *local)]

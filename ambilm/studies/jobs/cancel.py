"""Stopping a study. Training saves first if it has the time, and a later `submit` carries on."""

import os
import signal
import socket
from dataclasses import replace

from ambilm.cluster import slurm
from ambilm.errors import UserError
from ambilm.studies.job import OWN, Receipt, in_queue, recorded_jobs, submitter
from ambilm.studies.jobs import backlog
from ambilm.studies.study import Study


def cancel(study: Study) -> list[str]:
    """Cancel the jobs that are queued or running, even those no longer in the file. Return their names."""
    backlog.stop_feeder(study)
    backlog.remove(study, unqueued := backlog.waiting(study))
    receipts = {job: receipt for job in recorded_jobs(study.name, study.folder) if (receipt := job.receipt())}
    queued = in_queue(receipts)
    holder = submitter(study.folder)
    local = [
        job
        for job, each in receipts.items()
        if holder and (each.host, each.pid) == holder and not job.exits()
    ]
    if holder and local and holder.host != socket.gethostname():
        raise UserError(f"The study is running on {holder.host}, outside SLURM. Cancel it there.")
    unqueued |= {job for job, each in receipts.items() if each.after_tuning and not each.cancelled} - {*local}
    for job in (stopped := [*queued, *local, *sorted(unqueued, key=lambda job: job.name)]):
        job.record(replace(receipts.get(job, Receipt()), cancelled=True))
    slurm.cancel(list(queued.values()))
    if holder and local:
        os.kill(holder.pid, signal.SIGTERM)
    return [job.name for job in stopped if job.run_name != OWN]

"""Jobs that start together."""

import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ambilm.cluster.job import JobId
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import render_script
from ambilm.errors import error_prefix
from ambilm.io.atomic import write_atomically
from ambilm.io.yaml import dump_yaml
from ambilm.studies.diff import StudyDiff
from ambilm.studies.graph import Study
from ambilm.studies.job_record import JobRecord
from ambilm.studies.kinds.base import JobSpec, Site
from ambilm.studies.planning.resolve import resolve
from ambilm.studies.planning.workload import Workloads


def site_for(study: Study, cluster: Cluster | None, nproc: int | None, workloads: Workloads) -> Site:
    """Work out the steps and layout of the runs, the controls, and the trials that have yet to choose."""
    trials = [cell for cell in study.trials if cell.trial_of not in study.choices]
    cells = [*trials, *study.cells, *study.controls]
    return Site(study, cluster, nproc, resolve(study, cells, cluster, workloads, nproc))


class Batch:
    """Jobs that are to start. Making one works out what each runs, and writes nothing."""

    def __init__(self, diff: StudyDiff, site: Site, jobs: Sequence[JobSpec]) -> None:
        self.diff, self.site, self.jobs = diff, site, list(jobs)
        self.launches = {job.id: job.launch(site) for job in jobs}
        self.scripts = {job.id: self._script(job) for job in jobs}
        """Each job's sbatch script, or for a local job its command."""

    @property
    def study(self) -> Study:
        return self.diff.study

    @property
    def ids(self) -> Collection[JobId]:
        return self.launches.keys()

    @property
    def holds_trials(self) -> bool:
        return any(job.trial_of for job in self.jobs)

    def after(self, job: JobSpec) -> list[JobId]:
        """List the jobs that this one must wait for."""
        return [need for need in job.needs if need in self.ids or self.diff.jobs[need].state != "done"]

    def prepare(self, mlflow_parent: str | None, **runner: Any) -> dict[JobId, JobRecord]:
        """Write each job's record, settings and script. `runner` is the host and pid of a local `submit`."""
        site, records = replace(self.site, mlflow_parent=mlflow_parent), {}
        for job in self.jobs:
            files = self.study.files(job.id)
            record = job.record(site, self.diff.snapshot.job(job.id).record).updated(**runner)
            # In this order, a kill cannot leave the new record beside an earlier submission's success.
            files.clear_attempts()
            record.write(files)
            write_atomically(files.settings, dump_yaml(record.settings or {}))
            if site.cluster:
                write_atomically(files.script, self.scripts[job.id])
            if job.trains and job.cell:
                job.cell.run.archive_errors()
            records[job.id] = record
        return records

    def _script(self, job: JobSpec) -> str:
        launch, cluster = self.launches[job.id], self.site.cluster
        if cluster is None:
            return shlex.join([sys.executable, "-m", *launch.command]) + "\n"
        with error_prefix(f"In the job {job.id}"):
            return render_script(self.study.files(job.id), launch, cluster)

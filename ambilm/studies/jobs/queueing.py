"""Giving a study's jobs to SLURM, with a last one that writes the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.yaml import dump_yaml
from ambilm.studies.cluster import Cluster
from ambilm.studies.job import REPORT, Job, Receipt
from ambilm.studies.jobs import backlog, slurm
from ambilm.studies.jobs.script import render_header, render_script
from ambilm.studies.study import Study

_NO_LIMIT = 10**9


@dataclass(frozen=True)
class QueuedJob:
    job: Job
    script: str
    after: Sequence[Job]
    """The unfinished jobs that must succeed first."""


def make_room(study: Study, due: Sequence[Job]) -> None:
    """Withdraw earlier submissions of the `due` jobs, such as a blocked one that SLURM has yet to drop."""
    if not backlog.stop_feeder(
        study
    ):  # what waits was left by a lost feeder, or belongs to a copy's original
        backlog.remove(study, backlog.waiting(study))
    backlog.remove(study, outdated := [*due, study.own_job(REPORT)])
    slurm.cancel(list(slurm.in_queue(outdated).values()))


def enqueue(
    study: Study, cluster: Cluster, jobs: Sequence[QueuedJob], mounts: Sequence[Path]
) -> dict[Job, str]:
    """Return SLURM's ids for the study's jobs that are now in its queue. `mounts` are the report's."""
    report, small = study.own_job(REPORT), _smallest_request(study, cluster)
    report.reset(dump_yaml(study.config.model_dump(mode="json") | {"out": str(study.folder)}))
    last = render_script(report, small, 1, mounts, saves=False)
    write_atomically(report.script_file, last)
    for each in jobs:
        write_atomically(each.job.script_file, each.script)
    everything = [study.job(*task) for task in study.tasks()]
    if cluster.max_jobs or backlog.waiting(study):
        for each in jobs:
            backlog.add(study, each.job, each.script, each.after)
        backlog.add(study, report, last, None)
        header = render_header(study.own_job(backlog.FEEDER), small, 1, saves=False)
        backlog.feed(study, header, cluster.max_jobs or _NO_LIMIT)
        return slurm.in_queue(everything)

    ids = slurm.in_queue(everything)
    for count, each in enumerate(jobs):
        try:
            ids[each.job] = slurm.enqueue(each.script, [ids[job] for job in each.after if job in ids])
        except slurm.SlurmError as error:
            raise UserError(f"{error}\n{count} of {len(jobs)} jobs are queued. {_ADVICE}") from None
        each.job.record(Receipt(slurm_id=ids[each.job]))
    try:
        report.record(Receipt(slurm_id=slurm.enqueue(last, list(ids.values()), however_they_end=True)))
    except slurm.SlurmError as error:
        raise UserError(
            f"{error}\nAll the jobs are queued, but for the report. Run `ambilm report` later."
        ) from None
    return ids


_ADVICE = "Submit again for the rest. If the site limits your jobs, first set `max_jobs` in the profile."


def _smallest_request(study: Study, cluster: Cluster) -> Cluster:
    """One core and no GPU for the study's own jobs, unless the partition takes no job without a GPU."""
    request = cluster.for_evaluation(1).without_gpus()
    try:
        slurm.check_requests([render_header(study.own_job(REPORT), request, 1, saves=False) + "true\n"])
    except slurm.SlurmError:
        return cluster.for_evaluation(1)
    return request

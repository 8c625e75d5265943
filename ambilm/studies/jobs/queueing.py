"""Giving a study's jobs to SLURM, with a last one that writes the report or, after trials, goes on."""

from collections.abc import Sequence

from ambilm.cluster import slurm
from ambilm.cluster.job import Launch
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import render_header, render_script
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.yaml import dump_yaml
from ambilm.studies.config import FORMAT
from ambilm.studies.job import REPORT, TUNE, Job, Receipt, in_queue
from ambilm.studies.jobs import backlog
from ambilm.studies.jobs.batch import Batch
from ambilm.studies.study import Study

_NO_LIMIT = 10**9


def make_room(study: Study, due: Sequence[Job]) -> None:
    """Withdraw earlier submissions of the `due` jobs, such as a blocked one that SLURM has yet to drop."""
    # Without a feeder, what waits was left by a lost one, or belongs to a copy's original.
    if not backlog.stop_feeder(study):
        backlog.remove(study, backlog.waiting(study))
    backlog.remove(study, outdated := [*due, study.own_job(REPORT), study.own_job(TUNE)])
    slurm.cancel(list(in_queue(outdated).values()))


def enqueue(own: Batch, trials: Batch | None) -> dict[Job, str]:
    """Queue the `trials` if there are any, or else the study's `own` jobs. Return the ids that SLURM has."""
    study, batch, cluster = own.study, trials or own, own.site.cluster
    assert cluster
    _write_own_jobs(own, trials, cluster)
    last = study.own_job(TUNE if trials else REPORT)
    everything = [study.job(*task) for task in batch.study.tasks()]
    if cluster.max_jobs or backlog.waiting(study):
        add_to_backlog(batch, last)
        backlog.feed(study)
        return in_queue(everything)

    ids = in_queue(everything)
    for count, job in enumerate(batch.due):
        write_atomically(job.script_file, script := batch.script(job))
        try:
            ids[job] = slurm.enqueue(script, [ids[each] for each in batch.after(job) if each in ids])
        except slurm.SlurmError as error:
            raise UserError(f"{error}\n{count} of {len(batch.due)} jobs are queued. {_ADVICE}") from None
        job.record(Receipt(slurm_id=ids[job]))
    try:
        slurm_id = slurm.enqueue(last.script_file.read_text(), list(ids.values()), however_they_end=True)
    except slurm.SlurmError as error:
        lack = "the report. Run `ambilm report` later"
        if trials:
            lack = "those that follow the trials. Submit again later"
        raise UserError(f"{error}\nAll the jobs are queued, but for {lack}.") from None
    last.record(Receipt(slurm_id=slurm_id))
    return ids


def add_to_backlog(batch: Batch, last: Job) -> None:
    """`last` follows them all, and has its script already."""
    for job in batch.due:
        write_atomically(job.script_file, script := batch.script(job))
        backlog.add(batch.study, job, script, batch.after(job))
    backlog.add(batch.study, last, last.script_file.read_text(), None)


def _write_own_jobs(own: Batch, trials: Batch | None, cluster: Cluster) -> None:
    """The settings and scripts of the report, the feeder and any job that follows the trials."""
    study, small = own.study, _smallest_request(own.study, cluster)
    settings = study.config.model_dump(mode="json") | {"out": str(study.folder)}
    entries = [*study.evaluations.values(), *(each.by for each in study.searches.values() if each.by)]
    mounts = [
        study.folder,
        *study.files(),
        *(path for each in entries for path in each.paths() if path.exists()),
    ]
    mounts += [path for cell in study.cells for path in own.mounts(study.job(cell))]
    (report := study.own_job(REPORT)).reset(dump_yaml(settings))
    write_atomically(
        report.script_file,
        render_script(report.files, Launch(report.command(), nodes=1, mounts=mounts), small),
    )
    header = render_header(study.own_job(backlog.FEEDER).files, small)
    backlog.write_feeder(study, header, cluster.max_jobs or _NO_LIMIT)
    if trials:
        job, profile = study.own_job(TUNE), cluster.model_dump(mode="json")
        job.reset(dump_yaml({"format": FORMAT, "study": settings, "cluster": profile}))
        mounts += [path for batch in (own, trials) for each in batch.due for path in batch.mounts(each)]
        write_atomically(
            job.script_file,
            render_script(job.files, Launch(job.command(), nodes=1, mounts=mounts), small)
            + backlog.then_feed(study),
        )


_ADVICE = "Submit again for the rest. If the site limits your jobs, first set `max_jobs` in the profile."


def _smallest_request(study: Study, cluster: Cluster) -> Cluster:
    """One core and no GPU for the study's own jobs, unless the partition takes no job without a GPU."""
    request = cluster.for_evaluation(1).without_gpus()
    try:
        slurm.check_requests([render_header(study.own_job(REPORT).files, request) + "true\n"])
    except slurm.SlurmError:
        return cluster.for_evaluation(1)
    return request

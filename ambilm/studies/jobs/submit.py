"""Starting whatever a study still lacks, on SLURM or on this machine."""

import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError, error_prefix
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.io.storage import is_url
from ambilm.runs.checkpoints import checkpoint_paths
from ambilm.settings import dump_yaml
from ambilm.studies.cluster import Cluster
from ambilm.studies.job import TRAIN, Job, Receipt, submitting
from ambilm.studies.jobs import slurm
from ambilm.studies.jobs.checks import check_inputs, check_nodes_can_start, refuse_changes, refuse_orphans
from ambilm.studies.jobs.local import LocalJob, run_locally
from ambilm.studies.jobs.script import check_syntax, render_script
from ambilm.studies.jobs.status import JobStatus, in_queue, status
from ambilm.studies.jobs.tracking import Unreachable, child_tags, open_parent, tracking_uri
from ambilm.studies.planning.resolve import Resolved, resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study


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
) -> list[Submission]:
    """Start every job that is neither done nor under way. Nothing starts unless all pass their checks.

    With a cluster this returns once they are queued. Without one it runs them, `jobs` at a time and each
    training on `nproc` processes, and returns when they have ended: `status` then says how.
    """
    if jobs < 1 or (cluster and jobs > 1):
        raise UserError(
            "--jobs is how many jobs run at once on this machine: 1 or more, and without --cluster."
        )
    runs = resolve(study, cluster, Workloads(study.config, needs_data=not dry_run), nproc)
    ids: dict[Job, str] = {}
    with nullcontext() if dry_run else submitting(study.folder):
        states = {study.job(runs[each.run].cell, each.task): each for each in status(study)}
        due = _due(study, states, bool(cluster), dry_run)
        check_inputs(study, runs, due, warn=dry_run)
        ranks = {job: _ranks(study, runs[job.run_name], job.task, cluster, nproc) for job in due}
        scripts = {job: _script(study, runs[job.run_name], job, cluster, ranks[job]) for job in due}
        if cluster and due:
            check_syntax(scripts[due[0]])
            check_nodes_can_start(cluster, list(scripts.values()), warn=dry_run)
        if due and not dry_run:
            _prepare(study, runs, due, cluster)
            if cluster:
                ids = _enqueue(study, runs, scripts, states)
            else:
                _run_here(study, runs, ranks, jobs)
    return [Submission(job.run_name, job.task, scripts[job], ids.get(job)) for job in due]


def _due(study: Study, states: Mapping[Job, JobStatus], queued: bool, dry_run: bool) -> list[Job]:
    due = []
    for cell, task in study.tasks():
        job = study.job(cell, task)
        entry = states[job]
        if entry.state == "unknown" and not dry_run:
            raise UserError("SLURM cannot be asked which jobs are still running, so nothing was started.")
        if entry.active and not queued and not dry_run:
            raise UserError(f"{job.name} is in SLURM's queue. Give --cluster, or cancel the study.")
        has_output = entry.state == "done" or (task == TRAIN and checkpoint_paths(cell.run))
        if has_output or entry.active:
            refuse_changes(study, cell, task)
        if has_output:
            refuse_orphans(study, cell, task)
        if not entry.active and entry.state not in ("done", "not applicable"):
            due.append(job)
    return due


def _ranks(study: Study, run: Resolved, task: str, cluster: Cluster | None, nproc: int | None) -> int:
    if task == TRAIN:
        return run.ranks
    with error_prefix(f"In the evaluation '{task}' of {run.cell.name}"):
        return study.evaluations[task].ranks(run.config.model, cluster.node_ranks if cluster else None, nproc)


def _script(study: Study, run: Resolved, job: Job, cluster: Cluster | None, ranks: int) -> str:
    if not cluster:
        return shlex.join([sys.executable, "-m", *job.command(ranks)]) + "\n"
    named = [source.path for source in run.config.data.sources if not is_url(source.path)]
    model = run.config.init_from if job.task == TRAIN else study.evaluations[job.task].second_model()
    if model and Path(model).exists():
        named.append(model)
    mounts = [study.folder, *(Path(path).expanduser().absolute() for path in named)]
    if job.task == TRAIN:
        return render_script(job, cluster, run.nodes, mounts, saves=True)
    entry = study.evaluations[job.task]
    return render_script(job, cluster, 1, mounts + entry.paths(), saves=entry.saves)


def _prepare(study: Study, runs: Mapping[str, Resolved], due: Sequence[Job], cluster: Cluster | None) -> None:
    parent = None
    if study.cells[0].config.tracking.enabled:
        if cluster and tracking_uri(study).startswith("sqlite:"):
            if any("MLFLOW_TRACKING_URI=" in line for line in cluster.setup):
                raise UserError(
                    "Only the profile's `setup` sets MLFLOW_TRACKING_URI, so the study and its runs would "
                    "go to different stores. Export it where you submit, too."
                )
            say("warning: SQLite is unsafe on many shared filesystems. Set MLFLOW_TRACKING_URI to a server.")
        try:
            parent = open_parent(study)
        except Unreachable as error:
            say(f"warning: {error}\nThe study goes ahead, and `ambilm sync` can send it later.")
    slurm.cancel(list(in_queue(due).values()))  # a blocked job stays there until SLURM gets round to it
    for job in due:
        run = runs[job.run_name]
        if job.task == TRAIN:
            settings = run.config.model_dump(mode="json")
            settings["tracking"]["tags"] |= child_tags(study, run.cell, parent)
            if matched := study.matched_budget(run.cell):
                settings["tracking"]["tags"]["matched_to"] = matched
        else:
            settings = study.evaluation_settings(run.cell, job.task)
        job.reset(dump_yaml(settings))


def _enqueue(
    study: Study, runs: Mapping[str, Resolved], scripts: Mapping[Job, str], states: Mapping[Job, JobStatus]
) -> dict[Job, str]:
    """Queue each job behind its prerequisites. Return SLURM's ids, with those of the jobs already there."""
    ids = {job: entry.slurm_id for job, entry in states.items() if entry.active and entry.slurm_id}
    for count, (job, script) in enumerate(scripts.items()):
        write_atomically(job.script_file, script)
        before = study.prerequisites(runs[job.run_name].cell, job.task)
        try:
            ids[job] = slurm.enqueue(script, [ids[each] for each in before if each in ids])
        except slurm.SlurmError as error:
            progress = f"{count} of {len(scripts)} jobs are queued"
            raise UserError(f"{error}\n{progress}. Submit again for the rest.") from None
        job.record(Receipt(slurm_id=ids[job]))
    return ids


def _run_here(study: Study, runs: Mapping[str, Resolved], due: Mapping[Job, int], width: int) -> None:
    """`due` has each job's number of processes."""
    local_jobs = []
    for job in due:
        run = runs[job.run_name]
        after = [each for each in study.prerequisites(run.cell, job.task) if each in due]
        local_jobs.append(LocalJob(job, after, due[job]))
        job.record(Receipt(host=socket.gethostname(), pid=os.getpid()))
    say(f"Running {len(due)} jobs here, with their logs in {study.folder / 'jobs'}.")
    run_locally(local_jobs, width)

"""Starting whatever a study still lacks, on SLURM or on this machine."""

import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError, error_prefix
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.io.storage import is_url
from ambilm.io.yaml import dump_yaml
from ambilm.runs.checkpoints import last_saved
from ambilm.studies.cluster import Cluster
from ambilm.studies.job import TRAIN, Job, Receipt, submitting
from ambilm.studies.jobs.checks import (
    check_inputs,
    check_nodes_can_start,
    check_packages,
    check_weights_exist,
    refuse_changes,
    refuse_new_budget,
    refuse_orphans,
    warn_of_unscored,
)
from ambilm.studies.jobs.local import LocalJob, run_locally
from ambilm.studies.jobs.queueing import QueuedJob, enqueue, make_room
from ambilm.studies.jobs.script import check_syntax, render_script
from ambilm.studies.jobs.status import JobStatus, status
from ambilm.studies.jobs.tracking import Unreachable, child_tags, close_parent, open_parent, tracking_uri
from ambilm.studies.planning.resolve import Resolved, resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study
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
    """
    if jobs < 1 or (cluster and jobs > 1):
        raise UserError(
            "--jobs is how many jobs run at once on this machine: 1 or more, and without --cluster."
        )
    chosen = study.select([only] if isinstance(only, str) else only or ["*"])
    runs = resolve(study, cluster, Workloads(study.config, needs_data=not dry_run), nproc)
    ids: dict[Job, str] = {}
    with nullcontext() if dry_run else submitting(study.folder):
        states = {study.job(runs[each.run].cell, each.task): each for each in status(study)}
        due = [job for job in _due(study, states, bool(cluster), dry_run) if job in chosen]
        check_inputs(study, runs, due, warn=dry_run)
        check_weights_exist(study, runs, due)
        warn_of_unscored(study, due)
        check_packages(study, due, cluster, warn=dry_run)
        ranks = {job: _ranks(study, runs[job.run_name], job.task, cluster, nproc) for job in due}
        scripts = {job: _script(study, runs[job.run_name], job, cluster, ranks[job]) for job in due}
        if cluster and due:
            check_syntax(scripts[due[0]])
            check_nodes_can_start(cluster, list(scripts.values()), warn=dry_run)
        if not dry_run:
            _note_moved_corpora(runs)
        if due and not dry_run:
            _prepare(study, runs, due, cluster)
            unfinished = {job for job, entry in states.items() if entry.active or job in scripts}
            after = {job: _waits_for(study, runs[job.run_name], job.task, unfinished) for job in due}
            if cluster:
                queued = [QueuedJob(job, scripts[job], after[job]) for job in due]
                ids = enqueue(study, cluster, queued, _study_mounts(study))
            else:
                _run_here(study, [LocalJob(job, after[job], ranks[job]) for job in due], jobs)
    return [Submission(job.run_name, job.task, scripts[job], ids.get(job)) for job in due]


def _due(study: Study, states: Mapping[Job, JobStatus], queued: bool, dry_run: bool) -> list[Job]:
    due: dict[Job, None] = {}
    for cell, task in study.tasks():
        job = study.job(cell, task)
        entry = states[job]
        if entry.state == "unknown" and not dry_run:
            raise UserError("SLURM cannot be asked which jobs are still running, so nothing was started.")
        if entry.active and not queued and not dry_run:
            raise UserError(f"{job.name} is in SLURM's queue. Give --cluster, or cancel the study.")
        has_output = entry.state in ("done", "stale") or (task == TRAIN and bool(last_saved(cell.run)))
        if has_output or entry.active:
            refuse_changes(study, cell, task)
        if entry.active and task == TRAIN:
            refuse_new_budget(study, cell)
        if has_output:
            refuse_orphans(study, cell, task)
        # An evaluation that is done or waiting is of weights that more training will replace.
        retrained = task != TRAIN and any(each in due for each in study.prerequisites(cell, task))
        outdated = retrained and entry.state != "not applicable"
        if outdated or not (entry.active or entry.state in ("done", "not applicable")):
            due[job] = None
    return list(due)


def _waits_for(study: Study, run: Resolved, task: str, unfinished: set[Job]) -> list[Job]:
    return [each for each in study.prerequisites(run.cell, task) if each in unfinished]


def _study_mounts(study: Study) -> list[Path]:
    inputs = [path for entry in study.evaluations.values() for path in entry.paths() if path.exists()]
    return [study.folder, *inputs]


def _ranks(study: Study, run: Resolved, task: str, cluster: Cluster | None, nproc: int | None) -> int:
    if task == TRAIN:
        return run.ranks
    with error_prefix(f"In the evaluation '{task}' of {run.cell.name}"):
        return study.evaluations[task].ranks(
            run.config.model, cluster.evaluation.ranks if cluster else None, nproc
        )


def _script(study: Study, run: Resolved, job: Job, cluster: Cluster | None, ranks: int) -> str:
    if not cluster:
        return shlex.join([sys.executable, "-m", *job.command(ranks)]) + "\n"
    entry = study.evaluations.get(job.task)
    named = [source.path for source in run.config.data.sources if not is_url(source.path)]
    model = entry.second_model() if entry else run.config.init_from
    if local := model and Path(model).expanduser().exists():
        named.append(str(model))
    from_hub = (model and not local and model not in study.objectives) or (entry and entry.config.uses_hub())
    if from_hub and (cache := Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()).is_dir():
        named.append(str(cache))
    mounts = [study.folder, *(Path(path).expanduser().absolute() for path in named)]
    if not entry:
        return render_script(job, cluster, run.nodes, mounts, saves=True)
    # A benchmark's file may need others beside it: a task's own code, or the answers.
    mounts += [
        path.parent if entry.method == "zeroshot" and path.is_file() else path for path in entry.paths()
    ]
    with error_prefix(f"In the evaluation '{job.task}'"):
        return render_script(job, cluster.for_evaluation(ranks), 1, mounts, saves=entry.saves)


def _note_moved_corpora(runs: Mapping[str, Resolved]) -> None:
    """An evaluation looks for the held-out text where the run's config says."""
    for run in runs.values():
        if run.workload.data and (folder := run.cell.run).exists() and last_saved(folder):
            settings, sources = folder.settings(), sources_of(run.workload.data)
            if settings["data"]["sources"] != (now := [source.model_dump() for source in sources]):
                settings["data"]["sources"] = now
                write_atomically(folder.config_file, dump_yaml(settings))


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
    make_room(study, due)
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


def _run_here(study: Study, jobs: Sequence[LocalJob], width: int) -> None:
    for each in jobs:
        each.job.record(Receipt(host=socket.gethostname(), pid=os.getpid()))
    say(f"Running {len(jobs)} jobs here, with their logs in {study.folder / 'jobs'}.")
    try:
        run_locally(jobs, width)
    finally:
        if study.cells[0].config.tracking.enabled:
            with suppress(Unreachable):  # opening it has warned already
                close_parent(study)

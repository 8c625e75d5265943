"""What is checked before a study reaches the queue, beyond its settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.errors import UserError, error_prefix
from ambilm.io.progress import say
from ambilm.runs.checkpoints import checkpoint_path, checkpoint_paths
from ambilm.settings import read_yaml
from ambilm.studies.cluster import Cluster
from ambilm.studies.evaluations import stored_entry
from ambilm.studies.job import TRAIN, Job
from ambilm.studies.jobs import slurm
from ambilm.studies.planning.resolve import Resolved
from ambilm.studies.study import Cell, Study
from ambilm.training.preflight import resolve_config


def refuse_changes(study: Study, cell: Cell, task: str) -> None:
    """Refuse a job whose existing results came from other settings than the study file now gives."""
    job = study.job(cell, task)
    if not job.settings_file.is_file():
        return
    stored = read_yaml(job.settings_file)
    if task == TRAIN:
        changes, fix = _training_changes(study, cell, stored), f"remove {cell.run.path} to train it afresh"
    else:
        changes, fix = _evaluation_changes(study, cell, task, stored), "give the evaluation a new label"
    if changes:
        details = ", ".join(f"{key}={before!r} (now {now!r})" for key, before, now in changes)
        raise UserError(f"{job.name} ran with {details}. Change the study back, or {fix}.")


def _training_changes(study: Study, cell: Cell, stored: Mapping[str, Any]) -> list[Change]:
    derived = {"fork_from"}  # `submit` works these out from the rest
    if cell.trunk:
        derived.add("init_from")
    if study.matched_to(cell):
        derived |= {"train.steps", "train.tokens"}
    changes = forbidden_changes(stored, cell.config, MayChange.ALWAYS)
    changes = [each for each in changes if each.key not in derived]
    match = Change("match", stored["tracking"]["tags"].get("matched_to"), study.matched_budget(cell))
    return changes if match.before == match.now else [*changes, match]


def _evaluation_changes(study: Study, cell: Cell, label: str, stored: dict[str, Any]) -> list[Change]:
    now = study.evaluations[label]
    if stored["method"] != now.method:
        return [Change("method", stored["method"], now.method)]
    before = stored_entry(study.job(cell, label).settings_file, stored)
    values = before.config.model_dump(mode="json")
    if (second := study.second_run(cell, label)) and Path(before.second_model() or "").name == second.name:
        values[str(now.config.second_model_key)] = now.second_model()  # the job was given that run's folder
    return forbidden_changes(values, now.config, MayChange.ALWAYS)


def refuse_orphans(study: Study, cell: Cell, task: str) -> None:
    """Refuse a job whose results came from a run that has since been removed, and would be retrained."""
    for source in study.prerequisites(cell, task):
        if not checkpoint_paths(source.run):
            made = cell.run.path if task == TRAIN else f"its result in {cell.run.path / 'evaluations'}"
            name = study.job(cell, task).name
            raise UserError(f"{name} came from {source.run_name}, which is gone. Remove {made} too.")


def check_inputs(study: Study, runs: Mapping[str, Resolved], due: Sequence[Job], warn: bool) -> None:
    """All that training checks when it starts, also for finished runs, whose corpus must not have changed."""
    for run in runs.values():
        if run.workload.data:
            # An ending that has yet to start may fork from a checkpoint that is still to be written.
            trunk = None if checkpoint_paths(run.cell.run) else run.cell.trunk
            config = run.config.model_copy(update={"fork_from": None}) if trunk else run.config
            with error_prefix(f"In the run {run.cell.name}"):
                resolve_config(config, run.cell.run, run.ranks)
            if trunk:
                _check_fork_point(study, runs[trunk.name], run, due)
    for job in due:
        if job.task != TRAIN:
            _check_own_inputs(study, runs[job.run_name], job.task)
    labels = dict.fromkeys(job.task for job in due if job.task != TRAIN)
    readers = {path: label for label in reversed(labels) for path in study.evaluations[label].paths()}
    for path, label in readers.items():
        with _only_warn(warn):
            if not path.exists():
                raise UserError(f"The evaluation '{label}' reads {path}, which does not exist.")
    for label in () if warn else labels:
        _open_inputs(study, label)


def check_nodes_can_start(cluster: Cluster, scripts: Sequence[str], warn: bool) -> None:
    with _only_warn(warn):
        image = cluster.container and cluster.container.image
        if image and image.endswith((".sif", ".sqsh")) and "://" not in image and not Path(image).is_file():
            raise UserError(f"The profile's image {image} does not exist.")
    with _only_warn(warn):
        if not slurm.available():
            raise UserError(
                "There is no sbatch here. Submit from the cluster's login node, or leave out --cluster."
            )
        slurm.check_requests(scripts)


def _check_own_inputs(study: Study, run: Resolved, label: str) -> None:
    """What an evaluation takes from the study itself: held-out text, a length, and a second model."""
    config, data = study.evaluations[label].config, run.workload.data
    if config.reads_holdout() and data and (len(data.corpora) > 1 or not data.corpora[0].tokens("holdout")):
        raise UserError(f"The evaluation '{label}' needs `data`, or else a single corpus with held-out text.")
    longest, most = config.longest_input(), run.workload.spec.max_positions
    if longest and data and longest > most:
        raise UserError(
            f"The evaluation '{label}' reads {longest} tokens, and {run.cell.name} at most {most}."
        )
    second = study.second_run(run.cell, label)
    refusal = second and config.second_model_refusal(second.objective, second.config.objective.abilities())
    if refusal:
        raise UserError(f"In the evaluation '{label}': {refusal}")


def _open_inputs(study: Study, label: str) -> None:
    """Read what an evaluation takes from outside the study, as its job will after the training."""
    entry = study.evaluations[label]
    try:
        entry.read_inputs(without_second_model=entry.second_model() in study.objectives)
    except UserError as error:
        key = entry.config.second_model_key
        hint = f" `{key}` can also be an objective of the study." if key else ""
        raise UserError(f"In the evaluation '{label}': {error}{hint}") from None


def _check_fork_point(study: Study, trunk: Resolved, ending: Resolved, due: Sequence[Job]) -> None:
    """Refuse an ending that forks from a checkpoint which its trunk neither has nor will keep.

    That can happen when the ending is added to the study after the trunk has started.
    """
    step, job = ending.first_step, study.job(trunk.cell)
    paths, wanted = checkpoint_paths(trunk.cell.run), checkpoint_path(trunk.cell.run, step)
    if job in due:
        sure = not paths or paths[-1] < wanted or wanted in paths
    else:
        told = read_yaml(job.settings_file)["checkpoint"]["milestones"] if job.settings_file.is_file() else []
        kept = step in told or step == trunk.config.optimizer.decay_start(trunk.steps)
        finished = checkpoint_path(trunk.cell.run, trunk.steps) in paths
        sure = wanted in paths if finished else kept
    if not sure:
        raise UserError(
            f"{ending.cell.name} forks at step {step}, which {trunk.cell.name} does not keep. Give the "
            "ending its trunk's budget and decay, or remove the trunk's folder to train it afresh."
        )


@contextmanager
def _only_warn(warn: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not warn:
            raise
        say(f"warning: {error}")

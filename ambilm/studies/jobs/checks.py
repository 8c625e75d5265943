"""What is checked before a study reaches the queue, beyond its settings."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import check_image, check_slurm_accepts
from ambilm.errors import UserError, error_prefix
from ambilm.evaluation.texts import TextEvaluation, require_parts
from ambilm.io.progress import say
from ambilm.objectives import Abilities
from ambilm.records.corpus_id import describe_corpora
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import checkpoint_paths, last_saved
from ambilm.studies.job import TRAIN, Job
from ambilm.studies.outcomes import outcomes
from ambilm.studies.planning.resolve import Resolved
from ambilm.studies.study import Study
from ambilm.training.preflight import resolve_config
from ambilm.training.restart import checkpoints_up_to, plateau_step


def check_inputs(study: Study, runs: Mapping[str, Resolved], due: Sequence[Job], warn: bool) -> None:
    """All that training checks when it starts, also for finished runs, whose corpus must not have changed."""
    for run in runs.values():
        with error_prefix(f"In the run {run.cell.name}"):
            if run.workload.data and study.job(run.cell) in due:
                if run.cell.trial_of and not all(corpus.has_parts for corpus in run.workload.data.corpora):
                    raise UserError(
                        "Tuning needs held-out documents. Prepare the corpus with a larger --holdout."
                    )
                _check_training(study, runs, run, due)
            elif run.workload.data and (record := last_saved(run.cell.run)) and record.data:
                now = run.workload.data.identity()
                if record.data != now:
                    raise UserError(
                        f"It was trained on another corpus: data.sources was "
                        f"{describe_corpora(record.data)}, now {describe_corpora(now)}."
                    )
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


def is_passed(run: Resolved, task: str) -> bool:
    """Whether this is an evaluation along training, of a step that the run is past and did not keep."""
    if (step := run.scored_steps.get(task)) is None:
        return False
    saved = checkpoints_up_to(run.cell.run, plateau_step(run.cell.run, run.steps))
    return bool(saved) and saved[-1].step > step and step not in [each.step for each in saved]


def warn_of_unscored(study: Study, due: Sequence[Job]) -> None:
    """An objective of one's own that declares no abilities would be trained, and then never scored."""
    for objective, cell in {cell.objective: cell for cell in study.cells if study.job(cell) in due}.items():
        if study.evaluations and all(study.refusal(cell, label) for label in study.evaluations):
            reason = study.refusal(cell, next(iter(study.evaluations)))
            hint = (
                " Its class needs an `abilities()`."
                if cell.config.objective.abilities() == Abilities()
                else ""
            )
            say(f"warning: no evaluation applies to '{objective}'. {reason}{hint}")


def check_weights_exist(study: Study, runs: Mapping[str, Resolved], due: Sequence[Job]) -> None:
    """Refuse an evaluation of a run that has finished and been cleared of its weights."""
    if not (evaluations := [job for job in due if job.task != TRAIN]):
        return  # `outcomes` reads every evaluation's input files
    cleared = {name for name, outcome in outcomes(study).items() if not outcome.has_weights}
    for job in evaluations:
        for needed in study.prerequisites(runs[job.run_name].cell, job.task):
            if needed.run_name in cleared and needed not in due:
                raise UserError(
                    f"{job.name} needs the last checkpoint of {needed.run_name}, which is gone or damaged. "
                    "Put it back, or pick other jobs with --only."
                )


def check_packages(study: Study, due: Sequence[Job], cluster: Cluster | None, warn: bool) -> None:
    """Only where the jobs will run this very Python."""
    if not (cluster and (cluster.container or cluster.python not in (None, sys.executable))):
        for label in dict.fromkeys(job.task for job in due if job.task != TRAIN):
            with _only_warn(warn):
                if message := study.evaluations[label].config.missing_package():
                    raise UserError(f"In the evaluation '{label}': {message}")


def check_nodes_can_start(cluster: Cluster, scripts: Sequence[str], warn: bool) -> None:
    with _only_warn(warn):
        check_image(cluster)
    with _only_warn(warn):
        check_slurm_accepts(scripts)


def _check_training(study: Study, runs: Mapping[str, Resolved], run: Resolved, due: Sequence[Job]) -> None:
    """An ending that starts, or starts again, may fork from a checkpoint that is still to be written."""
    folder = run.cell.run
    if not (run.cell.trunk and run.parent) or (
        checkpoint_paths(folder) and plateau_step(folder, run.steps) != 0
    ):
        resolve_config(run.config, folder, run.ranks)
    else:
        resolve_config(run.config, folder, run.ranks, parent_is_due=True)
        _check_fork_point(study, runs[run.parent], run, due)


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
        if isinstance(config := entry.config, TextEvaluation) and config.part != "all" and config.data:
            require_parts(config)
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
    plateau = plateau_step(trunk.cell.run, trunk.steps) if job in due else None
    saved = checkpoints_up_to(trunk.cell.run, plateau)
    there = any(each.step == step and each.resumable for each in saved)
    if job in due:
        sure = there or not saved or saved[-1].step < step
    else:
        told = RunRecord.read(job.settings_file).checkpoint.milestones if job.settings_file.is_file() else ()
        kept = step in told or step == trunk.config.optimizer.decay_start(trunk.steps)
        finished = (record := last_saved(trunk.cell.run)) and record.finished
        sure = there if finished else kept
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

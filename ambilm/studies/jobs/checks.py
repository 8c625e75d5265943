"""What is checked before a study's jobs start, beyond their settings."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from ambilm.cluster.job import JobId
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import check_image, check_slurm_accepts, check_syntax
from ambilm.errors import UserError, error_prefix
from ambilm.evaluation.texts import TextEvaluation, require_parts
from ambilm.io.progress import say
from ambilm.objectives import Abilities
from ambilm.records.corpus_id import describe_corpora
from ambilm.records.run import RunRecord
from ambilm.studies.diff import StudyDiff
from ambilm.studies.evaluations import Entry
from ambilm.studies.graph import Study
from ambilm.studies.jobs.batch import Batch
from ambilm.studies.kinds.base import JobSpec, Site
from ambilm.studies.kinds.evaluation import Scoring
from ambilm.studies.kinds.training import Training
from ambilm.studies.planning.exports import export_cautions
from ambilm.studies.planning.resolve import Resolved
from ambilm.studies.tuning.choices import FILE
from ambilm.studies.tuning.fairness import require_other_items
from ambilm.training.preflight import resolve_config
from ambilm.training.restart import checkpoints_up_to, plateau_step


def check_corpora(diff: StudyDiff, site: Site) -> None:
    """Refuse a corpus that is not the one that a run was trained on, or that its objective was tuned on."""
    study = diff.study
    for name, run in site.runs.items():
        if run.workload.data is None:
            continue
        now = run.workload.data.identity()
        for label in run.cell.tuning.sources.values():
            choice = study.choices.get(label)
            reads_as_its_trials = run.cell.config.data.sources == study.searches[label].base.data.sources
            if reads_as_its_trials and choice and choice.data and choice.data != now:
                corpora = f"{describe_corpora(choice.data)}, now {describe_corpora(now)}"
                fix = f"To tune it again, remove {study.folder / FILE} and its trials' folders."
                raise UserError(f"{label} was tuned on another corpus: {corpora}. {fix}")
        saved = diff.snapshot.run(name).saved
        if saved and saved.data and saved.data != now:
            raise UserError(
                f"In the run {name}: It was trained on another corpus: data.sources was "
                f"{describe_corpora(saved.data)}, now {describe_corpora(now)}."
            )


def checked_batch(diff: StudyDiff, site: Site, jobs: Sequence[JobSpec], dry_run: bool) -> Batch:
    """Make all the checks that the jobs would make as they start. A dry run only warns of what is absent."""
    jobs = [job for job in jobs if not _is_passed(job, diff, site)]
    due = {job.id for job in jobs}
    entries: dict[str, Entry] = {}
    for job in jobs:
        if isinstance(job, Training):
            with error_prefix(f"In the run {job.cell.name}"):
                _check_training(diff, site, site.runs[job.cell.name], due)
        elif isinstance(job, Scoring):
            _check_scoring(job, site.runs[job.cell.name])
            entries.setdefault(job.entry.base, job.entry)
    for entry in entries.values():
        _check_input_files(diff.study, entry, dry_run)
    if jobs and diff.study.searches and not dry_run:
        _check_items_apart(diff.study, site, jobs)
    for job in jobs:
        if not job.trains:
            _check_weights_exist(diff, job, due)
    _warn_of_unscored(diff.study, due)
    starting = [
        cell for cell in diff.study.cells if cell.training in due and not diff.snapshot.run(cell.name).exists
    ]
    for caution in export_cautions(site.runs[cell.name] for cell in starting):
        say(caution)
    for entry in entries.values():
        with _only_warn(dry_run):
            _check_packages(entry, site.cluster)
    batch = Batch(diff, site, jobs)
    if site.cluster and jobs:
        scripts = list(batch.scripts.values())
        check_syntax(scripts[0])
        with _only_warn(dry_run):
            check_image(site.cluster)
        with _only_warn(dry_run):
            check_slurm_accepts(scripts)
    return batch


def _is_passed(job: JobSpec, diff: StudyDiff, site: Site) -> bool:
    """Tell whether this is an evaluation along training, of a step that its run is past and did not keep."""
    if not isinstance(job, Scoring):
        return False
    run, work = site.runs[job.cell.name], diff.snapshot.run(job.cell.name).work
    step = run.scored_steps.get(job.entry.label)
    if step is None:
        return False
    kept = [each.step for each in checkpoints_up_to(work, plateau_step(job.cell.run, work, run.steps))]
    return bool(kept) and kept[-1] > step and step not in kept


def _check_training(diff: StudyDiff, site: Site, run: Resolved, due: Collection[JobId]) -> None:
    data, cell = run.workload.data, run.cell
    if data is None:
        return
    if cell.trial_of and not all(corpus.has_parts for corpus in data.corpora):
        raise UserError("Tuning needs held-out documents. Prepare the corpus with a larger --holdout.")
    work = diff.snapshot.run(cell.name).work
    # A fork that starts, or starts again, may need a checkpoint that is still to be written.
    goes_on = work.has_checkpoint_folders and plateau_step(cell.run, work, run.steps) != 0
    forks = bool(cell.trunk and run.parent) and not goes_on
    resolve_config(run.config, cell.run, run.ranks, parent_is_due=forks, work=work, data=data)
    if forks and run.parent:
        _check_fork_point(diff, site.runs[run.parent], run, due)


def _check_fork_point(diff: StudyDiff, trunk: Resolved, ending: Resolved, due: Collection[JobId]) -> None:
    """Refuse an ending that forks from a checkpoint which its trunk neither has nor will keep.

    That can happen when the ending is added to the study after the trunk has started.
    """
    step, state = ending.first_step, diff.snapshot.run(trunk.cell.name)
    if trunk.cell.training in due:
        kept = checkpoints_up_to(state.work, plateau_step(trunk.cell.run, state.work, trunk.steps))
        is_ahead = not kept or kept[-1].step < step
        is_sure = is_ahead or any(each.step == step and each.resumable for each in kept)
    elif trunk.cell.name in diff.outcomes:
        is_sure = state.work.can_resume_at(step)
    else:  # it is under way, and keeps what it was told to
        settings = diff.snapshot.job(trunk.cell.training).record.settings
        milestones = RunRecord.of(settings).checkpoint.milestones if settings else ()
        is_sure = step in milestones or step == trunk.config.optimizer.decay_start(trunk.steps)
    if not is_sure:
        raise UserError(
            f"{ending.cell.name} forks at step {step}, which {trunk.cell.name} does not keep. Give the "
            "ending its trunk's budget and decay, or remove the trunk's folder to train it afresh."
        )


def _check_scoring(job: Scoring, run: Resolved) -> None:
    """Check what an evaluation takes from the study itself: held-out text, a length, and a second model."""
    label, config, data = job.entry.label, job.entry.config, run.workload.data
    if config.reads_holdout() and data and (len(data.corpora) > 1 or not data.corpora[0].tokens("holdout")):
        raise UserError(f"The evaluation '{label}' needs `data`, or else a single corpus with held-out text.")
    longest, most = config.longest_input(), run.workload.spec.max_positions
    if longest and data and longest > most:
        raise UserError(
            f"The evaluation '{label}' reads {longest} tokens, and {run.cell.name} at most {most}."
        )
    second = job.second_run
    refusal = second and config.second_model_refusal(second.objective, second.config.objective.abilities())
    if refusal:
        raise UserError(f"In the evaluation '{label}': {refusal}")


def _check_input_files(study: Study, entry: Entry, dry_run: bool) -> None:
    """Read what an evaluation takes from outside the study, as its job will after the training."""
    for path in entry.paths():
        with _only_warn(dry_run):
            if not path.exists():
                raise UserError(f"The evaluation '{entry.label}' reads {path}, which does not exist.")
    if dry_run:
        return
    config = entry.config
    try:
        if isinstance(config, TextEvaluation) and config.part != "all" and config.data:
            require_parts(config)
        entry.read_inputs(without_second_model=entry.second_model() in study.objectives)
    except UserError as error:
        key = config.second_model_key
        hint = f" `{key}` can also be an objective of the study." if key else ""
        raise UserError(f"In the evaluation '{entry.label}': {error}{hint}") from None


def _check_items_apart(study: Study, site: Site, jobs: Sequence[JobSpec]) -> None:
    by = next((search.by for search in study.searches.values() if search.by), None)
    reported = {job.entry.base: job.entry for job in jobs if isinstance(job, Scoring) and not job.trial_of}
    mixes = [run.workload.data for run in site.runs.values() if run.cell.tuning.sources]
    if reported:
        require_other_items(by, reported.values(), [corpus for mix in mixes if mix for corpus in mix.corpora])


def _check_weights_exist(diff: StudyDiff, job: JobSpec, due: Collection[JobId]) -> None:
    """Refuse a job that needs a run which has finished and been cleared of its weights."""
    for need in job.needs:
        outcome = diff.outcomes.get(need.run)
        if diff.study.jobs[need].trains and outcome and not outcome.has_weights and need not in due:
            raise UserError(
                f"{diff.study.files(job.id).name} needs the last checkpoint of {need.run}, which is gone or "
                "damaged. Put it back, or pick other jobs with --only."
            )


def _warn_of_unscored(study: Study, due: Collection[JobId]) -> None:
    """An objective of one's own that declares no abilities would be trained, and then never scored."""
    last_of_each = {cell.objective: cell for cell in study.cells if cell.training in due}
    for objective, cell in last_of_each.items():
        refusals = [cell.refusal(entry) for entry in study.evaluations.values()]
        if refusals and all(refusals):
            declares_none = cell.config.objective.abilities() == Abilities()
            hint = " Its class needs an `abilities()`." if declares_none else ""
            say(f"warning: no evaluation applies to '{objective}'. {refusals[0]}{hint}")


def _check_packages(entry: Entry, cluster: Cluster | None) -> None:
    """What is installed here matters only if the jobs will run this very Python."""
    if cluster and (cluster.container or cluster.python not in (None, sys.executable)):
        return
    message = entry.config.missing_package()
    if message:
        raise UserError(f"In the evaluation '{entry.label}': {message}")


@contextmanager
def _only_warn(warn: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not warn:
            raise
        say(f"warning: {error}")

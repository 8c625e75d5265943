"""A tuned study runs in waves: the trials, then those that widen a grid, and last the study's own runs.

`submit` starts the first wave, and marks the study's jobs as promised. Once a wave has ended, `next_wave`
records the choices and finds the next. On this machine `submit` calls it. Under SLURM a small job does, whose
program this is: `python -m ambilm.studies.jobs.waves SETTINGS.yaml`. That may be in a container without
SLURM's commands, so it only fills the backlog, which its script then feeds to the queue.
"""

import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError, exit_on_error
from ambilm.io.progress import say
from ambilm.records.corpus_id import describe_corpora
from ambilm.runs.checkpoints import last_saved
from ambilm.settings import read_yaml, require_format
from ambilm.studies.config import FORMAT, StudyConfig
from ambilm.studies.edits import refuse_changes
from ambilm.studies.job import REPORT, TRAIN, TUNE, Job, Receipt, in_queue, recorded_jobs, submitting
from ambilm.studies.jobs import backlog
from ambilm.studies.jobs.batch import Batch, Site
from ambilm.studies.jobs.queueing import add_to_backlog
from ambilm.studies.jobs.tracking import parent_for_jobs
from ambilm.studies.outcomes import outcomes
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study, expand
from ambilm.studies.tuning.choices import FILE, read_choices, record_choices
from ambilm.studies.tuning.grid import TRIAL
from ambilm.studies.tuning.trials import trials_of


def settle(study: Study) -> Study:
    """Record the choice of each objective whose trials are over. Returns the study with those values."""
    trials = trials_of(study)
    for cell, task in trials.study.tasks():
        if cell.trial_of in trials.choices:
            refuse_changes(trials.study, cell, task)
    if trials.choices:
        record_choices(study.folder, trials.choices)
    for objective, choice in trials.choices.items():
        say(f"{objective} takes {choice.describe()}.")
    return study.current()


def refuse_retuning(study: Study, workloads: Workloads) -> None:
    """Refuse to tune an objective whose runs have started, and to use a choice from another corpus."""
    recorded = read_choices(study.folder)
    for cell in study.cells:
        search = study.searches.get(objective := cell.own_objective)
        made, data = study.choices.get(objective), workloads.of(cell.config).data
        if (
            search
            and made
            and made.data
            and data
            and cell.config.data.sources == search.base.data.sources
            and made.data != data.identity()
        ):
            fix = f"To tune it again, remove {study.folder / FILE} and its trials' folders."
            raise UserError(
                f"{objective} was tuned on another corpus: {describe_corpora(made.data)}, "
                f"now {describe_corpora(data.identity())}. {fix}"
            )
        if search and objective not in study.choices and last_saved(cell.run):
            if choice := recorded.get(objective):
                cause = f"was tuned with {choice.difference(search.identity(), search.base)}"
            else:
                cause = f"has trained, and {study.folder / FILE} has no choice for {objective}"
            raise UserError(f"{cell.name} {cause}. Change the study back, or give the objective a new label.")


def forget_unlisted(trials: Study) -> None:
    """Clear the receipts of trials from another grid, so that `next_wave` can start them again."""
    listed = {cell.name for cell in trials.cells}
    others = [
        job
        for job in recorded_jobs(trials.name, trials.folder)
        if job.run_name.startswith(TRIAL) and job.run_name not in listed
    ]
    for job in {*others} - in_queue(others).keys():
        job.forget()


def promise(study: Study, jobs: Collection[Job], receipt: Receipt) -> None:
    """Have `jobs`, and no others, start once the trials are over."""
    for job in {*jobs, *_promised(study)}:
        job.record(replace(receipt, after_tuning=True, cancelled=job not in jobs))


def next_wave(study: Study, site: Site) -> Batch:
    """Call it once no trial is running. The last wave is the one whose `study` has no trials as cells."""
    trials = trials_of(study := settle(study))
    begun = {cell.trial_of for cell in trials.study.cells if trials.study.job(cell).receipt()}
    due: list[Job] = []
    for cell, task in trials.study.tasks():
        job, training = trials.study.job(cell, task), trials.study.job(cell)
        ready = task == TRAIN or training in due or training not in trials.lacking
        # One with a receipt has been tried, and failed. Only the objectives that the user asked for go on.
        if job in trials.lacking and ready and not job.receipt() and cell.trial_of in begun:
            if last_saved(cell.run):
                refuse_changes(trials.study, cell, TRAIN)
            due.append(job)
    if due:
        return Batch(trials.study, site, due)
    settled, finished = {cell.name for cell in study.cells if study.is_settled(cell)}, outcomes(study)
    unfinished = [study.job(cell, TRAIN) for cell in study.cells if cell.name not in finished]
    return Batch(study, site, [job for job in _promised(study) if job.run_name in settled], unfinished)


def _promised(study: Study) -> list[Job]:
    jobs = (study.job(cell, task) for cell, task in study.tasks())
    return [job for job in jobs if (each := job.receipt()) and each.after_tuning and not each.cancelled]


def _fill_backlog(file: Path) -> None:
    require_format((values := read_yaml(file)).get("format"), FORMAT, file)
    study, cluster = expand(StudyConfig.parse(values["study"], str(file))), Cluster.parse(values["cluster"])
    with submitting(study.folder):
        batch = next_wave(study, Site(cluster, None, Workloads(study.config, needs_data=True)))
        last = study.own_job(TUNE if batch.study.holds_trials else REPORT)
        backlog.remove(study, [*batch.due, last])
        batch.write_settings(parent_for_jobs(study.current()))
        add_to_backlog(batch, last)


if __name__ == "__main__":
    with exit_on_error():
        _fill_backlog(Path(sys.argv[1]))

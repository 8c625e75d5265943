"""Trials that end with chosen scores, as plain values."""

from ambilm.evaluation.results import Metric
from ambilm.studies.jobs.waves import settle
from tests.records.samples import result_of
from tests.studies.states import checkpoint, diff_of, run_with


def trial_with(cell, loss):
    """A finished trial that has this validation loss, and the same error at infilling."""
    steps = cell.config.train.steps
    infill = result_of("infill", steps, {"error": Metric(loss, higher_is_better=False)})
    return run_with(
        checkpoint(cell, steps, steps), results=[infill], recent=[{"step": steps, "val_loss": loss}]
    )


def tuned(study, loss_of, runs=(), **more):
    """The difference once every trial has run. `loss_of` takes a trial's config."""
    runs = dict(runs)
    while True:
        diff = settle(diff_of(study, runs=runs, **more), dry_run=True)
        ready = [cell for cell in diff.study.trials if diff.study.searches[cell.trial_of].is_ready]
        due = [cell for cell in ready if cell.name not in runs and cell.trial_of not in diff.study.choices]
        if not due:
            return diff
        runs |= {cell.name: trial_with(cell, loss_of(cell.config)) for cell in due}

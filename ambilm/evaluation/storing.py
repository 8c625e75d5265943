"""Making a result of an evaluation's scores, and keeping it in the model's run."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ambilm.errors import UserError
from ambilm.evaluation.base import ResultSettings
from ambilm.evaluation.results import Scores, stored_metrics
from ambilm.io.progress import say
from ambilm.records.provenance import Provenance, Wanted
from ambilm.records.result import OWN_KEYS, Result

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel


def make_result(
    model: "StoredModel", config: ResultSettings, provenance: Provenance, scores: Scores, **details: Any
) -> Result:
    """Make the result of `scores`. `details` are those that ambilm adds to the evaluation's own."""
    taken = scores.details.keys() & {*OWN_KEYS, *details}
    if taken:
        raise UserError(f"ambilm itself stores '{min(taken)}' in a result. Give that detail another name.")
    metrics, items = stored_metrics(scores.metrics)
    return Result(
        name=config.result_name(),
        evaluation=config.registered_name(),
        model=model.name,
        step=model.checkpoint.step if model.checkpoint else None,
        kind=scores.kind,
        told=scores.told,
        metrics=metrics,
        stderr_by=scores.stderr_by,
        settings=config.settings(),
        provenance=provenance,
        in_study=config.in_study,
        details={**scores.details, **details},
        items=items,
    )


def check_replaces(model: "StoredModel", config: ResultSettings, provenance: Provenance) -> None:
    """Refuse, before any work, to put a result with other settings in the place of one of a study's."""
    if config.in_study or not (model.checkpoint and model.run):
        return
    old = model.run.evaluation(config.result_name(), model.checkpoint.step)
    if not (old and old.in_study):
        return
    change = old.provenance.other_settings(provenance)
    if change:
        raise UserError(
            f"A study keeps its result '{old.name}' in this run, with {change}. Give another --name."
        )


def store_result(result: Result, model: "StoredModel") -> Result:
    """Keep a result in the run that `model` belongs to, if any, and in MLflow. A failure only warns.

    It overwrites only a repeat of itself, and any other result of that name is moved aside. A repeat of a
    study's result remains the study's, so the result is returned as it was stored.
    """
    from ambilm.runs.tracking import mirror_once

    run = model.run
    if run is None or result.step is None:
        return result
    try:
        old = run.evaluation(result.name, result.step)
        difference = _difference(old, result) if old else None
        if difference:
            kept = run.retire_result(result.name, result.step)
            say(f"warning: the earlier result '{result.name}' was made with {difference}. It is now {kept}")
        elif old and old.in_study:
            result = replace(result, in_study=True)
        file = run.record_evaluation(result)
    except OSError as error:
        say(f"warning: cannot store the result in {run.path} ({error.strerror}), so keep this output.")
        return result
    say(f"Stored in {file}")
    mirror_once(run)
    return result


def _difference(old: Result, new: Result) -> str | None:
    """Say why `new` may not be a repeat of `old`."""
    stale = old.why_stale(Wanted(new.evaluation, new.provenance))
    if stale:
        return stale.reason
    return None if old.provenance.by_content else "a release that kept no provenance"

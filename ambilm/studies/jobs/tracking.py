"""A study in MLflow: one parent run, with a tagged child for each of its runs, and its scaling curves."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.io.progress import Progress, say
from ambilm.models.parameters import count_parameters
from ambilm.runs import tracking
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import (
    connect,
    default_uri,
    describe_failure,
    find_or_create_run,
    remember_server,
)
from ambilm.studies.job import ATTEMPT, TRAIN, Job
from ambilm.studies.jobs.status import ACTIVE, status
from ambilm.studies.report.inputs import listing_of
from ambilm.studies.report.listing import LISTING_FILE
from ambilm.studies.report.mlflow_curves import NOTE_TAG, STUDY_KEY_TAG, log_laws, redraw_curves
from ambilm.studies.study import Study
from ambilm.studies.tuning.trials import trials_of

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Unreachable(UserError):
    """MLflow failed. The study's folder is the record, so nothing is lost."""


def tracking_uri(study: Study) -> str:
    return study.cells[0].config.tracking.uri or default_uri(study.folder, study.folder)


def parent_for_jobs(study: Study) -> str | None:
    """The id of the study's MLflow run, which is made if need be, for a study that is about to run."""
    if not study.cells[0].config.tracking.enabled:
        (study.folder / LISTING_FILE).unlink(missing_ok=True)  # without it, jobs draw no curves
        return None
    remember_server(study.folder, uri := tracking_uri(study))
    (listing := listing_of(study)).save(study.folder)
    parent = None
    try:
        with _connected(uri) as client:
            client.update_run(parent := _parent(client, study), "RUNNING")
            redraw_curves(client, study.folder, listing)  # without the points that these jobs will replace
    except Unreachable as error:
        say(f"warning: {error}\nThe study goes ahead, and `ambilm sync` can send it later.")
    return parent


def close_parent(study: Study) -> None:
    """End the study's MLflow run, unless some job is still to come."""
    with _connected(tracking_uri(study)) as client:
        _end_if_idle(client, study, _parent(client, study))


def _end_if_idle(client: "MlflowClient", study: Study, parent: str) -> None:
    if not (states := {each.state for each in status(study)}) & {*ACTIVE, "unknown"}:
        unfinished = "FAILED" if "failed" in states else "KILLED"
        client.set_terminated(parent, unfinished if states - {"done", "not applicable"} else "FINISHED")


def sync(target: Study | str | Path, uri: str | None = None) -> str:
    """Send MLflow what it lacks of a study or of one run folder, and return that MLflow run's id."""
    if isinstance(target, Study):
        return publish(target, uri=uri)
    if not (run := Run.at(target)).exists():
        raise UserError(f"{target} is neither a run folder nor a study file.")
    uri = uri or tracking.uri_of(run)
    with _connected(uri):
        return tracking.sync(run, uri)


def publish(
    study: Study, files: Sequence[Path] = (), laws: Mapping[str, float] | None = None, uri: str | None = None
) -> str:
    """Bring every child and the curves up to date, and put a report's `files` and `laws` on the parent."""
    study, uri = study.current(), uri or tracking_uri(study)
    cells = (*trials_of(study).study.cells, *study.cells)
    if not (started := [cell for cell in cells if cell.run.exists()]):
        raise UserError(f"No run has started in {study.folder}, so there is nothing to sync.")
    listing = listing_of(study)
    if study.cells[0].config.tracking.enabled:
        listing.save(study.folder)
    with _connected(uri) as client, Progress("sync", len(started)) as progress:
        parent = _parent(client, study)
        for cell in started:
            for task in (TRAIN, *study.evaluations):
                tracking.note_slurm_job(cell.run, task, _logged_slurm_ids(study.job(cell, task)))
            child = tracking.sync(cell.run, uri, study.tags(cell, parent))
            if record := last_saved(cell.run):  # as a metric, the size can be a chart's axis
                _log_changed(client, child, {"parameters": count_parameters(record.spec)}, record.step)
            progress.advance()
        redraw_curves(client, study.folder, listing)
        if laws is not None:
            log_laws(client, parent, laws)
        for file in files:
            client.log_artifact(parent, str(file))
        _end_if_idle(client, study, parent)
        return parent


def _logged_slurm_ids(job: Job) -> set[str]:
    """For jobs that did not note their own: an earlier release's, or in a container without the variable."""
    logs = (file for file in (job.log, job.log.with_name(f"earlier {job.log.name}")) if file.is_file())
    opening = re.compile(rf"{ATTEMPT} (\d+) at ")
    return {id for file in logs for id in opening.findall(file.read_text(errors="replace"))}


@contextmanager
def _connected(uri: str) -> Iterator["MlflowClient"]:
    try:
        yield connect(uri)
    except Exception as error:  # it passes on those of requests, SQLAlchemy and the artifact store
        raise Unreachable(describe_failure(uri, error)) from error


def _parent(client: "MlflowClient", study: Study) -> str:
    """The id of the study's parent run, which is created if need be."""
    experiment, name = study.cells[0].config.tracking.experiment, study.name
    run = find_or_create_run(client, experiment, study.folder, STUDY_KEY_TAG, name, study=name)
    if run.data.tags.get(NOTE_TAG) != (note := _describe(study)):
        client.set_tag(run.info.run_id, NOTE_TAG, note)
    return str(run.info.run_id)


def _describe(study: Study) -> str:
    config = study.config
    axes = {
        "Sizes": config.sizes,
        "Objectives": study.objectives,
        "Seeds": config.seeds,
        "Evaluations": config.evaluations,
    }
    lines = [f"- {name}: {', '.join(map(str, values))}" for name, values in axes.items() if values]
    lines += ["", f"The scaling curves are in the experiment `{study.name} curves`."]
    lines += ["`ambilm report` puts the figures under Artifacts, and the scaling laws under Metrics."]
    return "\n".join(lines)[:4000]


def _log_changed(client: "MlflowClient", run_id: str, metrics: Mapping[str, float], step: int) -> None:
    from mlflow.entities import Metric

    known, now = client.get_run(run_id).data.metrics, int(1000 * time.time())
    if new := [Metric(key, value, now, step) for key, value in metrics.items() if known.get(key) != value]:
        client.log_batch(run_id, new, synchronous=True)

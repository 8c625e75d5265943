"""A study in MLflow: one parent run, with a tagged child for each of its runs."""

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
from ambilm.studies.jobs.status import ACTIVE, status
from ambilm.studies.study import Study
from ambilm.studies.tuning.trials import trials_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

_KEY_TAG = "ambilm.study_key"


class Unreachable(UserError):
    """MLflow failed. The study's folder is the record, so nothing is lost."""


def tracking_uri(study: Study) -> str:
    return study.cells[0].config.tracking.uri or default_uri(study.folder, study.folder)


def parent_for_jobs(study: Study) -> str | None:
    """The id of the study's MLflow run, which is made if need be, for a study that is about to run."""
    if not study.cells[0].config.tracking.enabled:
        return None
    remember_server(study.folder, uri := tracking_uri(study))
    try:
        with _connected(uri) as client:
            client.update_run(parent := _parent(client, study), "RUNNING")
            return parent
    except Unreachable as error:
        say(f"warning: {error}\nThe study goes ahead, and `ambilm sync` can send it later.")
        return None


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
    study: Study, files: Sequence[Path] = (), metrics: Mapping[str, float] = {}, uri: str | None = None
) -> str:
    """Bring every child up to date, and put `files` and `metrics` on the parent."""
    uri = uri or tracking_uri(study)
    if not (
        started := [
            cell for cell in (*trials_of(study.current()).study.cells, *study.cells) if cell.run.exists()
        ]
    ):
        raise UserError(f"No run has started in {study.folder}, so there is nothing to sync.")
    with _connected(uri) as client, Progress("sync", len(started)) as progress:
        parent = _parent(client, study)
        for cell in started:
            child = tracking.sync(cell.run, uri, study.tags(cell, parent))
            if record := last_saved(cell.run):  # as a metric, the size can be a chart's axis
                _log_changed(client, child, {"parameters": count_parameters(record.spec)}, record.step)
            progress.advance()
        _log_changed(client, parent, metrics, 0)
        for file in files:
            client.log_artifact(parent, str(file))
        _end_if_idle(client, study, parent)
        return parent


@contextmanager
def _connected(uri: str) -> Iterator["MlflowClient"]:
    try:
        yield connect(uri)
    except Exception as error:  # it passes on those of requests, SQLAlchemy and the artifact store
        raise Unreachable(describe_failure(uri, error)) from error


def _parent(client: "MlflowClient", study: Study) -> str:
    """The id of the study's parent run, which is created if need be."""
    experiment, name = study.cells[0].config.tracking.experiment, study.name
    run = find_or_create_run(client, experiment, study.folder, _KEY_TAG, name, study=name)
    if run.data.tags.get("mlflow.note.content") != (note := _describe(study)):
        client.set_tag(run.info.run_id, "mlflow.note.content", note)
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
    lines += ["", "`ambilm report` puts the figures under Artifacts, and the fits under Metrics."]
    return "\n".join(lines)[:4000]


def _log_changed(client: "MlflowClient", run_id: str, metrics: Mapping[str, float], step: int) -> None:
    from mlflow.entities import Metric

    known, now = client.get_run(run_id).data.metrics, int(1000 * time.time())
    if new := [Metric(key, value, now, step) for key, value in metrics.items() if known.get(key) != value]:
        client.log_batch(run_id, new, synchronous=True)

"""A study in MLflow: one parent run, with a tagged child for each of its runs, and its scaling curves."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.cluster.job import ATTEMPT, JobFiles
from ambilm.errors import UserError
from ambilm.io.progress import Progress, say
from ambilm.models.parameters import count_parameters
from ambilm.runs import tracking
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import (
    connect,
    default_uri,
    describe_failure,
    find_or_create_run,
    remember_server,
)
from ambilm.studies.diff import ACTIVE, FINISHED, StudyDiff
from ambilm.studies.graph import Study
from ambilm.studies.report.inputs import listing_of
from ambilm.studies.report.listing import LISTING_FILE
from ambilm.studies.report.mlflow_curves import NOTE_TAG, STUDY_KEY_TAG, log_laws, log_verdicts, redraw_curves
from ambilm.studies.study import read_difference

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Unreachable(UserError):
    """MLflow failed. The study's folder is the record, so nothing is lost."""


def tracking_uri(study: Study) -> str:
    return study.cells[0].config.tracking.uri or default_uri(study.folder, study.folder)


def parent_for_jobs(diff: StudyDiff) -> str | None:
    """Open the MLflow run of a study whose jobs are about to start, and return its id."""
    study = diff.study
    if not study.cells[0].config.tracking.enabled:
        (study.folder / LISTING_FILE).unlink(missing_ok=True)  # without it, jobs draw no curves
        return None
    uri, listing, parent = tracking_uri(study), listing_of(diff), None
    remember_server(study.folder, uri)
    listing.save(study.folder)
    try:
        with _connected(uri) as client:
            parent = _parent(client, study)
            client.update_run(parent, "RUNNING")
            redraw_curves(client, study.folder, listing)  # without the points that these jobs will replace
    except Unreachable as error:
        say(f"warning: {error}\nThe study goes ahead, and `ambilm sync` can send it later.")
    return parent


def close_parent(study: Study) -> None:
    """End the study's MLflow run, unless some job is still to come."""
    with _connected(tracking_uri(study)) as client:
        _end_if_idle(client, read_difference(study), _parent(client, study))


def _end_if_idle(client: "MlflowClient", diff: StudyDiff, parent: str) -> None:
    states = {each.state for each in diff.jobs.values()}
    if states & {*ACTIVE, "unknown"}:
        return
    unfinished = "FAILED" if "failed" in states else "KILLED"
    client.set_terminated(parent, unfinished if states - FINISHED else "FINISHED")


def sync(target: Study | str | Path, uri: str | None = None) -> str:
    """Send MLflow what it lacks of a study or of one run folder, and return that MLflow run's id."""
    if isinstance(target, Study):
        return publish(read_difference(target), uri=uri)
    run = Run.at(target)
    if not run.exists():
        raise UserError(f"{target} is neither a run folder nor a study file.")
    uri = uri or tracking.uri_of(run)
    with _connected(uri):
        return tracking.sync(run, uri)


def publish(
    diff: StudyDiff,
    files: Sequence[Path] = (),
    laws: Mapping[str, float] | None = None,
    uri: str | None = None,
    verdicts: Mapping[str, str] | None = None,
) -> str:
    """Bring every child and the curves up to date, and put what a report gives on the parent."""
    study, uri = diff.study, uri or tracking_uri(diff.study)
    started = [cell for cell in (*study.trials, *study.cells) if diff.snapshot.run(cell.name).exists]
    if not started:
        raise UserError(f"No run has started in {study.folder}, so there is nothing to sync.")
    listing = listing_of(diff)
    if study.cells[0].config.tracking.enabled:
        listing.save(study.folder)
    with _connected(uri) as client, Progress("sync", len(started)) as progress:
        parent = _parent(client, study)
        for job in diff.snapshot.jobs.keys() & study.jobs.keys():
            tracking.note_slurm_job(
                Run(study.folder / job.run), job.task, _logged_slurm_ids(study.files(job))
            )
        for cell in started:
            child = tracking.sync(cell.run, uri, study.tags(cell, parent))
            record = diff.snapshot.run(cell.name).saved
            if record:  # as a metric, the size can be a chart's axis
                _log_changed(client, child, {"parameters": count_parameters(record.spec)}, record.step)
            progress.advance()
        redraw_curves(client, study.folder, listing)
        if laws is not None:
            log_laws(client, parent, laws)
        if verdicts is not None:
            log_verdicts(client, parent, verdicts)
        for file in files:
            client.log_artifact(parent, str(file))
        _end_if_idle(client, diff, parent)
        return parent


def _logged_slurm_ids(files: JobFiles) -> set[str]:
    """Find a job's SLURM ids in its logs. In a container without SLURM's variables, it could note none."""
    logs = [file for file in (files.log, files.earlier_log) if file.is_file()]
    opening = re.compile(rf"{ATTEMPT} (\d+) at ")
    return {id for file in logs for id in opening.findall(file.read_text(errors="replace"))}


@contextmanager
def _connected(uri: str) -> Iterator["MlflowClient"]:
    try:
        yield connect(uri)
    except Exception as error:  # it passes on those of requests, SQLAlchemy and the artifact store
        raise Unreachable(describe_failure(uri, error)) from error


def _parent(client: "MlflowClient", study: Study) -> str:
    """Return the id of the study's parent run, which is created if need be."""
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
        "Seeds": dict.fromkeys(cell.seed for cell in study.cells),
        "Evaluations": config.evaluations,
    }
    lines = [f"- {name}: {', '.join(map(str, values))}" for name, values in axes.items() if values]
    lines += ["", f"The scaling curves are in the experiment `{study.name} curves`."]
    lines += [
        "`ambilm report` puts its verdicts under Tags, its figures under Artifacts, and laws under Metrics."
    ]
    return "\n".join(lines)[:4000]


def _log_changed(client: "MlflowClient", run_id: str, metrics: Mapping[str, float], step: int) -> None:
    from mlflow.entities import Metric

    known, now = client.get_run(run_id).data.metrics, int(1000 * time.time())
    if new := [Metric(key, value, now, step) for key, value in metrics.items() if known.get(key) != value]:
        client.log_batch(run_id, new, synchronous=True)

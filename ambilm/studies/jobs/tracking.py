"""A study in MLflow: one parent run, with a tagged child for each of its runs, and its scaling curves."""

import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.io.locks import locked
from ambilm.io.progress import Progress, say
from ambilm.models.parameters import count_parameters
from ambilm.runs import tracking
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import (
    connect,
    default_uri,
    describe_failure,
    experiment_id,
    find_or_create_run,
    remember_server,
)
from ambilm.studies.charts import LISTING_FILE, Curve, Listing, curves_of
from ambilm.studies.job import ATTEMPT, TRAIN, Job
from ambilm.studies.jobs.status import ACTIVE, status
from ambilm.studies.study import Study
from ambilm.studies.tuning.trials import trials_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo

_KEY_TAG = "ambilm.study_key"
_NOTE_TAG = "mlflow.note.content"
_CURVES_OF_TAG = "ambilm.curves_of"  # on the curves and their experiment: the study's run
_CURVES_IN_TAG = "ambilm.curves_in"  # on the study's run: that experiment
_DRAWN_TAG = "ambilm.drawn"  # on a curve: the digest of what it shows
_SECONDS_FOR_LOCK = 120.0
_HOW_TO_READ = (
    "In the chart view, Step is what a chart's name begins with: parameters, or MFLOPs (10⁶ FLOPs) of "
    "training. A point is the mean over the seeds that have finished.\n\nOnly the first ten "
    "curves are drawn, until you click the eye above the list of runs and Show all runs."
)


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
    (listing := Listing.of(study)).save(study.folder)
    parent = None
    try:
        with _connected(uri) as client:
            client.update_run(parent := _parent(client, study), "RUNNING")
            _redraw(client, study.folder, listing)  # without the points that these jobs will replace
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
    study: Study, files: Sequence[Path] = (), metrics: Mapping[str, float] = {}, uri: str | None = None
) -> str:
    """Bring every child and the curves up to date, and put `files` and `metrics` on the parent."""
    study, uri = study.current(), uri or tracking_uri(study)
    cells = (*trials_of(study).study.cells, *study.cells)
    if not (started := [cell for cell in cells if cell.run.exists()]):
        raise UserError(f"No run has started in {study.folder}, so there is nothing to sync.")
    listing = Listing.of(study)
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
        _redraw(client, study.folder, listing)
        _log_changed(client, parent, metrics, 0)
        for file in files:
            client.log_artifact(parent, str(file))
        _end_if_idle(client, study, parent)
        return parent


def _logged_slurm_ids(job: Job) -> set[str]:
    """For jobs that did not note their own: an earlier release's, or in a container without the variable."""
    logs = (file for file in (job.log, job.log.with_name(f"earlier {job.log.name}")) if file.is_file())
    opening = re.compile(rf"{ATTEMPT} (\d+) at ")
    return {id for file in logs for id in opening.findall(file.read_text(errors="replace"))}


def redraw_after_job(run: Run) -> None:
    """Bring the curves of this run's study up to date. It only warns of a failure, and never waits long."""
    folder, uri = run.path.parent, tracking.uri_of(run)
    problems = ["no answer"]

    def work() -> None:
        try:
            if (listing := Listing.read(folder)) and run.path.name in listing.runs:
                _redraw(connect(uri), folder, listing)
            problems.clear()
        except Exception as error:  # whatever goes wrong there, the job has its result
            problems.append(describe_failure(uri, error))

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(tracking.patience(uri))
    for problem in problems[-1:]:
        say(f"warning: MLflow's curves are behind ({problem}). `ambilm sync STUDY.yaml` draws them.")


def _redraw(client: "MlflowClient", folder: Path, listing: Listing) -> None:
    """Leave one MLflow run for each curve. A point cannot be deleted, so a changed curve gets a new run."""
    with ExitStack() as stack:
        # Jobs that end together take turns. Each reads the results in its turn, so the last sees them all.
        with suppress(OSError):  # no job writes to a folder that is only read
            refusal = "The study's curves are being drawn by {holder}."
            stack.enter_context(locked(folder / ".curves.lock", refusal, wait=_SECONDS_FOR_LOCK))
        parent = find_or_create_run(
            client, listing.experiment, folder, _KEY_TAG, listing.study, study=listing.study
        )
        # A renamed study has a new experiment, so the one that it used before is searched too.
        curves, used = curves_of(listing, folder), parent.data.tags.get(_CURVES_IN_TAG)
        if not (curves or used):
            return
        where = _curves_experiment(client, listing, parent.info.run_id)
        found = client.search_runs(
            list({where, used or where}), f"tags.`{_CURVES_OF_TAG}` = '{parent.info.run_id}'"
        )
        if used != where:
            client.set_tag(parent.info.run_id, _CURVES_IN_TAG, where)
        due = {curve.digest(): curve for curve in curves}
        for run in found:
            if run.info.experiment_id == where and (digest := run.data.tags.get(_DRAWN_TAG)) in due:
                del due[digest]
            else:
                client.delete_run(run.info.run_id)
        for curve in due.values():
            _draw(client, where, parent.info, curve)


def _curves_experiment(client: "MlflowClient", listing: Listing, parent: str) -> str:
    """Each study's curves have one to themselves. Another study's scores would not compare with them."""
    name = f"{listing.study} curves"
    taken = client.get_experiment_by_name(name)
    if taken and (taken.tags.get(_CURVES_OF_TAG) != parent or taken.lifecycle_stage == "deleted"):
        name += f" {parent[:8]}"
    return experiment_id(client, name, {_CURVES_OF_TAG: parent, _NOTE_TAG: _HOW_TO_READ})


def _draw(client: "MlflowClient", experiment: str, parent: "RunInfo", curve: Curve) -> None:
    from mlflow.entities import Metric

    at = parent.start_time - curve.position  # MLflow lists the newest first, so this keeps the study's order
    tags = {tracking.valid_key(key): value for key, value in curve.tags.items()}
    id = client.create_run(experiment, at, tags | {_CURVES_OF_TAG: parent.run_id}, curve.name).info.run_id
    points = [Metric(tracking.valid_key(chart), y, at, x) for chart, x, y in curve.points]
    client.log_batch(id, points, synchronous=True)
    client.set_terminated(id, end_time=at)
    client.set_tag(id, _DRAWN_TAG, curve.digest())  # last, so that a run which was cut short is replaced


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
    if run.data.tags.get(_NOTE_TAG) != (note := _describe(study)):
        client.set_tag(run.info.run_id, _NOTE_TAG, note)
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
    lines += ["`ambilm report` puts the figures under Artifacts, and the fits under Metrics."]
    return "\n".join(lines)[:4000]


def _log_changed(client: "MlflowClient", run_id: str, metrics: Mapping[str, float], step: int) -> None:
    from mlflow.entities import Metric

    known, now = client.get_run(run_id).data.metrics, int(1000 * time.time())
    if new := [Metric(key, value, now, step) for key, value in metrics.items() if known.get(key) != value]:
        client.log_batch(run_id, new, synchronous=True)

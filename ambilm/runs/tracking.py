"""Mirroring a run folder into MLflow. Nothing here imports torch.

The folder is the record. A mirror sends whatever the server lacks, so it can fail at any moment and start
again later, from a thread that training never waits for.
"""

import contextlib
import logging
import math
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ambilm import __version__
from ambilm.errors import Interrupted
from ambilm.io.atomic import write_atomically
from ambilm.io.locks import locked
from ambilm.io.progress import say
from ambilm.io.storage import without_secrets
from ambilm.runs.folder import Run
from ambilm.settings import flatten

if TYPE_CHECKING:
    from mlflow import MlflowClient

_KEY_FILE, _KEY_TAG = ".tracking-key", "ambilm.key"
_SECONDS_BETWEEN_SYNCS = 5.0
_SECONDS_FOR_LAST_SYNC = {"local": 120.0, "remote": 15.0}


def default_uri(folder: Path) -> str:
    """The user's server, or else a database that all the runs in `folder` share."""
    path = str(folder.absolute() / "mlflow.db").replace("%", "%25").replace("?", "%3F")
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{path}"


def uri_of(run: Run) -> str:
    return run.settings()["tracking"]["uri"] or default_uri(run.path.parent)


def connect(uri: str) -> "MlflowClient":
    # MLflow's own retries would block one call to a dead server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if not (database := _sqlite_file(uri)):
        return MlflowClient(uri)
    # Processes that race to create the tables crash.
    lock = database.with_name(f".{database.name}.lock")
    with locked(lock, f"{database} is locked by {{holder}}.", wait=_SECONDS_FOR_LAST_SYNC["local"]):
        return MlflowClient(uri)


def find_or_create_run(
    client: "MlflowClient", experiment: str, folder: Path, key_tag: str, name: str, **tags: str
) -> Any:
    """The MLflow run of a run's or a study's folder.

    It is found by a random key that the folder keeps, under the tag `key_tag`. That works on any server, and
    even if the reply that created the run was lost.
    """
    if not (file := folder / _KEY_FILE).exists():
        write_atomically(file, uuid.uuid4().hex)
    key, where = uuid.UUID(file.read_text()).hex, _experiment_id(client, experiment)
    found = client.search_runs([where], f"tags.`{key_tag}` = '{key}'")
    return found[0] if found else client.create_run(where, tags={key_tag: key, **tags}, run_name=name)


def _experiment_id(client: "MlflowClient", name: str) -> str:
    from mlflow.exceptions import MlflowException

    if not (experiment := client.get_experiment_by_name(name)):
        database = _sqlite_file(client.tracking_uri)
        artifacts = (database.parent / "mlartifacts").as_uri() if database else None
        try:
            return str(client.create_experiment(name, artifacts))
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # another run may have been quicker
                raise
    return str(experiment.experiment_id)


class _Mirror:
    """Sends one run's metrics, config and evaluations, remembering what the server already has."""

    def __init__(self, run: Run, uri: str | None = None, tags: Mapping[str, str] | None = None) -> None:
        self.run, self.settings = run, run.settings()
        self.uri = uri or uri_of(run)
        self.tags = {"ambilm.version": __version__, **self.settings["tracking"]["tags"], **(tags or {})}
        self._client: MlflowClient | None = None
        self._run_id, self._sent = "", 0
        self._on_server: dict[tuple[str, int], float] = {}

    def sync(self, status: str | None = None) -> str:
        """Send what is new, set the MLflow run's `status`, and return its id.

        After a failure there is no knowing what arrived, so the next call asks the server again.
        """
        client, self._client = self._client, None
        points: list[_Point] = []
        if client is None:
            client = connect(self.uri)
            self._run_id, self._sent = self._open_run(client), 0
            self._on_server = self._history(client)
            points = _evaluation_points(self.run)
        from mlflow.entities import Metric

        lines = self.run.metrics(self._sent)  # parsing all of a long run would hold up its training
        points += [point for line in lines for point in _points(line)]
        new = filter(self._needs_sending, points)
        metrics = [Metric(key, value, int(1000 * at), step) for key, value, step, at in new]
        client.log_batch(self._run_id, metrics, synchronous=True)  # it divides them into requests
        if status == "RUNNING":
            client.update_run(self._run_id, status)
        elif status:
            client.set_terminated(self._run_id, status)
        self._client, self._sent = client, self._sent + len(lines)
        return self._run_id

    def _open_run(self, client: "MlflowClient") -> str:
        from mlflow.entities import Param, RunTag

        config = self.settings["tracking"]
        name = config["name"] or self.run.path.name
        run = find_or_create_run(client, config["experiment"], self.run.path, _KEY_TAG, name)
        settings = {key: value for key, value in self.settings.items() if key != "tracking"}
        params = {key: str(value)[:6000] for key, value in flatten(settings).items()}
        known = run.data.params
        # A param can never change, so a resume's new layout or budget becomes a tag.
        tags = self.tags | {f"resumed.{k}": v for k, v in params.items() if known.get(k, v) != v}
        new = [Param(_valid_key(k), v) for k, v in params.items() if _valid_key(k) not in known]
        client.log_batch(run.info.run_id, params=new, tags=[RunTag(k, v) for k, v in tags.items()])
        return str(run.info.run_id)

    def _history(self, client: "MlflowClient") -> dict[tuple[str, int], float]:
        """The newest value that the server holds for each key and step."""
        keys = client.get_run(self._run_id).data.metrics
        metrics = [metric for key in keys for metric in client.get_metric_history(self._run_id, key)]
        return {(m.key, m.step): m.value for m in sorted(metrics, key=lambda metric: metric.timestamp)}

    def _needs_sending(self, point: "_Point") -> bool:
        """MLflow keeps a step logged twice, so a replayed step is sent only if its value has changed."""
        key, value, step, _ = point
        if (on_server := self._on_server.get((key, step))) is None:
            return True
        return key not in _SPEEDS and not math.isclose(on_server, value, rel_tol=1e-4)


_Point = tuple[str, float, int, float]  # key, value, step, time
_SPEEDS = {"tokens_per_s", "flops_per_s", "seconds_per_step", "data_wait", "peak_memory", "mfu"}


def sync(run: Run, uri: str | None = None, tags: Mapping[str, str] | None = None) -> str:
    """Bring MLflow up to date with a run folder, and return the MLflow run's id."""
    lines = run.metrics()
    finished = bool(lines) and lines[-1]["step"] == run.settings()["train"]["steps"]
    return _Mirror(run, uri, tags).sync("FINISHED" if finished else "FAILED" if run.first_error() else None)


def mirror_once(run: Run) -> None:
    """As `sync`, but it only warns of a failure, and gives up on a server that does not answer."""
    if run.settings()["tracking"]["enabled"]:
        with mirroring(run, training=False):
            pass


@contextlib.contextmanager
def mirroring(run: Run, training: bool = True) -> Iterator[None]:
    """Keep MLflow up to date in the background, and once more at the end."""
    mirror, ended = _Mirror(run), threading.Event()
    statuses: list[str | None] = ["RUNNING" if training else None]
    failures: list[Exception] = []

    def work() -> None:
        while True:
            last = ended.is_set()
            try:
                mirror.sync(statuses[-1])
                failures.clear()
            except Exception as error:  # whatever goes wrong there, training goes on
                if not failures and not last:
                    say(f"warning: MLflow at {without_secrets(mirror.uri)} is out of reach. Will try again.")
                failures.append(error)
            if last:
                return
            ended.wait(_SECONDS_BETWEEN_SYNCS)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
        status = "FINISHED"
    except BaseException as error:
        status = "KILLED" if isinstance(error, Interrupted | KeyboardInterrupt) else "FAILED"
        raise
    finally:
        statuses.append(status if training else None)
        ended.set()
        thread.join(_SECONDS_FOR_LAST_SYNC["local" if _sqlite_file(mirror.uri) else "remote"])
        if thread.is_alive() or failures:
            reason = without_secrets(str(failures[-1]))[:200] if failures else "no answer"
            say(f"warning: MLflow is behind ({reason}). `ambilm sync {run.path}` sends the rest.")


def forget(run: Run) -> None:
    """Make the folder's next mirror a new MLflow run."""
    (run.path / _KEY_FILE).unlink(missing_ok=True)


def _points(line: Mapping[str, Any]) -> list[_Point]:
    values = {key: value for key, value in line.items() if key not in ("step", "time") and value is not None}
    return [(_valid_key(key), float(value), line["step"], line["time"]) for key, value in values.items()]


def _evaluation_points(run: Run) -> list[_Point]:
    return [
        (_valid_key(f"eval/{record['name']}/{key}"), float(value), record["step"], time.time())
        for record in run.evaluations()
        for key, value in record["metrics"].items()
        if value is not None and math.isfinite(value)
    ]


def _valid_key(key: str) -> str:
    """Within the characters and the length that MLflow allows."""
    return re.sub(r"[^\w\-./ ]", "_", key)[:250]


def _sqlite_file(uri: str) -> Path | None:
    """The file of an SQLite store. None for any other."""
    return Path(unquote(uri.removeprefix("sqlite:///"))).absolute() if uri.startswith("sqlite:///") else None

"""Which MLflow store a folder logs to, and which run there is its own, also after a move or a copy."""

import logging
import os
import sqlite3
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ambilm.errors import UserError, without_secrets
from ambilm.io.atomic import write_atomically
from ambilm.io.locks import locked

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEY_FILE, SERVER_FILE = ".tracking-key", ".tracking-uri"
_FOLDER_TAG = "ambilm.folder"
_ARTIFACTS = "mlartifacts"
_SECONDS_FOR_LOCK = 120.0


def default_uri(folder: Path, database_in: Path) -> str:
    """The user's server, or the one that `folder` last used, or else a database in `database_in`."""
    if server := os.environ.get("MLFLOW_TRACKING_URI"):
        return server
    for file in (folder / SERVER_FILE, database_in / SERVER_FILE):  # a run's own, and then its study's
        if file.is_file() and (server := file.read_text(errors="replace").strip()):
            return server
    path = str(database_in.absolute() / "mlflow.db").replace("%", "%25").replace("?", "%3F")
    return f"sqlite:///{path}"


def remember_server(folder: Path, uri: str) -> None:
    """If `uri` came from the environment, keep it for a shell without the variable. It loses any password."""
    if uri == os.environ.get("MLFLOW_TRACKING_URI"):
        with suppress(OSError):  # a folder that is only read has nothing to remember
            write_atomically(folder / SERVER_FILE, without_secrets(uri))


def connect(uri: str) -> "MlflowClient":
    # MLflow's own retries would block one call to a dead server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if not (database := sqlite_file(uri)):
        return MlflowClient(uri)
    # Processes that race to create the tables crash.
    lock = database.with_name(f".{database.name}.lock")
    with locked(lock, f"{database} is locked by {{holder}}.", wait=_SECONDS_FOR_LOCK):
        client = MlflowClient(uri)
        _follow_move(database)
        return client


def find_or_create_run(
    client: "MlflowClient", experiment: str, folder: Path, key_tag: str, name: str, **tags: str
) -> Any:
    """The MLflow run of a run's or a study's folder.

    It is found by a random key that the folder keeps, under the tag `key_tag`. That works on any server, and
    even if the reply that created the run was lost. A copy of the folder gets a key, and a run, of its own.
    """
    where, database = experiment_id(client, experiment), sqlite_file(client.tracking_uri)
    # Relative to a database, so that a study which is copied together with its database keeps its runs.
    here = os.path.relpath(folder.resolve(), database.parent.resolve()) if database else str(folder.resolve())
    if (key := _key(folder)) and (found := client.search_runs([where], f"tags.`{key_tag}` = '{key}'")):
        if (home := found[0].data.tags.get(_FOLDER_TAG)) == here:
            return found[0]
        original = home and (database.parent / home if database else Path(home))
        if not (original and _key(original) == key and not original.samefile(folder)):
            client.set_tag(found[0].info.run_id, _FOLDER_TAG, here)
            return found[0]
        key = None
    if not key:
        write_atomically(folder / KEY_FILE, key := uuid.uuid4().hex)
    return client.create_run(where, tags={key_tag: key, _FOLDER_TAG: here, **tags}, run_name=name)


def sqlite_file(uri: str) -> Path | None:
    """The file of an SQLite store. None for any other."""
    return Path(unquote(uri.removeprefix("sqlite:///"))).absolute() if uri.startswith("sqlite:///") else None


def describe_failure(uri: str, error: Exception) -> str:
    reason = without_secrets(str(error)).partition("\n")[0][:300]
    return reason if isinstance(error, UserError) else f"MLflow at {without_secrets(uri)} failed: {reason}"


def _key(folder: Path) -> str | None:
    try:
        return uuid.UUID((folder / KEY_FILE).read_text().strip()).hex
    except OSError:
        return None
    except ValueError:
        raise UserError(f"{folder / KEY_FILE} is damaged. Remove it to log to a new MLflow run.") from None


def experiment_id(client: "MlflowClient", name: str, tags: Mapping[str, str] = {}) -> str:
    """The experiment is created if need be, with the `tags`."""
    from mlflow.exceptions import MlflowException

    if not (experiment := client.get_experiment_by_name(name)):
        database = sqlite_file(client.tracking_uri)
        artifacts = (database.parent / _ARTIFACTS).as_uri() if database else None
        try:
            return str(client.create_experiment(name, artifacts, dict(tags)))
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # another run may have been quicker
                raise
    if experiment.lifecycle_stage == "deleted":
        restore = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        raise UserError(
            f"The MLflow experiment '{name}' has been deleted. Restore it with `{restore}`, or set "
            "tracking.experiment to another name."
        )
    return str(experiment.experiment_id)


def _follow_move(database: Path) -> None:
    """Point a database that has been moved or copied at the artifacts beside it, and not at the original's.

    MLflow stores their absolute path, and has no call that changes it. So this names two of its columns.
    """
    here = (database.parent / _ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database, timeout=_SECONDS_FOR_LOCK)) as connection, connection:
        for (old,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old != here and str(old).startswith("file://") and old.endswith(f"/{_ARTIFACTS}"):
                for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                    connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, here))

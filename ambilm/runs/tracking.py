"""Mirroring a run folder into MLflow. Nothing here imports torch.

The folder is the record. A mirror sends whatever the server lacks, so it can fail at any moment and start
again later, from a thread that training never waits for.
"""

import contextlib
import itertools
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ambilm import __version__
from ambilm.errors import Interrupted, without_secrets
from ambilm.io.progress import say
from ambilm.records import migrate
from ambilm.runs.folder import EARLIER, Run
from ambilm.runs.mlflow_store import (
    KEY_FILE,
    SERVER_FILE,
    connect,
    default_uri,
    describe_failure,
    find_or_create_run,
    remember_server,
    sqlite_file,
)
from ambilm.settings import flatten

if TYPE_CHECKING:
    from mlflow import MlflowClient

_KEY_TAG = "ambilm.key"
_SENT_TAG = "ambilm.sent"
"""The step and the time of the last line that the server has, so that its history need not be read."""
_SECONDS_BETWEEN_SYNCS = 5.0
_SECONDS_FOR_LAST_SYNC = {"local": 120.0, "remote": 15.0}

_Point = tuple[str, float, int, float]  # key, value, step, time
_Known = dict[tuple[str, int], float]  # (key, step) -> the value that the server has
_SPEEDS = {"tokens_per_s", "flops_per_s", "seconds_per_step", "data_wait", "peak_memory", "mfu"}
_VAL_LOSS_BY_TOKENS, _VAL_LOSS_BY_COMPUTE = "val_loss_by/tokens", "val_loss_by/MFLOPs"
_SLURM_JOBS = "logs/slurm-jobs"
"""In a run folder. It has an empty file `TASK.ID` for each job, so that writers need no lock."""


def uri_of(run: Run) -> str:
    """Unless there is a server, the runs in one folder share a database there."""
    longer = Run(run.path.parent.parent)
    beside = longer if run.path.parent.name == EARLIER and longer.exists() else run
    return run.record().tracking.uri or default_uri(run.path, beside.path.parent)


class _Mirror:
    """Sends one run's metrics, config and evaluations, remembering what the server already has."""

    def __init__(self, run: Run, uri: str | None = None, tags: Mapping[str, str] | None = None) -> None:
        self.run, self.record = run, run.record()
        self.uri = uri or uri_of(run)
        self.tags = {"ambilm.version": __version__, **_slurm_tags(run), **self.record.tracking.tags}
        self.tags |= tags or {}
        self._client: MlflowClient | None = None
        self._run_id, self._sent = "", (0, 0.0)

    def sync(self, status: str | None = None) -> str:
        """Send what is new, set the MLflow run's `status`, and return its id.

        After a failure there is no knowing what arrived, so the next call asks the server again. A point that
        arrives twice with the same time is stored once.
        """
        client, self._client = self._client, None
        points: list[_Point] = []
        known: _Known = {}
        if client is None:
            client = connect(self.uri)
            points, known = self._open_run(client)
        from mlflow.entities import Metric

        step, at = self._sent
        unsent = itertools.takewhile(
            lambda x: x["step"] > step or x["time"] > at, self.run.metrics_backwards()
        )
        lines = list(unsent)[::-1]
        if lines and lines[0]["step"] <= step:  # steps that were taken again after a resume
            sent = [line for line in self.run.dropped_metrics() if line["time"] <= at]
            known |= {(key, n): value for line in reversed(sent) for key, value, n, _ in _points(line)}
        points += [point for line in lines for point in _points(line)]
        new = (point for point in points if _needs_sending(point, known))
        metrics = [Metric(key, value, int(1000 * at), step) for key, value, step, at in new]
        client.log_batch(self._run_id, metrics, synchronous=True)  # it divides them into requests
        if lines:
            self._sent = max(step, lines[-1]["step"]), lines[-1]["time"]
            client.set_tag(self._run_id, _SENT_TAG, " ".join(map(repr, self._sent)))
        if status == "RUNNING":
            client.update_run(self._run_id, status)
        elif status:
            client.set_terminated(self._run_id, status)
        self._client = client
        return self._run_id

    def _open_run(self, client: "MlflowClient") -> tuple[list[_Point], _Known]:
        """Send the config. Return the points that the new lines will not bring, and what the server has."""
        from mlflow.entities import Param, RunTag

        config = self.record.tracking
        name = config.name or self.run.path.name
        run = find_or_create_run(client, config.experiment, self.run.path, _KEY_TAG, name)
        settings = {key: value for key, value in self.record.values.items() if key != "tracking"}
        params = {
            valid_key(key): without_secrets(str(value))[:6000] for key, value in flatten(settings).items()
        }
        fixed, self._run_id = run.data.params, run.info.run_id
        # A param can never change, so a resume's new layout or budget becomes a tag.
        tags = self.tags | {f"resumed.{k}": v for k, v in params.items() if fixed.get(k, v) != v}
        valid = {valid_key(key): value[:5000] for key, value in tags.items()}
        new = [Param(key, value) for key, value in params.items() if key not in fixed]
        client.log_batch(self._run_id, params=new, tags=[RunTag(*each) for each in valid.items()])

        step, _, at = run.data.tags.get(_SENT_TAG, "0 0").partition(" ")
        self._sent, latest = (int(step), float(at)), run.data.metrics
        points = [point for point in _evaluation_points(self.run) if latest.get(point[0]) != point[1]]
        if migrate.mlflow_lacks_chart(latest, _VAL_LOSS_BY_COMPUTE):
            points += [point for line in self.run.metrics() for point in _validation_points(line)]
        sending = {point[0] for point in points}
        keys = migrate.mlflow_history_to_read(latest, sending, has_sent_tag=_SENT_TAG in run.data.tags)
        history = [metric for key in keys for metric in client.get_metric_history(self._run_id, key)]
        return points, {(m.key, m.step): m.value for m in sorted(history, key=lambda m: m.timestamp)}


def _needs_sending(point: _Point, known: _Known) -> bool:
    """MLflow keeps a step logged twice, so a replayed step is sent only if its value has changed."""
    key, value, step, _ = point
    if (on_server := known.get((key, step))) is None:
        return True
    return key not in _SPEEDS and not math.isclose(on_server, value, rel_tol=1e-4)


def sync(run: Run, uri: str | None = None, tags: Mapping[str, str] | None = None) -> str:
    """Bring MLflow up to date with a run folder, and return the MLflow run's id."""
    finished = next(run.metrics_backwards(), {}).get("step") == run.record().steps
    return _Mirror(run, uri, tags).sync("FINISHED" if finished else "FAILED" if run.first_error() else None)


def mirror_once(run: Run) -> None:
    """As `sync`, but it only warns of a failure, and gives up on a server that does not answer."""
    if run.record().tracking.enabled:
        with mirroring(run, training=False):
            pass


@contextlib.contextmanager
def mirroring(run: Run, training: bool = True) -> Iterator[None]:
    """Keep MLflow up to date in the background, and once more at the end."""
    mirror, ended = _Mirror(run), threading.Event()
    if training:
        remember_server(run.path, mirror.uri)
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
                    say(f"warning: {describe_failure(mirror.uri, error)}\nWill try again.")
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
        thread.join(patience(mirror.uri))
        if thread.is_alive() or failures:
            reason = without_secrets(str(failures[-1]))[:300] if failures else "no answer"
            say(f"warning: MLflow is behind ({reason}). `ambilm sync {run.path}` sends the rest.")


def patience(uri: str) -> float:
    """The seconds that a job which has done its work waits for this store."""
    return _SECONDS_FOR_LAST_SYNC["local" if sqlite_file(uri) else "remote"]


def forget(run: Run) -> None:
    """Make the folder's next mirror a new MLflow run."""
    (run.path / KEY_FILE).unlink(missing_ok=True)
    shutil.rmtree(run.path / _SLURM_JOBS, ignore_errors=True)


def hand_over(run: Run, heir: Run) -> None:
    """Give the folder's MLflow run to another folder. Its own next mirror is a new one."""
    if (run.path / SERVER_FILE).exists():
        shutil.copyfile(run.path / SERVER_FILE, heir.path / SERVER_FILE)
    if (run.path / _SLURM_JOBS).exists():
        shutil.copytree(run.path / _SLURM_JOBS, heir.path / _SLURM_JOBS, dirs_exist_ok=True)
    if (run.path / KEY_FILE).exists():
        (run.path / KEY_FILE).replace(heir.path / KEY_FILE)


def note_slurm_job(run: Run, task: str, ids: Iterable[str] | None = None) -> None:
    """Keep the `ids`, by default that of this process's SLURM job. `task` is `train` or an evaluation."""
    for id in [os.environ.get("SLURM_JOB_ID", "")] if ids is None else ids:
        if id.isdecimal() and run.exists():
            with contextlib.suppress(OSError):  # a folder that is only read keeps no new ids
                (run.path / _SLURM_JOBS).mkdir(parents=True, exist_ok=True)
                (run.path / _SLURM_JOBS / f"{task}.{id}").touch()


def _slurm_tags(run: Run) -> dict[str, str]:
    """Such as {"slurm.train": "812, 907"}."""
    ids: dict[str, list[int]] = {}
    for file in (run.path / _SLURM_JOBS).glob("*"):
        if (id := file.suffix[1:]).isdecimal():
            ids.setdefault(file.stem, []).append(int(id))
    return {f"slurm.{task}": ", ".join(map(str, sorted(each))) for task, each in ids.items()}


def megaflops(flops: float) -> int:
    """Compute as a step, which has 64 bits. This unit keeps four digits at 1e9 FLOPs, and reaches 9e24."""
    return round(flops / 10**6)


def _points(line: Mapping[str, Any]) -> list[_Point]:
    values = {key: value for key, value in line.items() if key not in ("step", "time") and value is not None}
    points = [(valid_key(key), float(value), line["step"], line["time"]) for key, value in values.items()]
    return points + _validation_points(line)


def _validation_points(line: Mapping[str, Any]) -> list[_Point]:
    """`val_loss` again, with the tokens and the compute as its step.

    A chart of one metric against another thins each to 320 points by itself, and keeps the steps that both
    still have. On a long run, that leaves almost nothing of `val_loss` against `tokens`.
    """
    if line.get("val_loss") is None:
        return []
    steps = {_VAL_LOSS_BY_TOKENS: line["tokens"], _VAL_LOSS_BY_COMPUTE: megaflops(line["flops"])}
    return [(key, float(line["val_loss"]), step, line["time"]) for key, step in steps.items()]


def _evaluation_points(run: Run) -> list[_Point]:
    points = []
    for result in run.evaluations():
        for key, value in result.numbers().items():
            if math.isfinite(value):
                points.append((valid_key(f"eval/{result.name}/{key}"), value, result.step or 0, time.time()))
    return points


def valid_key(key: str) -> str:
    """Within the characters and the length that MLflow allows. It also refuses an odd path."""
    parts = re.sub(r"[^\w\-./ ]", "_", key)[:240].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:250]

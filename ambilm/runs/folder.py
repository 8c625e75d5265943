"""The run folder: what is in it and who may write to it. Nothing here imports torch."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.lines import lines_backwards, spread_lines
from ambilm.io.locks import locked
from ambilm.io.progress import say
from ambilm.runs.config import FORMAT
from ambilm.settings import read_record, read_yaml, require_format

EVALUATION_FORMAT = 1
EARLIER, REPLACED = "earlier", "replaced"
PEER_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|communicator was aborted|ncclRemoteError")
"""What the other ranks report after one has died. It is a symptom, and never the cause."""


@dataclass(frozen=True)
class Run:
    """A run folder, which need not exist yet. docs/guides/training.md lists its files."""

    path: Path

    @classmethod
    def at(cls, path: str | Path) -> Self:
        """From a path as a user gave it."""
        return cls(Path(path).expanduser().absolute())

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def results(self) -> Path:
        return self.path / "evaluations"

    @property
    def saved_file(self) -> Path:
        """A copy of the newest checkpoint's record, which outlives the checkpoints."""
        return self.path / "saved.json"

    def earlier(self, steps: int) -> "Run":
        """Where the run is kept as it was with a budget of `steps`, once it goes back to train longer."""
        return Run(self.path / EARLIER / f"{steps}-steps")

    def exists(self) -> bool:
        return self.config_file.is_file()

    def settings(self) -> dict[str, Any]:
        """The resolved config as plain values, so that reading it imports no custom objective."""
        return read_run_settings(self.config_file)

    def metrics(self) -> list[dict[str, Any]]:
        """All of `metrics.jsonl`, which is megabytes for a long run."""
        return list(self.metrics_backwards())[::-1]

    def metrics_backwards(self) -> Iterator[dict[str, Any]]:
        """From the last line, reading only as far as it is asked to."""
        return (_metrics_line(line, self.metrics_file) for _, line in lines_backwards(self.metrics_file))

    def line_at(self, step: int) -> dict[str, Any] | None:
        """The metrics of that step. Every step that is saved has some."""
        return next((line for line in self.metrics_backwards() if line["step"] == step), None)

    def spread_metrics(self, count: int) -> list[dict[str, Any]]:
        """At most about `count` lines, from the first to the last."""
        return [_metrics_line(line, self.metrics_file) for line in spread_lines(self.metrics_file, count)]

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Move the lines after `step`, which a resumed run writes again, to `dropped_metrics`."""
        dropped, size = [], 0
        for start, line in lines_backwards(self.metrics_file):
            if _metrics_line(line, self.metrics_file)["step"] <= step:
                size = start + len(line)
                break
            dropped.append(line)
        if dropped:
            self.logs.mkdir(exist_ok=True)
            before = self._dropped_file.read_bytes() if self._dropped_file.exists() else b""
            write_atomically(self._dropped_file, before + b"".join(reversed(dropped)))
        with self.metrics_file.open("ab") as file:
            file.truncate(size)

    def dropped_metrics(self) -> Iterator[dict[str, Any]]:
        """The lines of attempts that were cut short after their last checkpoint, the latest first."""
        return (_metrics_line(line, self._dropped_file) for _, line in lines_backwards(self._dropped_file))

    @property
    def _dropped_file(self) -> Path:
        return self.logs / "dropped-metrics.jsonl"

    def result_file(self, name: str, step: int) -> Path:
        return self.results / f"{re.sub(r'[^A-Za-z0-9_.=-]', '_', name)}-step-{step}.json"

    def record_evaluation(self, name: str, step: int, result: Mapping[str, Any]) -> Path:
        """Store a result, whose `metrics` maps names to numbers, replacing that of the same name and step."""
        self.results.mkdir(exist_ok=True)
        record = {**result, "format": EVALUATION_FORMAT, "name": name, "step": step}
        write_atomically(file := self.result_file(name, step), json.dumps(record, indent=2) + "\n")
        return file

    def evaluation(self, name: str, step: int) -> dict[str, Any] | None:
        return _read_result(file) if (file := self.result_file(name, step)).is_file() else None

    def evaluations(self) -> list[dict[str, Any]]:
        return list(map(_read_result, sorted(self.results.glob("*.json"))))

    def has_results(self) -> bool:
        return any(self.results.glob("*.json"))

    def move_results(self, after: int, folder: Path) -> None:
        """Those of the steps `after` this one, whose weights the run no longer leads to."""
        for file in self.results.glob("*-step-*.json"):
            if (step := file.stem.rpartition("-")[2]).isdigit() and int(step) > after:
                _move(file, folder)

    def retire_result(self, name: str, step: int) -> Path:
        """Keep a result out of the way of the one that replaces it."""
        return _move(self.result_file(name, step), self.results / REPLACED)

    def log(self, message: str) -> None:
        """Tell the user, and keep what was said."""
        say(message)
        self.logs.mkdir(exist_ok=True)
        with (self.logs / "train.log").open("a") as file:
            file.write(f"[{time.strftime('%F %T')}] {message}\n")

    def set_aside(self, checkpoint: Path) -> None:
        """Rename a damaged checkpoint, so that it is neither used nor deleted."""
        checkpoint.rename(checkpoint.with_name(f"damaged-{checkpoint.name}-{time.time_ns()}"))

    def record_error(self, source: str, message: str) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        (self.logs / f"error-{time.time_ns()}.txt").write_text(f"{source}: {message.rstrip()}\n")

    def first_error(self) -> str | None:
        """The earliest error of the latest attempt, passing over those that only say that a peer was lost."""
        messages = [file.read_text(errors="replace") for file in sorted(self.logs.glob("error-*.txt"))]
        return min(messages, key=lambda message: bool(PEER_LOST.search(message)), default=None)

    def archive_errors(self) -> None:
        """As a new attempt begins, keep the earlier ones' errors out of `first_error`."""
        for file in self.logs.glob("error-*.txt"):
            file.rename(file.with_name(f"earlier-{file.name}"))

    def locked(self) -> AbstractContextManager[None]:
        """Be the only job in this folder."""
        refusal = f"{self.path} is in use by {{holder}}. Stop it, or choose another --out."
        return locked(self.path / ".lock", refusal)


def read_run_settings(file: Path) -> dict[str, Any]:
    """A whole run config that ambilm wrote. Its last section shows whether the file was cut short."""
    values = read_yaml(file)
    if values:
        require_format(values.get("format"), FORMAT, file)
    if not (
        isinstance(tracking := values.get("tracking"), dict) and "tags" in tracking and "train" in values
    ):
        raise UserError(f"{file} is damaged: some of its keys are missing. Restore it.")
    return values


def _metrics_line(line: bytes, file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(values := json.loads(line), dict) and isinstance(values.get("step"), int):
            return values
    raise UserError(f"{file} has a damaged line: {line[:80].decode(errors='replace')!r}. Remove it.")


def _read_result(file: Path) -> dict[str, Any]:
    fix = "Restore it, or remove it and evaluate again."
    record = read_record(file, EVALUATION_FORMAT, ("name", "step", "metrics"), fix)
    for key in ("metrics", "provenance", "settings"):
        if not isinstance(record.get(key, {}), dict):
            raise UserError(f"{file} is damaged: `{key}` is not an object. {fix}")
    return record


def _move(file: Path, folder: Path) -> Path:
    """Under its own name, unless that is taken."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{time.time_ns()}-{file.name}" if (folder / file.name).exists() else file.name
    return file.rename(folder / name)

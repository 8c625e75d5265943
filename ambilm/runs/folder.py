"""The run folder: what is in it and who may write to it. Nothing here imports torch."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.lines import lines_backwards, spread_lines
from ambilm.io.locks import locked
from ambilm.io.progress import say
from ambilm.records import migrate
from ambilm.records.result import Result, move_result
from ambilm.records.run import RunRecord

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

    def all_earlier(self) -> list["Run"]:
        """List the runs that were kept under other budgets."""
        return [Run(path) for path in sorted(self.path.glob(f"{EARLIER}/*/"))]

    def exists(self) -> bool:
        return self.config_file.is_file()

    def record(self) -> RunRecord:
        """Read the resolved config. That imports no custom objective."""
        return RunRecord.read(self.config_file)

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

    def record_evaluation(self, result: Result) -> Path:
        """Store a result in the place of any with the same name and step, and return its header's path."""
        assert result.step is not None, "a result of a run is one of its checkpoints'"
        self.results.mkdir(exist_ok=True)
        file = self.result_file(result.name, result.step)
        result.write(file)
        return file

    def evaluation(self, name: str, step: int) -> Result | None:
        """Read the header of one result, if there is such a result."""
        file = self.result_file(name, step)
        return self.read_result(file) if file.is_file() else None

    def evaluations(self) -> list[Result]:
        """Read the headers of all the run's results."""
        return [self.read_result(file) for file in sorted(self.results.glob("*.json"))]

    def read_result(self, file: Path) -> Result:
        """Read the header of one of the run's results, with what only the run knows of an earlier one."""
        result = Result.read(file)
        is_unsure = result.evaluation == "infill" and result.kind == "none" and not result.scorer_revision
        if is_unsure and self.config_file.is_file() and migrate.wrote_into_gaps(self.record().objective):
            return replace(result, told=())
        return result

    def move_results(self, after: int, folder: Path, up_to: float = math.inf) -> None:
        """Move the results of the steps `after` this one, whose weights the run no longer leads to."""
        for file in self.results.glob("*-step-*.json"):
            if (step := file.stem.rpartition("-")[2]).isdigit() and after < int(step) <= up_to:
                move_result(file, folder)

    def retire_result(self, name: str, step: int) -> Path:
        """Keep a result out of the way of the one that replaces it."""
        return move_result(self.result_file(name, step), self.results / REPLACED)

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


def _metrics_line(line: bytes, file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(values := json.loads(line), dict) and isinstance(values.get("step"), int):
            return values
    raise UserError(f"{file} has a damaged line: {line[:80].decode(errors='replace')!r}. Remove it.")

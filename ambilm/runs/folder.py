"""The run folder: what is in it and who may write to it. Nothing here imports torch."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.locks import locked
from ambilm.io.progress import say
from ambilm.runs.config import FORMAT
from ambilm.settings import read_yaml, require_format

EVALUATION_FORMAT = 1
PEER_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|communicator was aborted|ncclRemoteError")
"""What the other ranks report after one has died. It is a symptom, and never the cause."""


@dataclass(frozen=True)
class Run:
    """A run folder, which need not exist yet. docs/training.md lists its files."""

    path: Path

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

    def exists(self) -> bool:
        return self.config_file.is_file()

    def settings(self) -> dict[str, Any]:
        """The resolved config as plain values, so that reading it imports no custom objective."""
        values = read_yaml(self.config_file)
        require_format(values.get("format"), FORMAT, self.config_file)
        return values

    def metrics(self, start: int = 0) -> list[dict[str, Any]]:
        """The whole lines of `metrics.jsonl`, from number `start`. A kill may have cut the last one short."""
        lines = self.metrics_file.read_text().split("\n")[start:-1] if self.metrics_file.is_file() else []
        try:
            return [json.loads(line) for line in lines]
        except json.JSONDecodeError as error:
            line = error.doc[:80]
            raise UserError(f"{self.metrics_file} has a damaged line: {line!r}. Remove it.") from None

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again."""
        kept = [line for line in self.metrics() if line["step"] <= step]
        write_atomically(self.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))

    def record_evaluation(self, name: str, step: int, result: Mapping[str, Any]) -> Path:
        """Store a result, whose `metrics` maps names to numbers, replacing that of the same name and step."""
        file = self.path / "evaluations" / f"{re.sub(r'[^A-Za-z0-9_.=-]', '_', name)}-step-{step}.json"
        file.parent.mkdir(exist_ok=True)
        record = {**result, "format": EVALUATION_FORMAT, "name": name, "step": step}
        write_atomically(file, json.dumps(record, indent=2) + "\n")
        return file

    def evaluations(self) -> list[dict[str, Any]]:
        records = []
        for file in sorted(self.path.joinpath("evaluations").glob("*.json")):
            records.append(json.loads(file.read_text()))
            require_format(records[-1].get("format"), EVALUATION_FORMAT, file)
        return records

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
        messages = [file.read_text() for file in sorted(self.logs.glob("error-*.txt"))]
        return min(messages, key=lambda message: bool(PEER_LOST.search(message)), default=None)

    def archive_errors(self) -> None:
        """As a new attempt begins, keep the earlier ones' errors out of `first_error`."""
        for file in self.logs.glob("error-*.txt"):
            file.rename(file.with_name(f"earlier-{file.name}"))

    def locked(self) -> AbstractContextManager[None]:
        """Be the only job in this folder."""
        refusal = f"{self.path} is in use by {{holder}}. Stop it, or choose another --out."
        return locked(self.path / ".lock", refusal)

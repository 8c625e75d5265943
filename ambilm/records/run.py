"""A run's config as it was stored: in its folder, in a checkpoint, or for a job of a study.

Parsing a `RunConfig` imports the objective that it names, which a stored file must never cause. A `RunRecord`
has the same sections and keys, as far as ambilm reads them back, and leaves the objective as plain values.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_serializer, model_validator

from ambilm import __version__
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.yaml import dump_yaml
from ambilm.settings import read_yaml, require_format

FORMAT = 1


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True, coerce_numbers_to_str=True)


class SourceRecord(_Section):
    path: str
    weight: float = 1.0


class DataRecord(_Section):
    sources: tuple[SourceRecord, ...] = ()


class TrainRecord(_Section):
    steps: int | None = None
    """A run's own record always has this. A job's may have `tokens` or `flops` instead."""
    tokens: int | None = None
    flops: float | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    seed: int | None = None


class OptimizerRecord(_Section):
    lr: float | None = None
    decay: int | float | None = None


class CheckpointingRecord(_Section):
    milestones: tuple[int, ...] = ()


class TrackingRecord(_Section):
    enabled: bool = False
    uri: str | None = None
    experiment: str = "ambilm"
    name: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Parent:
    """The run that a fork went on from."""

    run: str
    """The name of its folder."""
    step: int
    """The step of its checkpoint. It is 0 if the fork named the run, and so took whichever was newest."""

    @classmethod
    def of(cls, fork_from: str) -> Self:
        path = Path(fork_from)
        checkpoint = re.fullmatch(r"step-(\d+)", path.name)
        if checkpoint is None:
            return cls(path.name, 0)
        return cls(path.parent.parent.name, int(checkpoint[1]))


class RunRecord(_Section):
    """A stored `RunConfig`. A fine-tuned checkpoint's record has only `objective` and `train.steps`."""

    objective: dict[str, Any]
    init_from: str | None = None
    fork_from: str | None = None
    parent: Parent | None = None
    data: DataRecord = Field(default_factory=DataRecord)
    train: TrainRecord
    optimizer: OptimizerRecord = Field(default_factory=OptimizerRecord)
    checkpoint: CheckpointingRecord = Field(default_factory=CheckpointingRecord)
    tracking: TrackingRecord = Field(default_factory=TrackingRecord)
    values: dict[str, Any] = Field(repr=False)
    """Every stored key, for what takes a whole config: `load_config`, `forbidden_changes` and MLflow."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Make the record of a config that was dumped as JSON values."""
        return cls.model_validate(values)

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read a whole run config that ambilm wrote."""
        values = read_yaml(file)
        if values:
            require_format(values.get("format"), FORMAT, file)
        tracking = values.get("tracking")
        has_last_key = isinstance(tracking, dict) and "tags" in tracking  # a file that was cut short lacks it
        if not (has_last_key and "train" in values):
            raise UserError(f"{file} is damaged: some of its keys are missing. Restore it.")
        try:
            return cls.of(values)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(
                f"{file} is damaged: `{key}` is missing or has a bad value. Restore it."
            ) from None

    def write(self, file: Path) -> None:
        """Store it as a config that `ambilm train` takes. The version is no setting, so it is a comment."""
        write_atomically(file, f"# Written by ambilm {__version__}\n{dump_yaml(self.values)}")

    def with_sources(self, sources: list[dict[str, Any]]) -> Self:
        """Return the record with its corpora at other locations."""
        return self.of({**self.values, "data": {**self.values["data"], "sources": sources}})

    @property
    def steps(self) -> int:
        """The budget of a run that has begun, which was turned into steps at its start."""
        if self.train.steps is None:
            raise UserError("A run's stored config has no train.steps. Restore it.")
        return self.train.steps

    @model_validator(mode="before")
    @classmethod
    def _from_stored_values(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        fork_from = values.get("fork_from")
        parent = Parent.of(fork_from) if fork_from and isinstance(fork_from, str) else None
        return {**values, "parent": parent, "values": values}

    @model_serializer
    def _as_stored_values(self) -> dict[str, Any]:
        return self.values

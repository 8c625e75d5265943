"""Finding, checking and pruning checkpoints. Nothing here imports torch.

A checkpoint is a torch.distributed.checkpoint folder of whole fp32 tensors, with the tokenizer and a
`checkpoint.json` beside them. It is written under a hidden name and renamed when it is complete.
"""

import json
import shutil
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from ambilm import __version__
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.storage import checksum
from ambilm.models.config import ModelSpec
from ambilm.records import migrate
from ambilm.records.corpus_id import CorpusId
from ambilm.records.run import RunRecord
from ambilm.runs.folder import Run
from ambilm.settings import require_format

FORMAT = 2
RECORD = "checkpoint.json"


class DamagedCheckpoint(UserError):
    def __init__(self, *parts: object) -> None:
        super().__init__(" is damaged: ".join(map(str, parts)))


class Counters(BaseModel, defer_build=True):
    """Totals since the start of pre-training. A fork's include its parent's."""

    tokens: int = 0
    flops: int = 0
    skipped: int = 0
    """Steps that updated nothing, because their gradient was not finite."""
    skipped_in_a_row: int = 0


class CheckpointRecord(BaseModel, frozen=True, defer_build=True):
    """What `checkpoint.json` holds. `save_checkpoint` fills in the last three fields."""

    format: int = FORMAT
    ambilm_version: str = __version__
    step: int
    seq_len: int | None = None
    """The length of the rows that it was trained on."""
    config: RunRecord
    milestone: bool = False
    """Whether it is never pruned."""
    counters: Counters = Field(default_factory=Counters)
    data: list[CorpusId] | None = None
    """The corpora that it was trained on. None after fine-tuning."""
    finetuned: dict[str, Any] | None = None
    """The trial and the task that it was fine-tuned in."""
    tally: dict[str, Any] | None = None
    """That trial's mean loss by epoch, and how many steps it skipped."""
    model: dict[str, Any] = Field(default_factory=dict)
    """The `ModelSpec`."""
    adam_steps: int = 0
    """The optimizer's own count of updates, which leaves out the skipped steps."""
    files: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """Each file's size and CRC-32."""

    @property
    def total_steps(self) -> int:
        """The budget that the run had when it wrote this."""
        return self.config.steps

    @property
    def fork_step(self) -> int:
        """The step that the run forked at, if it named that checkpoint itself. Otherwise 0."""
        return self.config.parent.step if self.config.parent else 0

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec.parse(self.model, f"the model of the checkpoint at step {self.step}")

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps

    @property
    def weights_digest(self) -> str:
        """Names these very weights, wherever they lie and whatever has become of the optimizer's files."""
        files = {name: facts for name, facts in self.files.items() if name.startswith("model")}
        return checksum(json.dumps(files, sort_keys=True).encode()).hex()

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            values = json.loads(file.read_bytes())
            require_format(values.get("format"), FORMAT, file)
            return cls.model_validate(migrate.checkpoint(values) | {"files": values["files"]})
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(file.parent, f"{file.name}: {error}.") from None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: CheckpointRecord
    cleared: frozenset[str] = frozenset()
    """The files that only training needs, and that have been deleted."""

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls.of(path, CheckpointRecord.read(path / RECORD))

    @classmethod
    def of(cls, path: Path, record: CheckpointRecord) -> Self:
        """Check that the files are there at their full size. `verify` reads them."""
        missing = {name for name in record.files if not (path / name).is_file()}
        # All of the optimizer's files go when someone frees space. Only some of them is an accident.
        on_purpose = missing >= {name for name in record.files if name.startswith("optimizer")}
        for name, (size, _) in record.files.items():
            if name not in missing and (found := (path / name).stat().st_size) != size:
                raise DamagedCheckpoint(path, f"{name} has {found} of its {size} bytes.")
            if name in missing and not (on_purpose and name.startswith(("optimizer", "memory"))):
                raise DamagedCheckpoint(path, f"{name} is missing.")
        return cls(path, record, frozenset(missing))

    @property
    def resumable(self) -> bool:
        return not self.cleared

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec.parse(self.record.model, str(self.path / RECORD))

    def verify(self, names: Collection[str]) -> None:
        for name in names:
            if name in self.cleared:
                raise DamagedCheckpoint(self.path, f"{name}, which training needs, is missing.")
            if describe_file(self.path / name) != self.record.files[name]:
                raise DamagedCheckpoint(self.path, f"{name} does not match its checksum.")


def checkpoint_path(run: Run, step: int) -> Path:
    return run.checkpoints / f"step-{step:09d}"


def checkpoint_paths(run: Run) -> list[Path]:
    """Oldest first."""
    return sorted(run.checkpoints.glob("step-" + "[0-9]" * 9))


def complete_checkpoints(run: Run) -> list[Checkpoint]:
    """Oldest first, without those that `Checkpoint.open` finds damaged."""
    found = []
    for path in checkpoint_paths(run):
        with suppress(DamagedCheckpoint):
            found.append(Checkpoint.open(path))
    return found


def last_saved(run: Run) -> CheckpointRecord | None:
    """The record of the furthest checkpoint that the run has saved, even if its tensors have gone since."""
    records = []
    for file in (*(path / RECORD for path in checkpoint_paths(run)[-2:]), run.saved_file):
        with suppress(DamagedCheckpoint):  # whoever opens that checkpoint names the damage
            records.append(CheckpointRecord.read(file))
    return max(records, key=lambda record: record.step, default=None)


def has_saved_before(run: Run) -> bool:
    """Tell whether the run has ever had a checkpoint, even if none is left."""
    return bool(last_saved(run)) or migrate.saved_without_a_record(run.results)


def note_saved(run: Run, path: Path) -> None:
    """Keep the record of the checkpoint at `path`, so that it is known later that there was one."""
    write_atomically(run.saved_file, (path / RECORD).read_bytes())


def describe_file(path: Path) -> tuple[int, int]:
    """Its size and CRC-32."""
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


def prune(run: Run, keep: int, milestones: Collection[int]) -> None:
    """Keep the newest `keep` complete checkpoints, the milestones, and any that ended a budget."""
    for checkpoint in complete_checkpoints(run)[:-keep]:
        record = checkpoint.record
        if not (checkpoint.step in milestones or record.milestone or record.finished):
            shutil.rmtree(checkpoint.path.rename(draft_path(checkpoint.path)))


def draft_path(path: Path) -> Path:
    """Where a checkpoint lies while it is being written or removed."""
    return path.with_name(f".partial-{path.name}")


def remove_drafts(run: Run) -> None:
    for path in run.checkpoints.glob(".partial-*"):
        shutil.rmtree(path, ignore_errors=True)

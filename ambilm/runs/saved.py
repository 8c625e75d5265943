"""All that a run has saved, read in one pass. Nothing here imports torch."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import (
    RECORD,
    Checkpoint,
    CheckpointRecord,
    DamagedCheckpoint,
    checkpoint_paths,
    last_saved,
)
from ambilm.runs.folder import Run


@dataclass(frozen=True)
class Version:
    """How far a run came under one of the budgets that it has had."""

    record: CheckpointRecord
    kept_in: Run | None = None
    """The folder under `earlier/` that holds it. None means the run's own."""


@dataclass(frozen=True)
class SavedWork:
    """A run's config and checkpoints. The default is a run that has not begun."""

    config: RunRecord | None = None
    last: CheckpointRecord | None = None
    """The record of the furthest checkpoint that it has saved, even if the tensors have gone since."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """The complete ones, oldest first."""
    damage: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with each checkpoint that has tensors and cannot be used, by the name of its folder."""
    has_checkpoint_folders: bool = False
    earlier: tuple[Version, ...] = ()
    """The versions that were set aside when its budget changed."""

    @classmethod
    def read(cls, run: Run) -> Self:
        records, checkpoints, damage = [], [], {}
        paths = checkpoint_paths(run)
        for path in paths:
            try:
                record = CheckpointRecord.read(path / RECORD)
                records.append(record)
                checkpoints.append(Checkpoint.of(path, record))
            except DamagedCheckpoint as error:
                if any(path.glob("*.distcp")):  # otherwise it was deleted to free space
                    damage[path.name] = str(error)
        if run.saved_file.exists():
            with suppress(DamagedCheckpoint):  # it is only a copy
                records.append(CheckpointRecord.read(run.saved_file))
        return cls(
            config=run.record() if run.exists() else None,
            last=max(records, key=lambda record: record.step, default=None),
            checkpoints=tuple(checkpoints),
            damage=damage,
            has_checkpoint_folders=bool(paths),
            earlier=_earlier_versions(run),
        )

    def checkpoint_at(self, step: int) -> Checkpoint | None:
        return next((each for each in self.checkpoints if each.step == step), None)

    def can_resume_at(self, step: int) -> bool:
        checkpoint = self.checkpoint_at(step)
        return checkpoint is not None and checkpoint.resumable

    def versions(self) -> list[Version]:
        """List what it has of every budget, with its own checkpoints before those that were set aside."""
        records = [each.record for each in self.checkpoints]
        if self.last:
            records.append(self.last)
        return [*map(Version, records), *self.earlier]

    def version_to_restore(self, steps: int) -> Version | None:
        """Find the furthest that it came under a budget of `steps`, unless that is where it stands now."""
        versions = [each for each in self.versions() if each.record.total_steps == steps]
        furthest = max(versions, key=lambda each: each.record.step, default=None)
        if furthest is None or furthest.kept_in:
            return furthest
        has_moved_on = self.last is not None and self.last.total_steps != steps
        has_begun_to = self.config is not None and self.config.steps != steps
        return furthest if has_moved_on or has_begun_to else None


def _earlier_versions(run: Run) -> tuple[Version, ...]:
    """A budget can have been reached twice, so the versions that still have checkpoints come first."""
    versions = []
    for kept in sorted(run.all_earlier(), key=lambda each: not checkpoint_paths(each)):
        record = last_saved(kept)
        if record:
            versions.append(Version(record, kept))
    return tuple(versions)

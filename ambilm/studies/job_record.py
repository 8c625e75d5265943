"""The record of a job as it was last submitted, which is `jobs/RUN/TASK.json` in its study's folder.

Its attempts are in `TASK.exits` beside it. The node appends those while `submit`, `cancel` or the feeder may
be replacing the record, and a shared filesystem would lose one of two such writes to the same file.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ambilm.cluster.job import NO_RUN, JobFiles, JobId
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.locks import Holder, holder, locked
from ambilm.records import migrate
from ambilm.records.run import RunRecord
from ambilm.records.stamp import stamp
from ambilm.runs.folder import EARLIER, Run
from ambilm.settings import read_record, read_yaml

FORMAT = 2
TRAIN = "train"
"""The task of the job that trains a run."""
REPORT = JobId(NO_RUN, "report")
"""The job that writes the report, once all the others have ended."""
TUNE = JobId(NO_RUN, "tune")
"""The job that follows the trials, and starts more of them or else the study's own jobs."""


@dataclass(frozen=True)
class MatchedBudget:
    """The reference objective and the budget behind a run's number of steps, saved to detect edits."""

    reference: str
    amount: int | float
    """The reference's budget, in steps, tokens or FLOPs."""
    in_flops: bool = False
    share: float | None = None
    """For an ending, its share of that budget."""
    decay: float | None = None
    """For an ending, the share of its own budget in which its rate decays."""

    def exceeds(self, other: "MatchedBudget | None") -> bool:
        """Tell whether this is a larger budget than `other`, and otherwise the same."""
        return other is not None and self._kind == other._kind and self.amount > other.amount

    @property
    def _kind(self) -> tuple[object, ...]:
        return self.reference, self.in_flops, self.share, self.decay

    def __str__(self) -> str:
        whose = f"{self.reference}'s FLOPs" if self.in_flops else self.reference
        if self.share is not None:
            whose += f" × {self.share:g}, with a decay of {self.decay}"
        return f"{whose} at {self.amount}"


@dataclass(frozen=True)
class Budget:
    """A budget that a run has been submitted with."""

    steps: int | None
    matched: MatchedBudget | None = None


class JobRecord(BaseModel, frozen=True, defer_build=True):
    """A job's spec as it was submitted, and who runs it. The default was never submitted."""

    slurm_id: str | None = None
    """The feeder fills this in with sed, so it stays the first key of its name, with another after it."""
    host: str | None = None
    pid: int | None = None
    """With `host`, the `submit` that runs the job where there is no SLURM."""
    deferred: bool = False
    """Whether it has yet to be given its settings, and starts once the trials have chosen them."""
    cancelled: bool = False

    role: str | None = None
    needs: tuple[JobId, ...] = ()
    digest: str | None = None
    """A digest of its inputs and of those of the jobs that it needs."""
    budgets: tuple[Budget, ...] = ()
    """For training, every budget that it has had, with the latest last."""
    settings: dict[str, Any] | None = None
    """What its settings file was given."""
    earlier_rules: bool = False
    """Whether release 0.1.0 first worked those settings out."""

    @property
    def is_submitted(self) -> bool:
        return bool(self.slurm_id or self.host or self.deferred or self.cancelled)

    def is_run_by(self, submitter: Holder | None) -> bool:
        return submitter is not None and (self.host, self.pid) == submitter

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def withdrawn(self) -> Self:
        """Return the record with its spec alone, as if it had not been submitted."""
        return self.updated(slurm_id=None, host=None, pid=None, deferred=False, cancelled=False)

    def write(self, files: JobFiles) -> None:
        values = {**stamp(FORMAT), "folder": str(files.folder), **self.model_dump(mode="json")}
        files.record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(files.record, json.dumps(values, indent=2) + "\n")

    @classmethod
    def read(cls, files: JobFiles) -> Self:
        fix = "Make sure that its job is not running, and remove it."
        values: dict[str, Any] = {"format": 1}
        if files.record.is_file():
            values = read_record(files.record, FORMAT, (), fix)
        if values["format"] == 1:
            values = _migrated(values, files)
        try:
            record = cls.model_validate(values)
            if record.settings is not None and files.id.task == TRAIN:
                RunRecord.of(record.settings)
            is_a_copy = _is_a_copy(files, Path(values.get("folder") or files.folder))
        except (ValueError, TypeError):
            raise UserError(f"{files.record} is damaged. {fix}") from None
        return record.withdrawn() if is_a_copy else record


def _is_a_copy(files: JobFiles, written_in: Path) -> bool:
    """A copy of a study must not take the original's jobs for its own. A study that has moved may."""
    original = written_in / files.record.relative_to(files.folder)
    return written_in != files.folder and original.exists() and not original.samefile(files.record)


def _migrated(receipt: dict[str, Any], files: JobFiles) -> dict[str, Any]:
    """Read the other files over which format 1 spread a job's record."""
    if files.id.run == NO_RUN or not files.settings.is_file():
        return migrate.job(receipt, None)
    if files.id.task != TRAIN:
        settings = read_yaml(files.settings)
        if "method" not in settings:
            raise UserError(f"{files.settings} is damaged: it has no `method`. Restore it, or remove it.")
        return migrate.job(receipt, settings)
    settings, run = RunRecord.read(files.settings).values, Run(files.folder / files.id.run)
    versions = []
    if migrate.matched_budget(settings):
        versions = [*map(Run, sorted(run.path.glob(f"{EARLIER}/*/"))), run]
    configs = [version.record().values for version in versions if version.exists()]
    return migrate.job(receipt, settings, [*configs, settings])


def recorded_jobs(folder: Path) -> list[JobId]:
    """List every job that was ever prepared in a study's folder, also those that its file no longer has."""
    files = (*folder.glob("jobs/*/*.json"), *folder.glob("jobs/*/*.yaml"))
    return sorted({JobId(file.parent.name, file.stem) for file in files})


@contextmanager
def submitting(folder: Path) -> Iterator[None]:
    """Be the only `submit` of this study. A local study holds this for as long as it runs."""
    refusal = f"Another `ambilm submit` is at work in {folder}. Wait, or use `ambilm cancel`."
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / "jobs" / ".lock", refusal))
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Change `out` in the study."
            ) from None
        yield


def submitter(folder: Path) -> Holder | None:
    """Find the `submit` that is at work in a study's folder, if one is."""
    return holder(folder / "jobs" / ".lock")

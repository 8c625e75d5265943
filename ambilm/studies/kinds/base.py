"""What every kind of job says of itself. The rest of `studies` treats all kinds alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from ambilm.changes import Change
from ambilm.cluster.job import JobId, Launch
from ambilm.cluster.profile import Cluster
from ambilm.registry import Registry
from ambilm.studies.cells import Cell
from ambilm.studies.controls import CONTROLS
from ambilm.studies.job_record import JobRecord
from ambilm.studies.outcomes import Outcome
from ambilm.studies.planning.resolve import Resolved
from ambilm.studies.runs import StudyRuns
from ambilm.studies.state import Snapshot


@dataclass(frozen=True)
class Site:
    """Where a study's jobs are about to run: on a cluster, or else on this machine."""

    study: StudyRuns
    cluster: Cluster | None
    nproc: int | None
    """Without a cluster, the value of `--nproc`."""
    runs: Mapping[str, Resolved]
    """The steps, layout and final config of each run, by name."""
    mlflow_parent: str | None = None
    """The id of the study's own run in MLflow."""


@dataclass(frozen=True)
class Facts:
    """All that a job is judged by."""

    study: StudyRuns
    snapshot: Snapshot
    outcomes: Mapping[str, Outcome]
    """The runs that have finished, by name."""


@dataclass(frozen=True)
class Output:
    """How what a job has left compares with what it is to make."""

    state: Literal["missing", "partial", "done", "stale", "outdated", "damaged", "set aside", "impossible"]
    """`set aside` is output that can be put back, and `impossible` is output that can no longer be made."""
    reason: str | None = None


@dataclass(frozen=True)
class Conflict:
    """A reason for `submit` to start nothing, since going on would pass off work as something else."""

    message: str
    """The rest of a sentence that starts with the job's name, and what to do."""
    is_edit: bool = True
    """Whether an edit of the study's file caused it. The report then refuses too."""

    @classmethod
    def of(cls, changes: Sequence[Change], fix: str) -> "Conflict":
        details = ", ".join(f"{key}={before!r} (now {now!r})" for key, before, now in changes)
        return cls(f"ran with {details}. Change the study back, or {fix}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class JobSpec(ABC):
    """One job that a study asks for. A subclass is a kind of job, and adds the fields that it needs."""

    id: JobId
    cell: Cell | None = None
    """The run that it belongs to. None for a job of the whole study, whose id has `NO_RUN`."""
    needs: tuple[JobId, ...] = ()
    """The jobs that must succeed before it starts."""
    inapplicable: str | None = None
    """Why it makes no sense for this run. It is then listed, and never started."""

    trains: ClassVar[bool] = False
    """Whether it trains its run. A job of any other kind is made again whenever one that it needs is."""

    @classmethod
    @abstractmethod
    def jobs_of(cls, study: StudyRuns) -> Iterable["JobSpec"]:
        """List the study's jobs of this kind, without touching a disk."""

    @abstractmethod
    def launch(self, site: Site) -> Launch:
        """Say what it runs. This is called before any job starts, so it may raise a `UserError`."""

    def inputs(self) -> dict[str, Any]:
        """Return the settings that decide its output, as JSON values."""
        return {}

    def output_path(self) -> Path | None:
        """Name a file or folder that it makes. If that is removed, the job is made again."""
        return None

    def settings(self, site: Site) -> dict[str, Any]:
        """Return what its settings file is to hold."""
        return self.inputs()

    def record(self, site: Site, earlier: JobRecord) -> JobRecord:
        """Make the record of a new submission, which replaces the `earlier` one."""
        digest = site.study.digest(self.id)
        return JobRecord(role=self.role, needs=self.needs, digest=digest, settings=self.settings(site))

    def output(self, facts: Facts) -> Output:
        """Judge what it has left. It is done if it exited with 0 on the inputs that it has now."""
        job, path = facts.snapshot.job(self.id), self.output_path()
        if job.exit_code != 0 or (path and not facts.snapshot.lookups.exists(path)):
            return Output("missing")
        if job.record.digest != facts.study.digest(self.id):
            return Output("stale", "its inputs have changed")
        return Output("done")

    def conflict(self, facts: Facts, under_way: bool) -> Conflict | None:
        """Say why the study's file contradicts a job that has output or is under way, if it does."""
        return None

    def names(self) -> list[str]:
        """List the names by which `--only` picks it."""
        names = [str(self.id), self.id.run, self.id.task]
        if self.cell is None:
            return names
        return [*names, self.cell.size, CONTROLS if self.cell.control else self.cell.objective]

    @property
    def is_optional(self) -> bool:
        """Whether it starts only when it is asked for, as the controls of a study of release 0.1.0 do."""
        return self.cell is not None and self.cell.control is not None and self.cell.earlier_rules

    @property
    def role(self) -> str:
        """The name under which its kind is registered."""
        return next(name for name, kind in KINDS.built_in.items() if kind is type(self))

    @property
    def trial_of(self) -> str | None:
        """The label of its search, if it belongs to a trial."""
        return self.cell.trial_of if self.cell else None


KINDS: Registry[JobSpec] = Registry("kind of job", JobSpec, "ambilm.studies.kinds")

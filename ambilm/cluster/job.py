"""A job's name, its files, and the program that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ambilm.errors import UserError

ATTEMPT = "=== job"
"""This text opens each attempt's part of a log."""
NO_RUN = ".study"
"""This name stands in for the run's in a job that belongs to the whole study, as the report does."""


class JobId(NamedTuple):
    """A job is known by the run that it belongs to, and by its task there, such as `train`."""

    run: str
    task: str

    def __str__(self) -> str:
        return f"{self.run}/{self.task}"


@dataclass(frozen=True)
class Attempt:
    """One start of a job that has ended. A job that requeues itself has several."""

    exit_code: int


@dataclass(frozen=True)
class Launch:
    """The program of a job, and what it needs from the machines that run it."""

    command: Sequence[str]
    """A module for `python -m`, and its arguments. Under SLURM every rank runs it."""
    ranks: int = 1
    """The number of processes. Each gets a GPU where there are any."""
    nodes: int | None = None
    """The number of whole nodes. None asks for a share of one, as the profile's `evaluation` describes."""
    mounts: Sequence[Path] = ()
    """The paths that a container must show it. The study's folder and the working folder always are."""
    saves: bool = False
    """Whether it saves and exits with code 75 when it is warned of its time limit, to be requeued."""
    progress_file: Path | None = None
    """A file that changes whenever it saves. Each change starts the count of its crashes again."""


@dataclass(frozen=True)
class JobFiles:
    """The files of one job, which are `jobs/RUN/TASK.*` in its study's folder."""

    study: str
    folder: Path
    id: JobId

    @property
    def name(self) -> str:
        """The name that SLURM and the messages use."""
        return f"{self.study}/{self.id}"

    @property
    def record(self) -> Path:
        return self._file("json")

    @property
    def settings(self) -> Path:
        return self._file("yaml")

    @property
    def script(self) -> Path:
        return self._file("sbatch")

    @property
    def log(self) -> Path:
        return self._file("log")

    @property
    def earlier_log(self) -> Path:
        """The logs of the submissions before the latest one."""
        return self.log.with_name(f"earlier {self.log.name}")

    @property
    def exits(self) -> Path:
        """A line for each attempt since the job was submitted. Only the job itself appends to it."""
        return self._file("exits")

    @property
    def stalls(self) -> Path:
        """The lines of `exits` since the last attempt that saved its progress."""
        return self._file("stalls")

    def attempts(self) -> tuple[Attempt, ...]:
        if not self.exits.is_file():
            return ()
        try:
            return tuple(Attempt(int(code)) for code in self.exits.read_bytes().split())
        except ValueError:
            raise UserError(f"{self.exits} is damaged. Remove it.") from None

    def clear_attempts(self) -> None:
        """Make way for a new submission. The log moves aside, or its errors would be blamed on that one."""
        self.exits.unlink(missing_ok=True)
        self.stalls.unlink(missing_ok=True)
        if self.log.exists():
            with self.earlier_log.open("ab") as earlier:
                earlier.write(self.log.read_bytes())
            self.log.unlink()

    def _file(self, suffix: str) -> Path:
        return self.folder / "jobs" / self.id.run / f"{self.id.task}.{suffix}"

"""A job is one run's training or one of its evaluations. Its files are `jobs/RUN/TASK.*` in the study."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from ambilm.cluster import slurm
from ambilm.cluster.job import JobFiles, JobId
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.locks import Holder, holder, locked
from ambilm.runs.folder import Run
from ambilm.settings import read_record

FORMAT = 1
TRAIN = "train"
OWN, REPORT, TUNE = ".study", "report", "tune"
"""`OWN` stands in for the run's name in a job that belongs to the whole study, as the report does."""
ATTEMPT = "=== job"
"""Opens each attempt's part of a log."""


@dataclass(frozen=True)
class Receipt:
    """The latest submission of a job: to SLURM, or else to the process `pid` on `host`."""

    slurm_id: str | None = None
    host: str | None = None
    pid: int | None = None
    cancelled: bool = False
    folder: str | None = None
    """The study's, so that a copy of it does not take the original's jobs for its own."""
    after_tuning: bool = False
    """Whether it is only promised, and starts once the trials have chosen its settings."""


@dataclass(frozen=True)
class Job:
    study: str
    run: Run
    task: str
    """`train`, or the label of an evaluation."""

    @property
    def files(self) -> JobFiles:
        return JobFiles(self.study, self._folder, JobId(self.run_name, self.task))

    @property
    def run_name(self) -> str:
        return self.run.path.name

    @property
    def name(self) -> str:
        return f"{self.study}/{self.run_name}/{self.task}"

    @property
    def settings_file(self) -> Path:
        return self._file("yaml")

    @property
    def script_file(self) -> Path:
        return self._file("sbatch")

    @property
    def log(self) -> Path:
        return self._file("log")

    @property
    def exits_file(self) -> Path:
        """The exit code of each attempt since the job was submitted, one to a line."""
        return self._file("exits")

    @property
    def stalls_file(self) -> Path:
        """The same, since the last attempt that saved a checkpoint."""
        return self._file("stalls")

    def is_called(self, name: str) -> bool:
        """Whether SLURM's job of this name is this one. The study may have been renamed since."""
        return name.endswith(f"/{self.run_name}/{self.task}")

    def command(self, nproc: int = 1) -> list[str]:
        """A module for `python -m`, and its arguments."""
        settings, run = str(self.settings_file), str(self.run.path)
        if self.run_name == OWN:
            return (
                ["ambilm.studies.jobs.waves", settings]
                if self.task == TUNE
                else ["ambilm", self.task, settings]
            )
        if self.task == TRAIN:
            command, ranks = ["ambilm", "train", settings, "--out", run], ["--nproc", str(nproc)]
        else:
            command, ranks = ["ambilm.studies.evaluate", settings, run], [str(nproc)]
        return command + ranks if nproc > 1 else command

    def exits(self) -> list[int]:
        try:
            return list(map(int, self.exits_file.read_bytes().split())) if self.exits_file.is_file() else []
        except ValueError:
            raise UserError(f"{self.exits_file} is damaged. Remove it.") from None

    def receipt(self) -> Receipt | None:
        if not (file := self._file("json")).is_file():
            return None
        fix = "Make sure that its job is not running, and remove it."
        values = read_record(file, FORMAT, (), fix)
        known = {each: values[each.name] for each in fields(Receipt) if each.name in values}
        if not all(isinstance(value, each.type) for each, value in known.items()):  # type: ignore[arg-type]
            raise UserError(f"{file} is damaged. {fix}")
        receipt = Receipt(**{each.name: value for each, value in known.items()})
        original = Path(receipt.folder or self._folder, file.relative_to(self._folder))
        return None if original.exists() and not original.samefile(file) else receipt

    def record(self, receipt: Receipt) -> None:
        values = {"format": FORMAT, **asdict(receipt), "folder": str(self._folder)}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file("json"), json.dumps(values) + "\n")

    def forget(self) -> None:
        """As if it had never been submitted."""
        for file in (self.exits_file, self.stalls_file, self._file("json")):
            file.unlink(missing_ok=True)

    def reset(self, settings: str) -> None:
        """Prepare a new submission. The old log moves aside, or `status` would report its errors again."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.settings_file, settings)
        self.forget()
        if self.log.exists():
            with (self.log.parent / f"earlier {self.log.name}").open("ab") as earlier:
                earlier.write(self.log.read_bytes())
            self.log.unlink()
        if self.task == TRAIN:
            self.run.archive_errors()

    @property
    def _folder(self) -> Path:
        return self.run.path.parent

    def _file(self, suffix: str) -> Path:
        return self._folder.joinpath("jobs", self.run_name, f"{self.task}.{suffix}")


def in_queue(jobs: Iterable[Job]) -> dict[Job, str]:
    """Keep those of the jobs that SLURM has yet to end, each with its SLURM id."""
    ids = {job: receipt.slurm_id for job in jobs if (receipt := job.receipt()) and receipt.slurm_id}
    live = slurm.in_queue({job.files.id: id for job, id in ids.items()})
    return {job: id for job, id in ids.items() if job.files.id in live}


def recorded_jobs(study: str, folder: Path) -> list[Job]:
    """Every job that was ever submitted in a study's folder."""
    return [
        Job(study, Run(folder / file.parent.name), file.stem) for file in sorted(folder.glob("jobs/*/*.json"))
    ]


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
    """The `submit` that is at work in a study's folder, if one is."""
    return holder(folder / "jobs" / ".lock")

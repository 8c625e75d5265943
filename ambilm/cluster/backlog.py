"""Keeping a study within a site's limit on queued jobs.

Jobs wait as files in `jobs/.study/backlog/`. A small job, the feeder, queues as many as there is room for,
and writes the id of each into its record. Its code is feeder.sh.
"""

import shlex
import shutil
import subprocess
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from ambilm.cluster import slurm
from ambilm.cluster.job import NO_RUN, JobFiles, JobId
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import render_header, shell_code
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically

FEEDER = JobId(NO_RUN, "feeder")
_NO_LIMIT = 10**9


def waiting(folder: Path) -> set[JobId]:
    """List the jobs of a study's folder that have yet to be given to SLURM."""
    return set(_entries(folder).values())


def remove(folder: Path, jobs: Collection[JobId]) -> None:
    for file, job in _entries(folder).items():
        if job in jobs:
            file.unlink(missing_ok=True)


def add(files: JobFiles, after: Sequence[JobId]) -> None:
    """Have a job queued that starts once the jobs `after` have succeeded. Its script must be written."""
    _write_entry(files, ["after_success", str(files.id), " ".join(map(str, after))])


def add_last(files: JobFiles, prefix: str) -> None:
    """Have a job queued that follows those of the runs whose names start with `prefix`, however they end."""
    _write_entry(files, ["after_any", prefix, str(files.id)])


def feeder_script(feeder: JobFiles, request: Cluster) -> str:
    header = render_header(feeder, request)
    slurm_folder = Path(shutil.which("sbatch") or "").parent
    arguments = (feeder.folder / "jobs", slurm_folder, request.max_jobs or _NO_LIMIT)
    call = shlex.join(["feed", *map(str, arguments), *slurm.options_of(header)])
    return f"{header}{shell_code('feeder.sh')}\n{call}\n"


def then_feed(feeder: JobFiles) -> str:
    """Return the lines that end the script of a job that adds to the backlog."""
    call = shlex.join(["feed_again", str(feeder.record), feeder.name, str(feeder.script)])
    return f"{shell_code('feed_again.sh')}\n{call}\n"


def feed(feeder: JobFiles) -> None:
    """Queue what there is room for now, and a feeder for the rest."""
    done = subprocess.run(["bash", feeder.script], capture_output=True, text=True)
    if done.returncode:
        left = len(waiting(feeder.folder))
        raise UserError(f"{done.stderr.strip()}\n{left} jobs are not queued. Submit again for them.")


def _write_entry(files: JobFiles, call: Sequence[str]) -> None:
    folder = _backlog_of(files.folder)
    folder.mkdir(parents=True, exist_ok=True)
    line = shlex.join([*call, *slurm.options_of(files.script.read_text())])
    write_atomically(folder / f"{time.time_ns()}@{files.id.run}@{files.id.task}", line + "\n")


def _entries(folder: Path) -> dict[Path, JobId]:
    return {file: JobId(*file.name.split("@")[1:]) for file in _backlog_of(folder).glob("[0-9]*@*@*")}


def _backlog_of(folder: Path) -> Path:
    return folder / "jobs" / NO_RUN / "backlog"

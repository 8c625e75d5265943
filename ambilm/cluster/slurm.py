"""SLURM's commands, each with a time limit. `sacct` is used where it works and never needed."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ambilm.cluster.job import JobId
from ambilm.errors import UserError

_SECONDS_TO_ANSWER = 60
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "TIMEOUT",
)


class SlurmError(UserError):
    """A command of SLURM's is missing, refused, or did not answer."""


@dataclass(frozen=True)
class Queued:
    """The name, state and reason that SLURM has for a job."""

    name: str
    state: str
    reason: str = ""

    @property
    def held(self) -> bool:
        """Whether it waits for a person, and would otherwise wait for ever."""
        return "HOLD" in self.state or (self.state == "PENDING" and "held" in self.reason.lower())

    @property
    def ended(self) -> bool:
        # A pre-empted job that SLURM requeues is PENDING, so PREEMPTED is for good.
        return self.state in (*_ENDED, "PREEMPTED")

    def is_job(self, job: JobId) -> bool:
        """SLURM's ids come round again, so the name must agree too. The study may have been renamed."""
        return self.name.endswith(f"/{job}")


def available() -> bool:
    return shutil.which("sbatch") is not None


def check_requests(scripts: Collection[str]) -> None:
    """Have SLURM check resources, account and partition without queueing, once for each distinct request."""
    own = ("--job-name=", "--output=")
    distinct = {
        tuple(word for word in options_of(each) if not word.startswith(own)): each for each in scripts
    }
    for script in distinct.values():
        _call("sbatch", "--test-only", *options_of(script), stdin=script)


def enqueue(script: str, after: Collection[str], however_they_end: bool = False) -> str:
    """Queue a script, to start once the jobs `after` have succeeded, and return its id."""
    kind = "afterany" if however_they_end else "afterok"
    dependency = [f"--dependency={kind}:{':'.join(after)}", "--kill-on-invalid-dep=yes"] if after else []
    answer = _call("sbatch", "--parsable", *dependency, *options_of(script), stdin=script)
    return answer.split()[-1].partition(";")[0]


def cancel(ids: Collection[str], only_pending: bool = False) -> None:
    if ids:
        _call("scancel", *(["--state=PENDING", "--quiet"] if only_pending else []), *ids)


def in_queue(ids: Mapping[JobId, str]) -> dict[JobId, str]:
    """Keep those of the jobs that SLURM has yet to end, each with its SLURM id."""
    known, live = look_up(list(ids.values())), {}
    for job, id in ids.items():
        if id in known and not known[id].ended and known[id].is_job(job):
            live[job] = id
    return live


def look_up(ids: Collection[str]) -> dict[str, Queued]:
    """Ask for the jobs with these ids. SLURM may have forgotten any that has ended."""
    if not ids:
        return {}
    try:
        lines = _call(
            "squeue", "--noheader", "--states=all", f"--jobs={','.join(ids)}", "--format=%i|%T|%j|%r"
        )
    except SlurmError as error:
        if "Invalid job id" not in str(error):  # its answer when the only job asked for is forgotten
            raise
        lines = ""
    rows = [line.split("|", 3) for line in lines.splitlines()]
    found = {id: Queued(name, state, reason) for id, state, name, reason in rows}
    return _accounted(set(ids) - found.keys()) | found


def options_of(script: str) -> list[str]:
    """List a script's options. Variables such as SBATCH_PARTITION outrank them, but not a command line."""
    return [shlex.split(line)[1] for line in script.partition("\n\n")[0].splitlines()[1:]]


def _accounted(ids: Collection[str]) -> dict[str, Queued]:
    """Ask `sacct` for jobs that `squeue` has forgotten. A cluster without accounting gives nothing."""
    if not ids:
        return {}
    try:
        lines = _call("sacct", "-nPX", f"--jobs={','.join(ids)}", "--format=JobIDRaw,State,JobName")
    except SlurmError:
        return {}
    rows = [line.split("|", 2) for line in lines.splitlines()]
    jobs = {id: Queued(name, state.partition(" ")[0]) for id, state, name in rows}  # "CANCELLED by 1000"
    return {id: job for id, job in jobs.items() if job.ended}  # its records can lag behind the queue


def _call(*command: str, stdin: str = "") -> str:
    # A user's SQUEUE_PARTITION would hide running jobs, which would then be submitted twice.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER, env=environment
        )
    except FileNotFoundError:
        raise SlurmError(f"There is no {command[0]} here. Run this on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {_SECONDS_TO_ANSWER} s. Try again later.") from None
    if result.returncode:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout

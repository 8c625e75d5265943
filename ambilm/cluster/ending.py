"""Why a job ended, as far as SLURM, its log and its exit code can tell."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from ambilm.cluster.job import ATTEMPT
from ambilm.errors import Diverged, Interrupted
from ambilm.runs.folder import PEER_LOST

_TAIL_BYTES = 2**18
_ERROR = re.compile(
    r"^(?:\[rank\d+\]: )?(error: .*|[\w.]+(?:Error|Exception)\b.*|.*: command not found)$", re.M
)
_CANCELLED = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL .*)?\*\*\*")
# SLURM 25.05 writes the time where earlier versions write the name of the daemon.
_STEPD = r"(?:slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.]+\] error:)"
# SLURM's state -> what slurmstepd logs for it (all there is without sacct), and what the user is told.
_KILLED = {
    "TIMEOUT": ("DUE TO TIME LIMIT", "reached the time limit. Raise `time` or `save_before` in the profile"),
    "OUT_OF_MEMORY": ("oom.kill", "ran out of the node's memory. Ask for more with a --mem directive"),
    "NODE_FAIL": ("DUE TO NODE FAILURE", "lost a node"),
    "PREEMPTED": ("DUE TO PREEMPTION", "was pre-empted, and the partition does not requeue"),
}


@dataclass(frozen=True)
class Ending:
    """How a job ended that did not succeed."""

    reason: str
    failed: bool = True
    """False if it was only stopped."""
    cancelled: bool = False


def last_attempt_in(log: Path) -> str | None:
    """Read the end of what the latest attempt logged. None means that there is no log."""
    if not log.is_file():
        return None
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").rpartition(ATTEMPT)[2]


def explain_ending(log: str, slurm_state: str, code: int | None, first_error: str | None = None) -> Ending:
    """Find the first real cause. `first_error` is one that the program recorded apart from its log."""
    for state, (trace, cause) in _KILLED.items():
        if slurm_state == state or re.search(f"{_STEPD}.*{trace}", log):
            return Ending(cause)
    if _CANCELLED.search(log):
        return Ending("cancelled", failed=False, cancelled=True)
    if code == Interrupted.exit_code:
        return Ending("interrupted", failed=False)
    for line in _ERROR.findall(f"{first_error or ''}\n{log}"):
        if not PEER_LOST.search(line):
            cause = line.removeprefix("error: ")
            return Ending(f"diverged: {cause}" if code == Diverged.exit_code else cause)
    if code is None:
        return Ending("ended without an exit code", failed=False)
    if code - 128 in set(signal.Signals):
        return Ending(f"killed by {signal.Signals(code - 128).name}")
    for line in reversed((first_error or log).splitlines()):
        if line and not re.match(f"srun:|{_STEPD}", line):
            return Ending(f"exit code {code}: {line}")
    return Ending(f"exit code {code}")

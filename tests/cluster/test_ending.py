"""What is made of a job's log, once SLURM has forgotten the job and without sacct."""

import pytest

from ambilm.cluster.ending import explain_ending, last_attempt_in

PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4312\n"
MEMORY = "torch.OutOfMemoryError: CUDA out of memory."
DATED = "[2025-07-01T00:00:00.123] error: *** JOB 7 ON n1 CANCELLED AT 2025-07-01T00:00:00"  # SLURM 25.05
STEPD = "slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00"


@pytest.mark.parametrize(
    ("log", "code", "failed", "reason"),
    [
        (f"{PEER}[rank3]: {MEMORY}\nsrun: error: n1: task 0: Exited\n", 1, True, MEMORY),
        (f"ValueError: an earlier attempt's\n=== job 7 at noon\n{MEMORY}\n", 1, True, MEMORY),
        ("error: The gradient was not finite.\n", 3, True, "diverged: The gradient was not finite."),
        (f"{STEPD} DUE TO TIME LIMIT ***\n", 143, True, "reached the time limit"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n", 1, True, "ran out of the node's"),
        (f"{STEPD} ***\n", 75, False, "cancelled"),
        (f"{DATED} DUE to SIGNAL Terminated ***\n", 75, False, "cancelled"),
        (f"{DATED} DUE TO TIME LIMIT ***\n", 143, True, "reached the time limit"),
        (PEER, 137, True, "killed by SIGKILL"),
        ("no such image\nsrun: error: n1: task 0: Exited\n", 1, True, "exit code 1: no such image"),
    ],
)
def test_the_first_real_error(tmp_path, log, code, failed, reason):
    (tmp_path / "log").write_text(log)
    ending = explain_ending(last_attempt_in(tmp_path / "log"), "", code)
    assert ending.failed == failed and ending.reason.startswith(reason)
    assert ending.cancelled == (reason == "cancelled")

"""What `status` makes of what a job left behind, once SLURM has forgotten it and without sacct."""

import pytest

from ambilm.cluster import slurm
from ambilm.errors import UserError
from ambilm.io.yaml import dump_yaml
from ambilm.studies.job import Receipt
from ambilm.studies.jobs.status import status
from ambilm.studies.jobs.submit import submit
from tests.studies.samples import make_cluster, make_study

PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4312\n"
MEMORY = "torch.OutOfMemoryError: CUDA out of memory."
DATED = "[2025-07-01T00:00:00.123] error: *** JOB 7 ON n1 CANCELLED AT 2025-07-01T00:00:00"  # SLURM 25.05
STEPD = "slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00"


@pytest.fixture
def job(tmp_path, corpus):
    study = make_study(tmp_path, corpus, evaluations=["perplexity", "infill"], set={"train.steps": 100})
    job = study.job(study.cells[0])
    job.reset(dump_yaml(study.cells[0].config.model_dump(mode="json")))
    job.record(Receipt(slurm_id="7"))
    return study, job


@pytest.mark.parametrize(
    ("log", "code", "expected"),
    [
        (f"{PEER}[rank3]: {MEMORY}\nsrun: error: n1: task 0: Exited\n", 1, ("failed", MEMORY)),
        (f"ValueError: an earlier attempt's\n=== job 7 at noon\n{MEMORY}\n", 1, ("failed", MEMORY)),
        ("error: The gradient was not finite.\n", 3, ("failed", "diverged: The gradient was not finite.")),
        (f"{STEPD} DUE TO TIME LIMIT ***\n", 143, ("failed", "reached the time limit")),
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n",
            1,
            ("failed", "ran out of the node's"),
        ),
        (f"{STEPD} ***\n", 75, ("stopped", "cancelled")),
        (f"{DATED} DUE to SIGNAL Terminated ***\n", 75, ("stopped", "cancelled")),
        (f"{DATED} DUE TO TIME LIMIT ***\n", 143, ("failed", "reached the time limit")),
        (PEER, 137, ("failed", "killed by SIGKILL")),
        ("no such image\nsrun: error: n1: task 0: Exited\n", 1, ("failed", "exit code 1: no such image")),
    ],
)
def test_the_first_real_error(job, monkeypatch, log, code, expected):
    study, job = job
    monkeypatch.setattr(slurm, "look_up", lambda ids: {})
    job.log.write_text(log)
    job.exits_file.write_text(f"{code}\n")
    training, perplexity, infill = status(study)
    assert training.state == expected[0] and training.detail.startswith(expected[1])
    assert (perplexity.state, infill.state) == ("blocked", "not applicable")


def test_the_eta_follows_the_recent_pace(job, monkeypatch):
    study, job = job
    monkeypatch.setattr(slurm, "look_up", lambda ids: {"7": slurm.Queued(job.name, "RUNNING")})
    job.run.path.mkdir()
    job.run.config_file.write_text(job.settings_file.read_text())
    for step in range(1, 61):
        job.run.append_metrics({"step": step, "seconds_per_step": 9.0 if step < 40 else 2.0, "x": "x" * 9000})
    with job.run.metrics_file.open("a") as file:
        file.write('{"step": 61, "sec')
    training = status(study)[0]
    assert (training.state, training.step, training.steps, training.eta) == ("running", 60, 100, 80)


def test_another_jobs_id_is_not_taken_for_ours(job, monkeypatch):
    monkeypatch.setattr(slurm, "look_up", lambda ids: {"7": slurm.Queued("someone else's", "RUNNING")})
    assert not status(job[0])[0].active


def test_nothing_is_submitted_twice_while_slurm_cannot_be_asked(job, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert status(job[0])[0].state == "unknown"
    with pytest.raises(UserError, match="nothing was started"):
        submit(job[0], make_cluster())

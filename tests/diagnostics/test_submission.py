"""`doctor --cluster`, on a real two-node SLURM cluster of CPUs and, for GPUs, as far as the script."""

import json
import signal
import subprocess
import sys
from statistics import median

import pytest

from ambilm.cluster import slurm as commands
from ambilm.cluster.profile import load_cluster
from ambilm.diagnostics.doctor import doctor
from ambilm.diagnostics.synthetic import synthetic_corpus
from ambilm.errors import UserError
from ambilm.io.units import in_bytes
from ambilm.io.yaml import dump_yaml
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.runs.folder import Run
from ambilm.settings import read_yaml
from tests.paths import ROOT
from tests.studies.private_slurm import wait_until
from tests.studies.samples import AMBILM, make_cluster

DOCTOR = ("doctor", "--cluster", "profile.yaml")


def write_profile(folder, **keys):
    (folder / "profile.yaml").write_text(dump_yaml({"nodes": 2, "python": sys.executable, **keys}))


def test_a_job_goes_through_the_set_up_and_the_container_and_is_set_beside_the_plan(slurm, tmp_path):
    wrapper = ["bash", "-c", 'touch "$GREETING-$(hostname)" && exec "$@"', "bash"]
    container = {"runtime": "command", "arguments": wrapper}
    write_profile(tmp_path, setup=["export GREETING=hello"], container=container, peak_tflops=0.1)
    python = (sys.executable, "-X", "importtime", "-m", "ambilm")
    done = slurm.run(*python, *DOCTOR, "--path", "out", "--json", cwd=tmp_path)

    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert {file.name for file in tmp_path.glob("hello-*")} == {"hello-node1", "hello-node2"}
    checks = {each["name"]: each for each in json.loads(done.stdout)}
    assert all(each["ok"] for each in checks.values())
    assert checks.keys() >= {"driver", "transport", "bandwidth", "write out", "speed", "memory", "job"}
    assert "2 rank(s) on 2 host(s)" in checks["collective"]["detail"]
    (folder,) = tmp_path.glob("runs/doctor-*")
    planned = slurm.run(
        *AMBILM, "plan", folder / "doctor.yaml", "--cluster=profile.yaml", "--json", cwd=tmp_path
    )
    assert checks["memory"]["detail"].endswith(in_bytes(json.loads(planned.stdout)["runs"][0]["memory"]))
    run = Run(folder / "trial-nxtuni-s0")
    speeds = [line["seconds_per_step"] for line in run.metrics()[6:]]
    assert float(checks["speed"]["detail"].split()[0]) == pytest.approx(median(speeds), rel=0.01)
    assert "`plan` assumes" in checks["speed"]["detail"]
    assert not run.checkpoints.exists() and not (folder / "data").exists() and not slurm.queue()


def test_a_job_that_fails_is_not_requeued_and_its_log_is_named(slurm, tmp_path):
    write_profile(tmp_path, setup=["modul load cuda"])
    printed = slurm.run(*AMBILM, *DOCTOR, "--nodes=1", cwd=tmp_path, code=1).stdout
    (log,) = tmp_path.glob("runs/*/jobs/*/train.log")
    assert printed.startswith("FAILED  job: ") and f"modul: command not found. See {log}" in printed
    assert not slurm.queue()


def test_ranks_that_cannot_use_their_gpus_each_say_so_and_train_nothing(slurm, tmp_path):
    hidden = ["env", "SLURM_GPUS_ON_NODE=1", "CUDA_VISIBLE_DEVICES=99"]
    write_profile(tmp_path, container={"runtime": "command", "arguments": hidden})
    lines = slurm.run(*AMBILM, *DOCTOR, cwd=tmp_path, code=1).stdout.splitlines()
    for rank in (0, 1):
        assert any(
            line.startswith(f"FAILED  device (rank {rank}): SLURM gave this job GPUs") for line in lines
        )
    assert lines[-1].startswith("FAILED  job: Nothing was trained")


def test_ctrl_c_cancels_the_job(slurm, tmp_path):
    write_profile(tmp_path, directives=["--begin=now+1hour"])
    command = slurm.inside(*AMBILM, *DOCTOR, cwd=tmp_path)
    with subprocess.Popen(command, env=slurm.environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "is PENDING" in line)
        assert slurm.queue()
        process.send_signal(signal.SIGINT)
        assert "Cancelled job" in process.stderr.read()
    assert process.returncode == 75
    wait_until(lambda: not slurm.queue(), "the job is gone", 30)


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    """SLURM takes each script, and forgets its job at once."""
    queued = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "available", lambda: True)
    monkeypatch.setattr(commands, "check_requests", lambda _: None)
    monkeypatch.setattr(commands, "enqueue", lambda script, _: queued.append(script) or "7")
    monkeypatch.setattr(commands, "look_up", lambda _: {})
    return queued


@pytest.mark.parametrize(
    ("options", "nodes", "width"), [({}, 2, 768), ({"size": "1.3b"}, 4, 2048), ({"nodes": 3}, 3, 768)]
)
def test_on_gpus_it_asks_for_a_short_job_of_a_real_size(
    scripts, tmp_path, monkeypatch, options, nodes, width
):
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    (check,) = doctor(cluster=load_cluster(ROOT / "deploy/clusters/bare.yaml"), **options)
    assert not check.ok and "left no log" in check.detail
    assert f"--nodes={nodes}\n" in scripts[0] and "--time=00:30:00\n" in scripts[0]
    (file,) = tmp_path.glob("runs/*/jobs/*/train.yaml")
    settings = read_yaml(file)
    assert settings["run"]["model"]["width"] == width
    assert settings["corpus"] == {"seq_len": 1024, "vocab_size": 50_258}


def test_the_jobs_corpus_has_the_shape_that_was_planned(tmp_path):
    synthetic_corpus(tmp_path / "data", seq_len=1024, vocab_size=50_258)
    corpus = Corpus.open(tmp_path / "data")
    assert corpus.tokens("train") > 400_000 and corpus.unigram().shape == (50_258,)


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"size": "125x"}, {}, "125m"),
        ({"nodes": 0}, {}, "at least 1"),
        ({}, {"setup": ["if"]}, "not valid bash"),
    ],
)
def test_a_mistake_is_refused_before_the_queue_and_leaves_nothing(scripts, tmp_path, options, keys, message):
    with pytest.raises(UserError, match=message):
        doctor(cluster=make_cluster(**keys), **options)
    assert not scripts and not list(tmp_path.glob("runs/*"))

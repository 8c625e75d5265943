"""The real Dockerfile, as `make image-test` builds it: training inside, alone and as the ranks of a job."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ambilm.runs.folder import Run
from ambilm.settings import read_yaml
from tests.corpora import make_corpus
from tests.paths import ROOT
from tests.studies.private_slurm import wait_until

IMAGE = os.environ.get("AMBILM_TEST_IMAGE", "")
STRANGER = 23456
"""A user that the image does not know, as is every user of a cluster."""
SETTINGS = {
    "model": {"layers": 2, "width": 32, "dropout": 0},
    "train": {"steps": 40, "global_batch": 4, "precision": "fp32", "log_every": 1, "validate_rows": 4},
    "optimizer": {"lr": 1e-3, "eps": 1e-6},
}
TRAIN = ["train", "tiny", "hybpre", "settings.yaml", "--data", "corpus", "--out", "run"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IMAGE, reason="`make image-test` builds the image")]


def workspace(folder: Path) -> Path:
    make_corpus(folder / "corpus")
    (folder / "settings.yaml").write_text(json.dumps(SETTINGS))
    return folder


def inside(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    wrapped = [ROOT / "docker" / "run-local.sh", IMAGE, *command]
    return subprocess.run(wrapped, cwd=folder, capture_output=True, text=True)


def losses(run: Path) -> list[float]:
    return [line["loss"] for line in Run(run).metrics()]


@pytest.fixture(scope="module")
def expected(tmp_path_factory) -> list[float]:
    """One process, outside any container."""
    folder = workspace(tmp_path_factory.mktemp("outside"))
    subprocess.run(
        [sys.executable, "-m", "ambilm", *TRAIN, "--set=tracking.enabled=false"], cwd=folder, check=True
    )
    assert len(losses(folder / "run")) == SETTINGS["train"]["steps"]
    return losses(folder / "run")


def test_the_image_is_not_root_and_holds_the_tested_versions(tmp_path: Path):
    config = json.loads(subprocess.check_output(["buildah", "inspect", "--type=image", IMAGE]))
    assert config["OCIv1"]["config"]["User"] == "10001"
    installed = json.loads(inside(tmp_path, "pip", "list", "--format=json").stdout)
    versions = {
        each["name"].lower().replace("_", "-"): each["version"].partition("+")[0] for each in installed
    }
    lines = (ROOT / "constraints.txt").read_text().lower().replace("_", "-").splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    shared = pinned.keys() & versions.keys()
    assert {"torch", "deepspeed", "megatron-core", "mlflow"} <= shared
    assert {name: versions[name] for name in shared} == {name: pinned[name] for name in shared}


def test_any_user_has_infinibands_libraries_a_compiler_and_caches(tmp_path: Path):
    os.chown(tmp_path, STRANGER, STRANGER)
    program = """
import ctypes, os, pathlib, torch
for library in ("libibverbs.so.1", "libmlx5.so.1"):  # the names that NCCL opens
    ctypes.CDLL(library)
pathlib.Path("~/.triton/cache").expanduser().mkdir()
print(torch.compile(lambda x: 2 * x + 1)(torch.ones(2)).tolist())
"""
    result = inside(tmp_path, "env", "-u", "USER", "-u", "LOGNAME", "HOME=/", "python", "-c", program)
    assert result.stdout == "[3.0, 3.0]\n", result.stderr


def test_a_mistake_keeps_its_exit_code(tmp_path: Path):
    result = inside(tmp_path, "ambilm", "inspect", "nothing")
    assert result.returncode == 2
    assert "no prepared corpus" in result.stderr


def test_any_user_trains_in_the_image_as_outside_it(tmp_path: Path, expected: list[float]):
    os.chown(workspace(tmp_path), STRANGER, STRANGER)
    result = inside(tmp_path, "ambilm", *TRAIN)
    assert result.returncode == 0, result.stderr
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-5)
    assert (tmp_path / "mlflow.db").stat().st_uid == STRANGER


def test_containers_are_the_ranks_of_a_job_that_saves_and_requeues(
    slurm, tmp_path: Path, expected: list[float]
):
    folder = workspace(tmp_path)
    profile = read_yaml(ROOT / "deploy" / "clusters" / "command.yaml")
    script = ROOT / profile["container"]["arguments"][0]
    profile |= {"time": "00:30:00", "container": {"runtime": "command", "arguments": [str(script), IMAGE]}}
    study = {
        "data": "corpus",
        "out": "out",
        "sizes": [{"small": ["tiny", "settings.yaml"]}],
        "objectives": ["hybpre"],
        "set": {"parallel.tensor": 2, "tracking.enabled": False},
        "evaluations": ["perplexity"],
    }
    (folder / "profile.yaml").write_text(json.dumps(profile))
    (folder / "study.yaml").write_text(json.dumps(study))

    def ambilm(command: str) -> list[dict]:
        arguments = [command, "study.yaml", "--cluster", "profile.yaml", "--json"]
        return json.loads(slurm.run(sys.executable, "-m", "ambilm", *arguments, cwd=folder).stdout)

    training = next(job for job in ambilm("submit") if job["task"] == "train")
    run, job = folder / "out" / training["run"], training["slurm_id"]
    wait_until(lambda: Run(run).metrics() or job not in slurm.queue(), "the first step is logged")
    slurm.run("scancel", "--signal=USR1", job, code=None)
    slurm.drain()
    log = (folder / "out" / "jobs" / run.name / "train.log").read_text()
    assert {each["state"] for each in ambilm("status")} == {"done"}, log

    assert (folder / "out" / "jobs" / run.name / "train.exits").read_text().split() == ["75", "0"]
    assert losses(run) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_the_wrapper_alone_reaches_the_command(tmp_path: Path, number):
    waits = 'trap "exit 75" USR1 TERM; : > ready; for _ in {1..300}; do sleep 0.1; done'
    with subprocess.Popen(
        [ROOT / "docker" / "run-local.sh", IMAGE, "bash", "-c", waits], cwd=tmp_path
    ) as rank:
        wait_until((tmp_path / "ready").exists, "it runs", 60)
        rank.send_signal(number)
    assert rank.returncode == 75

"""Job scripts as text. test_slurm.py runs them."""

import shlex
from pathlib import Path

import pytest

from ambilm.errors import UserError
from ambilm.studies.jobs.submit import submit
from tests.studies.samples import make_cluster, make_study


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch):
    monkeypatch.setattr("ambilm.studies.jobs.slurm.available", lambda: False)


def scripts(folder, profile, **keys):
    return [each.script for each in submit(make_study(folder, **keys), make_cluster(**profile), dry_run=True)]


def launch(script):
    return shlex.split(script[script.index("\nsrun") :].replace("\\\n", ""))


def test_a_dry_run_needs_nothing_and_writes_nothing(tmp_path, capsys):
    profile = {
        "nodes": 2,
        "gpus_per_node": 2,
        "account": "my lab",
        "directives": ["--qos=high", "--exclusive"],
    }
    training, evaluation = scripts(
        tmp_path, profile, evaluations=["perplexity", "infill"]
    )  # nxtuni cannot fill
    for line in ("--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2", "--account='my lab'", "--qos=high"):
        assert f"\n#SBATCH {line}\n" in training
    assert "--signal=USR1@300" in training and "--signal" not in evaluation and "--nodes=1" in evaluation
    warnings = capsys.readouterr().err
    assert "no prepared corpus" in warnings and "no sbatch" in warnings
    assert not (tmp_path / "runs").exists()


def test_a_gres_directive_replaces_the_request_for_gpus(tmp_path):
    (script,) = scripts(tmp_path, {"gpus_per_node": 4, "directives": ["--gres=gpu:a100:4"]})
    assert "--gres=gpu:a100:4" in script and "--gpus-per-node" not in script


def test_each_runtime_wraps_each_rank(tmp_path, monkeypatch):
    (work := tmp_path / "my work").mkdir()
    monkeypatch.chdir(work)
    mounts = f"/data/text:/data/text,{work}:{work},/scratch:/tmp"
    image = {"image": "docker://ambilm", "mounts": ["/scratch:/tmp"]}
    expected = {
        "pyxis": [
            "--container-image=docker://ambilm",
            f"--container-mounts={mounts}",
            f"--container-workdir={work}",
        ],
        "apptainer": ["apptainer", "exec", "--nv", "--pwd", str(work), "--bind", mounts, "docker://ambilm"],
        "command": ["wrap", "$HOME; a"],
    }
    for runtime, wrapper in expected.items():
        container = {"runtime": runtime} | ({"arguments": wrapper} if runtime == "command" else image)
        (script,) = scripts(work, {"gpus_per_node": 1, "container": container}, data="/data/text")
        words = launch(script)
        assert words[words.index("--wait=300") + 1 : words.index("train")] == [
            *wrapper,
            "python",
            "-m",
            "ambilm",
        ]


@pytest.mark.parametrize("name", ["a\nb", "a\\b"])
def test_a_folder_that_sbatch_cannot_name_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="Change `out`"):
        scripts(tmp_path, {}, out=str(tmp_path / name))


def test_a_folder_that_a_container_cannot_mount_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot mount"):
        scripts(tmp_path, {"container": {"runtime": "pyxis", "image": "a"}}, data=Path("/a,b"))

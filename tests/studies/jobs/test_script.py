"""Job scripts as text. test_slurm.py runs them."""

import shlex
from pathlib import Path

import pytest

from ambilm.errors import UserError
from ambilm.studies.jobs.submit import submit
from tests.studies.samples import make_cluster, make_study


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch):
    monkeypatch.setattr("ambilm.cluster.slurm.available", lambda: False)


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


@pytest.mark.parametrize(
    ("profile", "cores"), [({}, 1), ({"gpus_per_node": 2}, 4), ({"gpus_per_node": 2, "cpus_per_rank": 1}, 1)]
)
def test_a_rank_with_a_gpu_gets_cores_for_its_data_workers(tmp_path, profile, cores):
    for script in scripts(tmp_path, profile, evaluations=["perplexity"]):
        assert f"#SBATCH --cpus-per-task={cores}\n" in script and f"--cpus-per-task={cores}" in launch(script)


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


def test_an_evaluation_asks_for_a_small_share_of_a_node(tmp_path):
    directives = ["--gres=gpu:a100:8", "--exclusive", "--mem=400G", "--qos=high"]
    profile = {"gpus_per_node": 8, "directives": directives}
    study = {"evaluations": ["perplexity"], "set": {"train.global_batch": 8}}
    _, script = scripts(tmp_path, profile, **study)
    for line in ("ntasks-per-node=1", "time=04:00:00", "gres=gpu:a100:1", "mem=51200M", "qos=high"):
        assert f"\n#SBATCH --{line}\n" in script
    assert "--exclusive" not in script
    own = {"ranks": 2, "time": "08:00:00", "partition": "short", "directives": []}
    _, script = scripts(tmp_path, profile | {"evaluation": own}, **study)
    for line in ("gpus-per-node=2", "time=08:00:00", "partition=short"):
        assert f"\n#SBATCH --{line}\n" in script
    assert "--qos" not in script


def test_a_container_sees_a_task_file_and_the_hubs_cache(tmp_path, monkeypatch):
    for name in ("tasks", "cache"):
        (tmp_path / name).mkdir()
    (task := tmp_path / "tasks" / "mine.yaml").touch()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    profile = {"container": {"runtime": "pyxis", "image": "a"}}
    every = scripts(tmp_path, profile, evaluations={"zeroshot": {"tasks": [str(task)]}})
    [script] = [each for each in every if "--job-name=study/s-nxtuni-s0/zeroshot" in each]
    assert f"{task.parent}:{task.parent}" in script and f"{tmp_path}/cache:" in script


@pytest.mark.parametrize(
    ("task", "installed", "message"),
    [
        ("hellaswg", True, "Did you mean 'hellaswag'"),
        ("no.yaml", True, "no.yaml"),
        ("piqa", False, "need lm-eval"),
    ],
)
def test_zero_shot_tasks_are_checked_before_any_training(
    tmp_path, corpus, monkeypatch, task, installed, message
):
    monkeypatch.setattr("ambilm.evaluation.builtin.zeroshot.lm_eval_is_installed", lambda: installed)
    with pytest.raises(UserError, match=message):
        submit(make_study(tmp_path, corpus, evaluations={"zeroshot": {"tasks": ["arc_easy", "mmlu", task]}}))
    assert not (tmp_path / "runs" / "s-nxtuni-s0").exists()

"""Studies on a real two-node SLURM cluster."""

import json
import sys

import pytest

from ambilm.io.yaml import dump_yaml
from ambilm.runs.folder import Run
from ambilm.studies.study import load_study
from tests.studies.private_slurm import wait_until
from tests.studies.samples import AMBILM, write_study

SERVER = "http://127.0.0.1:5000"  # in the cluster's own network namespace
AWKWARD = """it's "50%j" $HOME `id` #1"""
REQUEST = """
import sys
from urllib.request import Request, urlopen
request = Request(sys.argv[1], sys.argv[2].encode() or None, {"Content-Type": "application/json"})
print(urlopen(request).read().decode())
"""


class User:
    """Types commands on the cluster's login node."""

    def __init__(self, slurm, folder, corpus, profile, **study):
        self.slurm, self.folder = slurm, folder
        self.file = write_study(folder, corpus, **study)
        self.use(profile)

    def use(self, profile):
        (self.folder / "profile.yaml").write_text(dump_yaml({"time": "00:30:00", **profile}))

    def run(self, *command, code=0):
        return self.slurm.run(
            *AMBILM, *command, self.file, "--cluster", "profile.yaml", cwd=self.folder, code=code
        )

    def json(self, command):
        return json.loads(self.run(command, "--json").stdout)

    def states(self):
        return [(each["state"], each["detail"]) for each in self.json("status")]


@pytest.fixture
def tracking_server(slurm, tmp_path):
    """MLflow's own server application, in one process."""
    environment = [
        f"_MLFLOW_SERVER_FILE_STORE=sqlite:///{tmp_path}/server.db",
        f"_MLFLOW_SERVER_ARTIFACT_ROOT={tmp_path}",
    ]
    command = [
        "env",
        *environment,
        sys.executable,
        "-m",
        "uvicorn",
        "--port",
        "5000",
        "mlflow.server.fastapi_app:app",
    ]

    def call(path, **body):
        url, data = f"{SERVER}/api/2.0/mlflow/{path}", json.dumps(body) if body else ""
        return json.loads(slurm.run(sys.executable, "-c", REQUEST, url, data).stdout)

    with slurm.daemon(*command, log=(log := tmp_path / "server.log")):
        wait_until(lambda: "Uvicorn running" in log.read_text(), "MLflow listens")
        call("experiments/search?max_results=1")  # it makes its tables now
        yield call


def test_a_signalled_job_requeues_and_ends_as_if_uninterrupted(slurm, tracking_server, corpus, tmp_path):
    from tests.training.runs import assert_same_run, trained

    (folder := tmp_path / AWKWARD).mkdir()
    settings = {
        "parallel": {"tensor": 2, "pipeline": 2},
        "model.dropout": 0.1,
        "train.steps": 20,
        "train.micro_batch": 2,
        "tracking": {"enabled": True, "uri": SERVER},
    }
    profile = {"nodes": 2, "ranks_per_node": 2}
    user = User(slurm, folder, corpus, profile, objectives="hybpre", set=settings, evaluations=["perplexity"])
    (cell,) = load_study(user.file).cells
    training, _ = user.json("submit")
    assert user.json("submit") == []

    wait_until(lambda: cell.run.exists() or training["slurm_id"] not in slurm.queue(), "it starts")
    slurm.run("scancel", "--signal=USR1", training["slurm_id"])
    wait_until(lambda: slurm.queue()[training["slurm_id"]][0] == "PENDING", "it has requeued itself")
    stopped, waiting = user.json("status")
    assert (stopped["state"], stopped["detail"], waiting["state"]) == ("waiting", "requeued", "waiting")
    assert 0 < stopped["step"] < 20 and stopped["eta"] > 0
    slurm.drain()
    assert user.states() == [("done", None)] * 2 and user.json("submit") == []
    assert (cell.run.path.parent / "jobs" / cell.name / "train.exits").read_text() == "75\n0\n"

    untracked = cell.config.model_copy(
        update={"tracking": cell.config.tracking.model_copy(update={"enabled": False})}
    )
    assert_same_run(cell.run, trained(untracked, tmp_path / "uninterrupted", ranks=4))

    experiment = tracking_server("experiments/get-by-name?experiment_name=ambilm")["experiment"][
        "experiment_id"
    ]
    child, parent = tracking_server("runs/search", experiment_ids=[experiment])["runs"]
    tags, metrics = (
        {each["key"]: each["value"] for each in child["data"][part]} for part in ("tags", "metrics")
    )
    assert (tags["mlflow.parentRunId"], tags["objective"]) == (parent["info"]["run_id"], "hybpre")
    for task in ("train", "perplexity"):
        receipt = json.loads((cell.run.path.parent / "jobs" / cell.name / f"{task}.json").read_text())
        assert tags[f"slurm.{task}"] == receipt["slurm_id"]
    assert child["info"]["status"] == parent["info"]["status"] == "FINISHED"
    assert (cell.run.path.parent / "report" / "index.html").exists()  # which the last job wrote
    assert metrics["eval/perplexity/perplexity"] == pytest.approx(
        cell.run.evaluations()[0].metrics["perplexity"].value
    )
    history = tracking_server(
        f"metrics/get-history?run_id={child['info']['run_id']}&metric_key=loss&max_results=99"
    )
    assert sorted(point["step"] for point in history["metrics"]) == list(range(1, 21))


def test_a_crash_is_retried_so_often_and_no_more(slurm, corpus, tmp_path):
    user = User(
        slurm, tmp_path, corpus, {"retries": 1, "setup": ["modul load cuda"]}, evaluations=["perplexity"]
    )
    first = user.json("submit")
    slurm.drain()
    assert (tmp_path / "runs/jobs/s-nxtuni-s0/train.exits").read_text() == "127\n127\n"
    (state, detail), evaluation = user.states()
    assert state == "failed" and detail.endswith("modul: command not found")
    assert evaluation == ("blocked", "needs s-nxtuni-s0")

    user.use({"setup": ["sleep 300"]})
    again = user.json("submit")
    assert [each["task"] for each in again] == ["train", "perplexity"]
    assert not {each["slurm_id"] for each in first} & {each["slurm_id"] for each in again}
    wait_until(lambda: slurm.queue()[again[0]["slurm_id"]][0] == "RUNNING", "it runs")
    assert len(user.json("cancel")) == 2
    slurm.drain()
    assert user.states()[0] == ("stopped", "cancelled")


# Stands in for Python. It notes what it was given and how full the queue is, and a run of the seed 1 fails.
RANK = """#!/bin/bash
echo "$GREETING $(squeue --noheader | wc -l) ${*: -1}" >> ran
[[ $* != *s1/train* ]] || exit 2
"""
# Saves a checkpoint in each attempt up to the third, and always crashes.
CRASHING = """#!/bin/bash
[[ $* == *train* ]] || exit 0
mkdir -p "${*: -1}" && echo >> attempts
(($(wc -l < attempts) > 3)) || cp attempts "${*: -1}/saved.json"
exit 1
"""


def program(folder, text):
    (file := folder / "program").write_text(text)
    file.chmod(0o755)
    return str(file)


def test_a_study_stays_within_the_job_limit_and_ends_with_its_report(slurm, corpus, tmp_path):
    (folder := tmp_path / AWKWARD).mkdir()
    profile = {"max_jobs": 4, "python": program(folder, RANK), "setup": ["export GREETING=hello"]}
    user = User(slurm, folder, corpus, profile, seeds=[0, 1, 2], evaluations=["perplexity"])
    export = "SBATCH_EXPORT=NONE"
    started = slurm.run(
        "env", export, *AMBILM, "submit", user.file, "--cluster=profile.yaml", "--json", cwd=folder
    )
    assert [bool(each["slurm_id"]) for each in json.loads(started.stdout)] == [True] * 2 + [False] * 4
    slurm.drain()
    greetings, sizes, names = zip(
        *(line.split(" ", 2) for line in (folder / "ran").read_text().splitlines()), strict=True
    )
    assert set(greetings) == {"hello"} and max(map(int, sizes)) <= 4
    assert sorted(name[-2:] for name in names[:-1]) == ["s0", "s0", "s1", "s2", "s2"]
    assert names[-1].endswith("report.yaml") and len(load_study(names[-1]).cells) == 3


def test_a_held_job_is_shown_as_such_and_cancelling_empties_the_backlog(slurm, corpus, tmp_path):
    user = User(slurm, tmp_path, corpus, {"max_jobs": 3, "directives": ["--hold"]}, seeds=[0, 1])
    user.run("submit")
    first, second = user.json("status")
    assert (first["state"], first["eta"], second["detail"]) == ("held", None, "for room in the queue")
    assert "scontrol release" in first["detail"] and user.json("submit") == []
    assert len(user.json("cancel")) == 2 and not slurm.queue()
    assert user.states() == [("stopped", "cancelled")] * 2


def test_a_checkpoint_between_crashes_starts_their_count_again(slurm, corpus, tmp_path):
    User(slurm, tmp_path, corpus, {"retries": 1, "python": program(tmp_path, CRASHING)}).run("submit")
    slurm.drain()
    assert (tmp_path / "runs/jobs/s-nxtuni-s0/train.exits").read_text() == "1\n" * 4


def test_what_the_cluster_would_refuse_never_reaches_the_queue(slurm, corpus, tmp_path):
    user = User(slurm, tmp_path, corpus, {"partition": "gpu"})
    assert "invalid partition" in user.run("submit", code=2).stderr.lower()
    assert not slurm.queue() and not Run(tmp_path / "runs" / "s-nxtuni-s0").exists()


@pytest.mark.slow
def test_the_doctor_meets_the_ranks_of_both_nodes(slurm, tracking_server, tmp_path):
    result = slurm.run(
        "srun", "--nodes=2", *AMBILM, "doctor", "--json", "--tracking-uri", SERVER, cwd=tmp_path
    )
    checks = {each["name"]: each for each in json.loads(result.stdout)}
    assert "2 rank(s) on 2 host(s)" in checks["collective"]["detail"]
    assert checks["tracking"] == {
        "name": "tracking",
        "ok": True,
        "detail": f"{SERVER} answers",
        "ranks": [0, 1],
    }

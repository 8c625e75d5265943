"""One real study on this machine, from `submit` to the report in MLflow."""

import json
import subprocess

import psutil
import pytest

from ambilm.errors import UserError
from ambilm.runs import tracking
from ambilm.studies.jobs.cancel import cancel
from ambilm.studies.jobs.status import status
from ambilm.studies.jobs.submit import submit
from ambilm.studies.jobs.tracking import tracking_uri
from ambilm.studies.planning.plan import plan
from ambilm.studies.report.report import report
from ambilm.studies.study import load_study
from tests.corpora import make_texts
from tests.studies.private_slurm import wait_until
from tests.studies.samples import AMBILM, command, make_study, write_study

KEYS = {
    "objectives": ["nxtuni", {"wild": {"optimizer.lr": 1e30, "train.max_skipped": 2}}],
    "endings": {"nxtuni": ["mskbi", {"same": {"train.steps": 10}}, {"short": {"train.steps": 5}}]},
    "set": {"optimizer.schedule": "wsd", "tracking.enabled": True},
    "evaluations": {
        "perplexity": {"kind": "exact", "limit": 4},
        "fill": {"method": "infill", "scoring": "full", "candidates": "nxtuni-then-mskbi", "limit": 4},
    },
}


@pytest.fixture(scope="module")
def file(tmp_path_factory, corpus):
    (folder := tmp_path_factory.mktemp("local") / "it's 50% $HOME?\n").mkdir()
    for seed, name in enumerate(("train", "dev")):
        rows = "".join(f"{text}\t{int('cat' in text)}\n" for text in make_texts(16, seed))
        (folder.parent / f"{name}.tsv").write_text(f"sentence\tlabel\n{rows}")
    grid = {"attention": "causal", "lr": 1e-3, "batch": 8, "seed": 0, "epochs": 1}
    tuning = {"cats": {"method": "finetune", "task": "sst2", "data": str(folder.parent), **grid}}
    file = write_study(folder, corpus, **KEYS | {"evaluations": KEYS["evaluations"] | tuning})
    assert "Some jobs did not finish" in command("submit", file, "--jobs", 2, code=1).stderr
    return file


@pytest.fixture(scope="module")
def study(file):
    return load_study(file)


def results(cell):
    return {line["step"]: (line["loss"], line["grad_norm"], line["lr"]) for line in cell.run.metrics()}


def test_a_failure_stops_only_what_needs_it(file):
    states = {
        (each["run"], each["task"]): each for each in json.loads(command("status", file, "--json").stdout)
    }
    assert {key: each["state"] for key, each in states.items() if each["state"] != "done"} == {
        ("s-wild-s0", "train"): "failed",
        ("s-wild-s0", "perplexity"): "blocked",
        ("s-wild-s0", "fill"): "blocked",
        ("s-wild-s0", "cats"): "blocked",
        ("s-nxtuni-then-mskbi-s0", "perplexity"): "not applicable",
        ("s-nxtuni-then-mskbi-s0", "fill"): "not applicable",
    }
    assert states["s-wild-s0", "train"]["detail"].startswith("diverged: The gradient was not finite")


def test_submitting_again_would_start_only_what_failed(study):
    due = [(each.run, each.task) for each in submit(study, dry_run=True)]
    assert due == [("s-wild-s0", task) for task in ("train", "perplexity", "fill", "cats")]


def test_endings_take_only_their_own_steps_from_the_trunks_state(study):
    trunk, masked, same, short = map(results, study.cells[:4])
    assert (list(trunk), list(masked), list(short)) == (list(range(1, 11)), [9, 10], [5])
    assert same == {step: trunk[step] for step in (9, 10)}
    assert short[5] == trunk[5] and masked[9][0] != trunk[9][0]


def test_the_plan_foretold_the_flops(study):
    assert study.cells[0].run.metrics()[-1]["flops"] == pytest.approx(plan(study).runs[0].flops, rel=0.05)


def test_an_ending_cannot_be_added_where_the_trunk_kept_nothing(study, corpus, tmp_path):
    late = {"out": str(study.folder), "endings": {"nxtuni": ["mskbi", {"late": {"train.steps": 7}}]}}
    with pytest.raises(UserError, match="forks at step 6, which s-nxtuni-s0 does not keep"):
        submit(make_study(tmp_path, corpus, **KEYS | late))


def test_mlflow_has_one_parent_with_the_report_and_a_child_for_each_run(study):
    written = report(study)
    client = tracking.connect(tracking_uri(study))
    runs = {
        run.info.run_name: run
        for run in client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    }
    parent = runs["study"].info.run_id
    assert runs["study"].info.status == "FAILED"
    assert {each.path for each in client.list_artifacts(parent)} == {file.name for file in written.files}
    assert len(client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])) == 1 + len(
        study.cells
    )
    for cell in study.cells:
        child = runs[cell.name]
        assert (child.data.tags["mlflow.parentRunId"], child.data.tags["objective"]) == (
            parent,
            cell.objective,
        )
        assert child.info.status == ("FAILED" if cell.objective == "wild" else "FINISHED")
    logged = runs["s-nxtuni-s0"].data.metrics.keys()
    assert logged >= {"tokens", "flops", "parameters", "eval/fill/accuracy", "eval/cats/accuracy"}


def test_a_study_can_be_sent_to_another_store_later(file, study, tmp_path):
    uri = f"sqlite:///{tmp_path}/later.db"
    parent = json.loads(command("sync", file, "--tracking-uri", uri, "--json").stdout)["run_id"]
    client = tracking.connect(uri)
    children = client.search_runs(
        [client.get_experiment_by_name("ambilm").experiment_id], f"tags.mlflow.parentRunId = '{parent}'"
    )
    assert {each.info.run_name for each in children} == {cell.name for cell in study.cells}


@pytest.mark.slow
def test_a_cancelled_study_saves_and_carries_on(tmp_path, corpus):
    file = write_study(tmp_path, corpus, set={"train.steps": 100}, evaluations=["perplexity"])
    study = load_study(file)
    with subprocess.Popen([*AMBILM, "submit", file]) as first:
        wait_until(study.cells[0].run.metrics, "it trains")
        assert set(cancel(study)) == {"study/s-nxtuni-s0/train", "study/s-nxtuni-s0/perplexity"}
    training = status(study)[0]
    assert (first.returncode, training.state, training.detail) == (75, "stopped", "cancelled")
    assert 0 < training.step < 100
    command("submit", file)
    assert list(results(study.cells[0])) == list(range(1, 101))


def test_a_job_saves_and_stops_when_its_runner_is_killed(tmp_path, corpus):
    study = load_study(file := write_study(tmp_path, corpus, set={"train.steps": 100_000}))
    with subprocess.Popen([*AMBILM, "submit", file]) as first:
        wait_until(study.cells[0].run.metrics, "it trains")
        (runner,) = psutil.Process(first.pid).children()
        (job,) = runner.children()
        runner.kill()
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE, "the job stops", 60)
    assert first.returncode == 1 and study.cells[0].run.saved_file.exists()

"""A study's scaling curves, as a real MLflow store holds them."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
import time

import pytest

from ambilm import load_study, sync
from ambilm.models.parameters import count_parameters
from ambilm.runs import tracking
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.mlflow_store import connect
from ambilm.studies.jobs.tracking import parent_for_jobs, tracking_uri
from ambilm.studies.report.mlflow_curves import redraw_after_job
from ambilm.studies.study import read_difference
from tests.compatibility.snapshots import restore
from tests.records.samples import store
from tests.studies.samples import make_study, pretend_submitted, pretend_trained, size

KEYS = {"sizes": {"s": size(16), "m": size(32)}, "seeds": [0, 1], "evaluations": ["perplexity"]}
BY_SIZE, BY_COMPUTE = "parameters/perplexity", "MFLOPs/perplexity"


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    connect(f"sqlite:///{(file := tmp_path_factory.mktemp('empty') / 'mlflow.db')}")
    return file


@pytest.fixture
def study_with(tmp_path, empty_store):
    """Each call reads the same study's file, changed."""
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_store, tmp_path / "runs")

    def read(**keys):
        return make_study(
            tmp_path, **KEYS | keys | {"set": {"tracking.enabled": True, **keys.get("set", {})}}
        )

    return read


def cell_of(study, name):
    return next(cell for cell in study.cells if cell.name == name)


def parameters(study, name):
    return count_parameters(cell_of(study, name).config.model_spec(301, 32))


def score(study, name, metrics, label="perplexity", step=10, flops=10**9, **more):
    """Leave what a run's training and one evaluation leave."""
    if not (cell := cell_of(study, name)).run.exists():
        pretend_trained(study, cell, flops=flops)
        cell.run.metrics_file.write_text(json.dumps({"step": 10, "loss": 3.0, "time": 1.0}) + "\n")
    metrics = metrics if isinstance(metrics, dict) else {"perplexity": metrics}
    more.setdefault("evaluation", study.evaluations[label].config.registered_name())
    store(cell.run, label, step, {"kind": "exact", "in_study": True, "metrics": metrics} | more)
    return cell.run


def curve_runs(uri, experiment="study curves"):
    client = connect(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def drawn(study, uri=None, experiment="study curves"):
    """{(curve, chart): [(x, y), ...]}"""
    runs = curve_runs(uri := uri or tracking_uri(study), experiment)
    assert len({run.info.run_name for run in runs}) == len(runs)
    history = connect(uri).get_metric_history
    return {
        (run.info.run_name, key): sorted((each.step, each.value) for each in history(run.info.run_id, key))
        for run in runs
        for key in run.data.metrics
    }


def test_curves_grow_with_each_job_and_sync_agrees_on_any_store(study_with, empty_store, tmp_path):
    parent_for_jobs(read_difference(study := study_with()))
    small, medium = parameters(study, "s-nxtuni-s0"), parameters(study, "m-nxtuni-s0")
    redraw_after_job(score(study, "m-nxtuni-s0", 20.0, flops=10**24))
    assert drawn(study)["nxtuni", BY_SIZE] == [(medium, 20.0)]
    redraw_after_job(score(study, "s-nxtuni-s0", 40.0))
    redraw_after_job(score(study, "s-nxtuni-s1", 50.0, flops=2 * 10**9))
    assert drawn(study)["nxtuni", BY_SIZE] == [(small, 45.0), (medium, 20.0)]
    redraw_after_job(score(study, "s-nxtuni-s1", 30.0))
    redraw_after_job(score(study, "m-nxtuni-s1", 99.0, step=5))  # an earlier checkpoint
    expected = {
        ("nxtuni", BY_SIZE): [(small, 35.0), (medium, 20.0)],
        ("nxtuni", BY_COMPUTE): [(1500, 35.0), (10**18, 20.0)],
    }
    assert drawn(study) == expected

    [before] = curve_runs(tracking_uri(study))
    sync(study)
    assert [run.info.run_id for run in curve_runs(tracking_uri(study))] == [before.info.run_id]
    sync(study, other := f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    assert drawn(study, other) == expected


def test_a_longer_budget_takes_the_shorter_runs_points_away(study_with):
    study = study_with()
    for name in ("s-nxtuni-s0", "m-nxtuni-s0"):
        run = score(study, name, 40.0)
    sync(study)
    parent_for_jobs(
        read_difference(longer := study_with(sizes={"s": size(16) | {"train.steps": 20}, "m": size(32)}))
    )
    redraw_after_job(run)
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 40.0)]
    assert drawn(study)["nxtuni", BY_SIZE] == [(parameters(study, "m-nxtuni-s0"), 40.0)]
    pretend_trained(longer, cell_of(longer, "s-nxtuni-s0"), steps=20, flops=2 * 10**9)
    redraw_after_job(score(longer, "s-nxtuni-s0", 30.0, step=20))
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 40.0), (2000, 30.0)]


def test_a_job_mixes_its_result_with_no_stale_or_foreign_one(study_with):
    study = study_with(seeds=[0, 1, 2])
    for name in ("s-nxtuni-s0", "s-nxtuni-s1"):
        score(study, name, 40.0, provenance={"settings": {}})
    sync(study)
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 40.0)]
    parent_for_jobs(
        read_difference(study := study_with(seeds=[0, 1, 2], evaluations={"perplexity": {"limit": 5}}))
    )
    assert drawn(study) == {}
    score(study, "s-nxtuni-s2", 70.0, in_study=False, provenance={"settings": {"limit": 3}})  # by hand
    redraw_after_job(score(study, "s-nxtuni-s0", 10.0, provenance={"settings": {"limit": 5}}))
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 10.0)]


def test_a_result_is_drawn_only_while_its_second_model_is_the_studys(study_with):
    evaluations = {"infill": {"scoring": "full", "candidates": "mskbi"}}
    study = study_with(objectives=["hybuni", "mskbi"], evaluations=evaluations)

    def made_with(candidates):
        provenance = {
            "weights": None,
            "inputs": {"candidates": candidates},
            "settings": None,
            "revision": None,
        }
        return score(study, "s-hybuni-s0", {"accuracy": 0.5}, "infill", provenance=provenance)

    parent_for_jobs(read_difference(study))
    second = cell_of(study, "s-mskbi-s0")
    pretend_trained(study, second)
    second.run.metrics_file.write_text(json.dumps({"step": 10, "loss": 3.0, "time": 1.0}) + "\n")
    redraw_after_job(made_with(last_saved(second.run).weights_digest))
    assert drawn(study)["hybuni", "MFLOPs/infill accuracy"] == [(1000, 0.5)]
    sync(study)
    assert drawn(study)["hybuni", "MFLOPs/infill accuracy"] == [(1000, 0.5)]
    made_with("other weights")
    sync(study)
    assert drawn(study) == {}


def test_a_seed_that_is_no_number_takes_its_point_away(study_with):
    score(study := study_with(), "s-nxtuni-s0", 40.0)
    score(study, "s-nxtuni-s1", None)
    score(study, "m-nxtuni-s0", 20.0, flops=10**10)
    sync(study)
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(10_000, 20.0)]


def test_scores_of_other_kinds_or_information_share_no_chart(study_with):
    shown = {"method": "perplexity", "show": ["acc", "loss", "bits_per_byte"]}
    study = study_with(objectives=["nxtuni", "mskbi"], evaluations={"perplexity": {}, "quiz": shown})
    for objective, kind, prefix in (("nxtuni", "exact", ""), ("mskbi", "within_word", "within_word_pseudo_")):
        score(study, f"s-{objective}-s0", {f"{prefix}perplexity": 9.0, "hidden": 1.0}, kind=kind)
        metrics = {"hidden": 1.0, "acc": 0.5, "acc_stderr": 0.1, "loss": 2.0, f"{prefix}bits_per_byte": 1.5}
        score(study, f"s-{objective}-s0", metrics, "quiz", kind=kind)
    sync(study)
    titles = {
        "nxtuni": ["perplexity", "quiz acc", "quiz loss", "quiz bits_per_byte"],
        "mskbi": [
            "within_word_pseudo_perplexity",
            "quiz acc told the answer_s length",
            "quiz within_word loss",
            "quiz within_word_pseudo_bits_per_byte",
        ],
    }
    assert drawn(study).keys() == {
        (objective, f"{axis}/{title}")
        for objective, axis in itertools.product(titles, ("parameters", "MFLOPs"))
        for title in titles[objective]
    }


@pytest.mark.parametrize(
    ("higher", "best"), [(False, [(1000, 40.0), (10_001, 20.0)]), (True, [(1001, 50.0), (10_000, 30.0)])]
)
def test_each_budget_has_a_curve_and_gives_its_best_size_to_compute(study_with, higher, best):
    runs = {
        "s-nxtuni-1e9-s0": (10**9, 40.0),
        "m-nxtuni-1e9-s0": (10**9 + 10**6, 50.0),
        "s-nxtuni-1e10-s0": (10**10, 30.0),
        "m-nxtuni-1e10-s0": (10**10 + 10**6, 20.0),
    }
    parent_for_jobs(
        read_difference(study := study_with(budgets=[1e9, 1e10], set={"train": {"global_batch": 4}}))
    )
    for name, (flops, value) in runs.items():
        run = score(study, name, value, flops=flops, higher_is_better={"perplexity": higher}, log_scale=[])
    redraw_after_job(run)
    small, medium = parameters(study, "s-nxtuni-1e9-s0"), parameters(study, "m-nxtuni-1e9-s0")
    assert drawn(study) == {
        ("nxtuni at 1e9", BY_SIZE): [(small, 40.0), (medium, 50.0)],
        ("nxtuni at 1e10", BY_SIZE): [(small, 30.0), (medium, 20.0)],
        ("nxtuni", BY_COMPUTE): best,
    }


def test_a_users_own_tags_change_no_curve(study_with):
    tags = {"budget": "1e9", "trial_of": "nxtuni", "objective": "other", "size": "s"}
    parent_for_jobs(read_difference(study := study_with(set={"tracking.tags": tags})))
    score(study, "s-nxtuni-s0", 40.0)
    redraw_after_job(score(study, "m-nxtuni-s0", 20.0, flops=10**10))
    small, medium = parameters(study, "s-nxtuni-s0"), parameters(study, "m-nxtuni-s0")
    assert drawn(study) == {
        ("nxtuni", BY_SIZE): [(small, 40.0), (medium, 20.0)],
        ("nxtuni", BY_COMPUTE): [(1000, 40.0), (10_000, 20.0)],
    }


def test_a_job_that_an_earlier_release_queued_leaves_the_curves_to_sync(study_with, capfd):
    score(study := study_with(), "s-nxtuni-s0", 40.0)
    sync(study)
    listing = {"format": 1, "study": "study", "experiment": "ambilm", "shown": {}, "runs": {}}
    (study.folder / ".curves.json").write_text(json.dumps(listing))
    redraw_after_job(score(study, "s-nxtuni-s1", 50.0))
    assert "`ambilm sync STUDY.yaml` draws them" in capfd.readouterr().err
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 40.0)]
    sync(study)
    assert drawn(study)["nxtuni", BY_COMPUTE] == [(1000, 45.0)]


def test_jobs_that_end_together_leave_one_whole_curve(study_with):
    parent_for_jobs(read_difference(study := study_with()))
    code = (
        "import mlflow; from ambilm.runs.folder import Run;"
        "from ambilm.studies.report.mlflow_curves import redraw_after_job;"
        "print(flush=True); redraw_after_job(Run.at(input()))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for job in jobs:
        job.stdout.readline()
    for job, cell, value in zip(jobs, study.cells, (40.0, 50.0, 20.0), strict=False):
        print(score(study, cell.name, value).path, file=job.stdin, flush=True)
    for job in jobs:
        job.communicate()
    assert [y for _, y in drawn(study)["nxtuni", BY_SIZE]] == [45.0, 20.0]


def test_a_curve_that_was_cut_short_is_replaced(study_with):
    score(study := study_with(), "s-nxtuni-s0", 40.0)
    sync(study)
    whole, [run] = drawn(study), curve_runs(uri := tracking_uri(study))
    connect(uri).create_run(run.info.experiment_id, tags={"ambilm.curves_of": sync(study)}, run_name="nxtuni")
    sync(study)
    assert drawn(study) == whole


def test_a_silent_server_costs_a_job_only_a_warning(study_with, monkeypatch, capfd):
    parent_for_jobs(read_difference(study := study_with()))
    run = score(study, "s-nxtuni-s0", 40.0)
    monkeypatch.setitem(tracking._SECONDS_FOR_LAST_SYNC, "remote", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        began = time.monotonic()
        redraw_after_job(run)
    assert time.monotonic() - began < 10 and "curves are behind (no answer)" in capfd.readouterr().err


def test_a_namesake_a_deleted_experiment_and_a_new_name_each_get_their_own(study_with, tmp_path):
    score(study := study_with(), "s-nxtuni-s0", 40.0)
    parent, uri = sync(study), tracking_uri(study)
    score(namesake := study_with(out=str(tmp_path / "other")), "s-nxtuni-s0", 7.0)
    other = sync(namesake, uri)
    assert drawn(namesake, uri, f"study curves {other[:8]}")["nxtuni", BY_COMPUTE] == [(1000, 7.0)]
    assert (before := drawn(study))["nxtuni", BY_COMPUTE] == [(1000, 40.0)]

    connect(uri).delete_experiment(curve_runs(uri)[0].info.experiment_id)
    sync(study)
    assert drawn(study, uri, second := f"study curves {parent[:8]}") == before
    sync(study_with(name="renamed"))
    assert (drawn(study, uri, second), drawn(study, uri, "renamed curves")) == ({}, before)


def test_sync_finds_the_slurm_ids_of_an_earlier_release_in_its_logs(study_with):
    run = score(study := study_with(), "s-nxtuni-s0", 40.0)
    for task, ids in (("train", (98, 98, 102)), ("perplexity", (103,))):
        for id in ids:
            files = pretend_submitted(study, study.cells[0], task)
            files.clear_attempts()
            files.log.write_text(f"=== job {id} at Sat Dec 26\nloading\n")
    sync(study)
    tags = connect(tracking_uri(study)).get_run(sync(run.path)).data.tags
    assert (tags["slurm.train"], tags["slurm.perplexity"]) == ("98, 102", "103")


def test_a_released_study_gets_the_curves_of_its_stored_results(empty_store, tmp_path):
    study = load_study(restore(tmp_path.resolve() / "released") / "study.yaml")
    sync(study, uri := f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    found = drawn(study, uri, f"{study.name} curves")
    for cell in study.cells:
        x = round(cell.run.metrics()[-1]["flops"] / 1e6)
        current = [result for result in cell.run.evaluations() if not result.outdated]
        headlines = [result.metrics[result.headline].value for result in current]
        own = [each for (name, chart), each in found.items() if name == cell.objective and "MFLOPs" in chart]
        assert own and sorted(own) == [[(x, value)] for value in sorted(headlines)]

"""A finished study is moved, copied, thinned and lengthened, and no score is lost or misplaced."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import ambilm
from ambilm.errors import UserError
from ambilm.evaluation.provenance import fingerprint
from ambilm.runs.mlflow_store import connect
from ambilm.runs.tracking import uri_of
from ambilm.studies.job_record import JobRecord
from ambilm.studies.jobs.tracking import parent_for_jobs, publish, tracking_uri
from ambilm.studies.report.inputs import read_scores
from ambilm.studies.study import read_difference
from tests.corpora import make_corpus, make_texts, write_jsonl
from tests.evaluation.benchmarks.questions import write_rows
from tests.records.samples import store
from tests.studies.samples import make_study, pretend_trained
from tests.training.runs import results

PLUGIN = """
import ambilm

class Mine(ambilm.Objective):
    def abilities(self):
        return ambilm.Abilities(left_to_right=True)

    def example(self, document, context, rng):
        tokens = [context.vocabulary.end, *document.tokens]
        targets = ambilm.Targets.of(range(len(tokens) - 1), tokens[1:])
        return ambilm.Example.of(tokens[:-1], {"token": targets})
"""


def study_here(steps=10, data="data", text="text.jsonl", **more):
    return make_study(
        Path(),
        data,
        objectives=[{"mine": {"objective": "lifetime_plugin:Mine"}}],
        endings={"mine": ["mskbi"]},
        set={"optimizer.schedule": "wsd", "train.steps": steps, "tracking.enabled": True},
        evaluations={
            "held": {"method": "perplexity", "kind": "exact", "limit": 3},
            "own": {"method": "perplexity", "kind": "exact", "data": text},
            **more,
        },
    )


def states(study):
    return {
        (each.run, each.task): each.state for each in ambilm.status(study) if each.state != "not applicable"
    }


def due(study, **options):
    return [(each.run, each.task) for each in ambilm.submit(study, dry_run=True, **options)]


@pytest.fixture(scope="module")
def original(tmp_path_factory, corpus):
    """Its objective is a plugin that only the study file names."""
    folder = tmp_path_factory.mktemp("original")
    shutil.copytree(corpus, folder / "data")
    write_jsonl(folder / "text.jsonl", make_texts(3))
    (folder / "lifetime_plugin.py").write_text(PLUGIN)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        ambilm.submit(study := study_here())
        assert set(states(study).values()) == {"done"}
        yield folder, read_scores(study).scores


@pytest.fixture
def scores(original, tmp_path, monkeypatch):
    """The original's. The working folder is then a copy of it."""
    monkeypatch.chdir(shutil.copytree(original[0], tmp_path / "copy"))
    return original[1]


def test_the_parent_run_ends_with_the_last_job(scores):
    client = connect(tracking_uri(study_here()))
    found = client.search_runs([client.get_experiment_by_name("ambilm").experiment_id])
    assert [each.info.status for each in found] == ["FINISHED"] * 3


def test_the_jobs_themselves_have_drawn_the_curves(scores):
    client = connect(tracking_uri(study_here()))
    [curve] = client.search_runs([client.get_experiment_by_name("study curves").experiment_id])
    assert curve.data.metrics == {
        f"{axis}/{score.evaluation.name} perplexity": score.value
        for axis in ("parameters", "MFLOPs")
        for score in scores
        if score.metric == "perplexity"
    }


def test_a_study_and_all_that_it_reads_can_move(scores):
    Path("data").rename("corpus")
    Path("text.jsonl").rename("prose.jsonl")
    moved = study_here(data="corpus", text="prose.jsonl")
    assert ambilm.submit(moved) == [] and read_scores(moved).scores == scores
    assert (
        ambilm.perplexity(moved.cells[0].run.path, ambilm.PerplexityConfig(limit=3))["metrics"]["perplexity"]
        == scores[0].value
    )


def test_a_copy_publishes_beside_itself_and_owns_none_of_the_originals_jobs(original, scores):
    Path("figure.txt").write_text("the copy's")
    publish(read_difference(study := study_here()), [Path("figure.txt")])
    assert len(list(Path("runs/mlartifacts").rglob("figure.txt"))) == 1
    assert not list(original[0].rglob("figure.txt"))
    files = study.files(study.cells[0].training)
    assert not JobRecord.read(files).is_submitted
    JobRecord(slurm_id="7").write(files)
    assert JobRecord.read(files).slurm_id == "7"


@pytest.mark.parametrize(
    "gone", [["checkpoints/*/optimizer-*"], ["checkpoints"], ["checkpoints", "saved.json"]]
)
def test_scores_outlive_checkpoints(scores, gone):
    for path in [path for pattern in gone for path in Path("runs").glob(f"s-mine-s0/{pattern}")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    study = study_here()
    assert read_scores(study).scores == scores and due(study) == []
    more = study_here(extra={"method": "perplexity", "kind": "exact"})
    if "checkpoints" in gone:
        with pytest.raises(UserError, match="which is gone"):
            due(more)
    else:
        assert due(more) == [("s-mine-s0", "extra")]


def test_a_study_trains_longer_from_its_plateau(scores):
    before = [results(cell.run) for cell in study_here().cells]
    study = study_here(steps=15)
    assert len(due(study)) == 4
    ambilm.submit(study)
    assert set(states(study).values()) == {"done"}
    trunk, ending = (results(cell.run) for cell in study.cells)
    assert trunk[:8] == before[0][:8] and [line["lr"] for line in trunk[8:13]] == [6e-4] * 5
    assert [line["step"] for line in ending] == [13, 14, 15]
    assert [results(cell.run.earlier(10)) for cell in study.cells] == before
    assert (
        study.cells[0].run.earlier(10).evaluation("held", 10).metrics["perplexity"].value == scores[0].value
    )
    assert read_scores(study).scores[0].amounts.tokens == trunk[-1]["tokens"]
    with pytest.raises(UserError, match=r"train\.steps=15 \(now 12\)"):
        due(study_here(steps=12))

    longer = read_scores(study).scores
    assert ambilm.submit(study_here()) == [] and read_scores(study_here()).scores == scores
    assert [results(cell.run) for cell in study.cells] == before
    assert ambilm.submit(study) == [] and read_scores(study).scores == longer


def test_a_score_of_a_file_that_has_changed_is_stale_and_kept(scores):
    write_jsonl(Path("text.jsonl"), make_texts(3, seed=1))
    study = study_here()
    assert states(study)["s-mine-s0", "own"] == "stale"
    with pytest.raises(UserError, match="made with another `data`"):
        ambilm.report(study)
    ambilm.submit(study)
    rows = list(csv.DictReader(ambilm.report(study).page.with_name("scores.csv").read_text().splitlines()))
    (old,) = study.cells[0].run.results.glob("replaced/*.json")
    new = next(float(row["value"]) for row in rows if row["evaluation"] == "own")
    assert json.loads(old.read_text())["metrics"]["perplexity"] == scores[3].value != new


def test_a_score_of_other_weights_is_stale(scores):
    run = (study := study_here()).cells[0].run
    result = run.evaluation("held", 10)
    run.record_evaluation(replace(result, provenance=replace(result.provenance, weights="0" * 32)))
    assert due(study) == [("s-mine-s0", "held")]


def test_an_evaluation_by_hand_cannot_replace_the_studys(scores):
    run = (study := study_here()).cells[0].run
    with pytest.raises(UserError, match=r"limit=3 \(now 1\)"):
        ambilm.perplexity(run.path, ambilm.PerplexityConfig(name="held", kind="exact", limit=1))
    assert read_scores(study).scores == scores


def test_a_corpus_that_was_prepared_again_is_not_taken_for_the_held_out_text(scores):
    ambilm.submit(study := study_here())  # which notes where the copy's corpus lies
    shutil.rmtree("data")
    make_corpus(Path("data"), holdout=0.5)
    for config in (ambilm.PerplexityConfig(), ambilm.PerplexityConfig(data="data")):
        with pytest.raises(UserError, match="prepared again"):
            ambilm.perplexity(study.cells[0].run.path, config)
    with pytest.raises(UserError, match="another corpus"):
        due(study)
    with pytest.raises(UserError, match="no longer at"):
        ambilm.perplexity(study.cells[0].run.path, ambilm.PerplexityConfig(data=Path("data").rename("new")))


def test_the_same_text_with_another_holdout_is_refused_wherever_it_lies(scores):
    again = make_corpus(Path("again"), holdout=0.5)
    with pytest.raises(UserError, match="prepared again"):
        ambilm.perplexity(study_here().cells[0].run.path, ambilm.PerplexityConfig(data=again))


def test_a_missing_file_is_not_taken_for_a_moved_one(scores):
    with pytest.raises(UserError, match=r"now 'absent\.jsonl'"):
        due(study_here(text="absent.jsonl"))


def test_a_damaged_last_checkpoint_is_named_and_made_again(scores):
    Path("runs/s-mine-s0/checkpoints/step-000000010/model-words.distcp").write_text("cut")
    training = ambilm.status(study := study_here())[0]
    assert training.state == "failed" and "model-words.distcp has 3 of" in training.detail
    assert due(study) == [("s-mine-s0", task) for task in ("train", "held", "own")]


def test_a_result_of_the_first_release_is_not_mixed_with_newer_ones_in_silence(tmp_path, capsys):
    rows = write_rows(tmp_path / "arc.jsonl", [{"query": "Question: Why?", "choices": ["a", "b"], "gold": 0}])
    study = make_study(
        tmp_path, seeds=[0, 1], evaluations={"zeroshot": {"data": str(rows)}, "perplexity": {}}
    )
    for cell, more in zip(
        study.cells,
        ({}, {"provenance": {"weights": None, "inputs": {}, "settings": None, "revision": 1}}),
        strict=True,
    ):
        pretend_trained(study, cell)
        store(cell.run, "perplexity", 10, {"metrics": {"loss": 2.0}, **more})
    read_scores(study)
    assert "some results of 'perplexity' are from a release" in capsys.readouterr().err
    store(study.cells[0].run, "zeroshot", 10, {"metrics": {"acc": 0.0}, "tasks": ["multiple_choice"]})
    assert states(study)["s-nxtuni-s0", "zeroshot"] == "stale"


def test_a_fingerprint_covers_the_files_that_are_read_and_no_others(tmp_path):
    for name in ("train.tsv", "dev.tsv", "piqa.jsonl", "piqa-labels.lst", "notes.txt"):
        (tmp_path / name).write_text(name)
    configs = [
        ambilm.FinetuneConfig(task="sst2", data=tmp_path),
        ambilm.ZeroshotConfig(data=tmp_path / "piqa.jsonl"),
    ]
    for name, moved in (
        ("notes.txt", [False, False]),
        ("dev.tsv", [True, False]),
        ("piqa-labels.lst", [False, True]),
    ):
        before = [fingerprint(config, "data") for config in configs]
        (tmp_path / name).write_text("changed")
        assert [
            fingerprint(config, "data") != old for config, old in zip(configs, before, strict=True)
        ] == moved


@pytest.mark.parametrize("content", ["", "[1]", '{"format": 1', "format: 1"])
@pytest.mark.parametrize(
    "name",
    [
        "s-mine-s0/evaluations/held-step-10.json",
        "jobs/s-mine-s0/train.json",
        "jobs/s-mine-s0/held.json",
    ],
)
def test_a_damaged_file_is_named(scores, name, content):
    Path("runs", name).write_text(content)
    with pytest.raises(UserError, match=Path(name).name):
        ambilm.report(study_here())


def test_only_picks_jobs_and_what_they_need(tmp_path, corpus):
    study = make_study(tmp_path, corpus, objectives=["nxtuni", "mskbi"], seeds=[0, 1], evaluations=["infill"])
    assert due(study, only="*-nxtuni-s1") == [("s-nxtuni-s1", "train")]
    assert due(study, only=["s-mskbi-s0/infill"]) == [("s-mskbi-s0", "train"), ("s-mskbi-s0", "infill")]
    assert due(study, only="infill") == due(study, only="mskbi") and len(due(study, only="train")) == 4
    with pytest.raises(UserError, match="Did you mean 'mskbi'"):
        due(study, only="mskb")


def test_an_objective_that_nothing_would_score_is_named_before_it_trains(tmp_path, corpus, capsys):
    due(make_study(tmp_path, corpus, objectives=["nxtuni", "mskbi"], evaluations=["infill"]))
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: no evaluation applies to 'nxtuni'")


def test_a_study_and_its_runs_remember_their_server(tmp_path, monkeypatch):
    (study := make_study(tmp_path, set={"tracking.enabled": True})).folder.mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server := f"sqlite:///{tmp_path}/server.db")
    parent_for_jobs(read_difference(study))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    pretend_trained(study, study.cells[0])
    assert tracking_uri(study) == uri_of(study.cells[0].run) == server

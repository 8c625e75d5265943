"""What users stored with the release opens whole, and gives what the release gave."""

import numpy as np
import pytest

import ambilm
from ambilm.records.result import Result
from tests.compatibility import programs
from tests.compatibility.programs import EVALUATIONS, STOPPED_RUNS, STUDY_RUNS
from tests.compatibility.snapshots import (
    assert_holds,
    expected,
    with_clustered_errors,
    without_bootstrap_error,
)

PACKINGS = ("documents", "stream")
RENAMED = {
    "zeroshot: acc, by pseudo-likelihood ↑": (
        "zeroshot: acc, told the answer's length and shown part of the answer ↑"
    )
}


def written(folder, pattern):
    """Tells whether any of these files was written again, even with the same bytes."""
    files = [file for file in folder.rglob(pattern) if file.is_file()]
    assert files
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_corpus_opens(root, packing):
    assert_holds(programs.inspect(root / packing), expected("files", root)["corpora"][packing])


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_same_source_is_prepared_into_the_same_blocks(root, packing):
    old, new = root / packing, root / "again"
    programs.prepare(root, packing, new)
    assert ambilm.inspect(new).fingerprint == expected("files")["corpora"][packing]["fingerprint"]
    indexes = sorted(file.relative_to(old) for file in old.glob("*/*.index.npy"))
    assert indexes and indexes == sorted(file.relative_to(new) for file in new.glob("*/*.index.npy"))
    for name in ("unigram.npy", *indexes):
        assert (new / name).read_bytes() == (old / name).read_bytes(), name
    for index in indexes:
        last_block = np.load(old / index)[-1]
        end = int(last_block["offset"] + last_block["size"])
        shard = str(index).replace(".index.npy", ".tar")
        content = (new / shard).read_bytes()
        assert content[:end] == (old / shard).read_bytes()[:end], shard
        assert set(content[end:]) == {0}  # a tar may end in any amount of padding


@pytest.mark.parametrize("settings", ["as first given", "as stored"])
@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stopped_run_resumes_to_the_released_losses(root, in_worker, name, settings):
    run, uninterrupted = root / "stopped" / name, expected("files")["uninterrupted"][name]
    before = (run / "metrics.jsonl").read_text()
    assert 0 < before.count("\n") < len(uninterrupted) - 3
    stored = settings == "as stored"
    config = ambilm.load_config(run / "config.yaml") if stored else programs.run_config(root, name)
    last = in_worker(ambilm.train, config, run)
    # Training from the start would reach the same losses, but with other clock readings in these lines.
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_holds(programs.metrics(run), uninterrupted)
    assert_holds(last, uninterrupted[-1])


@pytest.mark.parametrize("name", STUDY_RUNS)
def test_a_finished_run_is_not_trained_again(root, in_worker, name):
    run = root / "study" / name
    checkpoints, last = written(run / "checkpoints", "*"), programs.metrics(run)[-1]
    assert_holds(in_worker(ambilm.train, ambilm.load_config(run / "config.yaml"), run), last)
    assert written(run / "checkpoints", "*") == checkpoints


@pytest.mark.parametrize("method", EVALUATIONS)
@pytest.mark.parametrize("run", STUDY_RUNS)
def test_an_evaluation_gives_and_stores_the_released_result(root, in_worker, run, method):
    released = programs.stored_result(root, run, method)
    assert (Result.from_dict(released).outdated is not None) == (released["kind"] == "pseudo")
    kind = "pseudo" if released["kind"] == "pseudo" else None  # which is no longer the default
    result = in_worker(programs.evaluate, root, run, method, kind)
    if method != "zeroshot":  # the held-out split has a document twice
        released["metrics"] = with_clustered_errors(released["metrics"], result)
    if kind:
        assert_holds(result["metrics"], released["metrics"])
        return
    del released["format"]  # a later release may write a later format
    released.pop("perplexity", None)  # the changelog lists this break: it repeated the headline
    assert_holds(result, released)
    assert next(iter(result["metrics"])) == next(iter(released["metrics"]))  # the headline
    assert_holds(programs.stored_result(root, run, method), released)


@pytest.mark.parametrize("folder", [f"study/{STUDY_RUNS[0]}", "export"])
def test_a_run_and_its_export_answer_as_released(root, in_worker, folder):
    released = expected("files")["answers"][folder]
    of_the_run = in_worker(programs.evaluate, root, STUDY_RUNS[0], "perplexity")
    released["perplexity"] = with_clustered_errors(released["perplexity"], of_the_run)
    assert_holds(in_worker(programs.ask, root, folder), released)


@pytest.mark.parametrize("run", STUDY_RUNS)
def test_a_fine_tuned_model_predicts_as_released(root, in_worker, run):
    released = expected("files")["predictions"][run]
    released["file"]["metrics"] = without_bootstrap_error(released["file"]["metrics"])
    assert_holds(in_worker(programs.predict, root, run), released)


@pytest.mark.parametrize("run", STUDY_RUNS)
def test_a_finished_search_is_not_done_again(root, in_worker, run):
    folder, released = root / "study" / run / "finetune", programs.stored_result(root, run, "finetune")
    before = written(folder, "trials/*") | written(folder, "model/*")
    assert "chosen on the items" in Result.read(folder / "finetune" / "result.json").outdated
    result = in_worker(programs.finetune, root, run)
    # Two of the ten dev items are in the training data, and they were among the seven that it got right.
    assert (released["metrics"]["accuracy"], result["metrics"]["accuracy"], result["items"]) == (
        0.7,
        5 / 8,
        8,
    )
    assert result["metrics"].keys() == released["metrics"].keys()
    del (
        released["format"],
        released["metrics"],
        released["grid"],
        released["items"],
        released["best"]["metrics"],
    )
    assert_holds(result, released)
    assert Result.read(folder / "finetune" / "result.json").outdated is None
    assert written(folder, "trials/*") | written(folder, "model/*") == before


@pytest.mark.slow
def test_a_finished_study_has_only_its_outdated_scores_left_to_make(root):
    study = ambilm.load_study(root / "study.yaml")

    def states():
        found = {(each.run, each.task): each.state for each in ambilm.status(study)}
        controls = {job: found.pop(job) for job in list(found) if job[0].startswith("control-")}
        assert set(controls.values()) == {"not applicable"}
        return found

    done = {(run, task): "done" for run in STUDY_RUNS for task in ("train", *EVALUATIONS, "finetune")}
    outdated = {(run, "finetune") for run in STUDY_RUNS} | {
        ("small-bert-s0", task) for task in ("perplexity", "zeroshot")
    }
    assert states() == done | dict.fromkeys(outdated, "outdated")
    weights = written(root / "study", "checkpoints/*/model*")
    assert {(each.run, each.task) for each in ambilm.submit(study)} == outdated
    assert states() == done and ambilm.submit(study) == []
    assert written(root / "study", "checkpoints/*/model*") == weights
    assert len(list(root.glob("study/*/evaluations/replaced/**/*.json"))) == len(outdated)


def test_a_study_reports_its_stored_results_as_released(root):
    report, released = programs.report(root), expected("files")["report"]
    # The changelog lists two breaks: fits.csv is gone, and table.csv is the page's table.
    columns = released["columns"]["scores.csv"]
    assert report["columns"]["scores.csv"][: len(columns)] == columns  # new ones may follow
    assert_holds(report["rows"]["scores.csv"], released["rows"]["scores.csv"])
    assert report["columns"]["table.csv"] == ["size", "objective", *report["table"]["headings"]]

    # The page's table has every released score. But a column is named after what its models were told, each
    # cell has its own interval, and a result without item scores is not bold.
    table, old = report["table"], released["table"]
    assert table["headings"] == [RENAMED.get(heading, heading) for heading in old["headings"]]
    for (*name, cells), (*old_name, old_cells) in zip(table["rows"], old["rows"], strict=True):
        means = [cell["mean"] for cell in old_cells]
        assert name == old_name and [cell["mean"] for cell in cells] == pytest.approx(means)
        assert all(cell.keys() >= old_cells[0].keys() and not cell["best"] for cell in cells)
    assert table["errors"] == pytest.approx(old["errors"])


def test_a_custom_objective_trains_and_fills_as_released(root, in_worker):
    found = in_worker(programs.train_custom_objective, root, root / "custom")
    assert_holds(found, expected("files")["custom objective"])


def test_a_released_run_needs_no_starting_model_to_resume(root):
    file = root / "stopped" / "hybpre" / "config.yaml"
    config = ambilm.load_config(file, {"init_from": str(root / "gone")})
    assert config.model == ambilm.load_config(file).model

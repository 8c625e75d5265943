"""What users stored with c5c86df opens whole, and gives what that release gave."""

import json
from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest

import ambilm
from ambilm.evaluation.provenance import wanted_by
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.records import migrate
from ambilm.records.result import ITEMS_KEY, Result
from ambilm.records.run import Parent
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.folder import Run
from ambilm.studies.report.exclusion import read_overlap
from tests.commands import command
from tests.compatibility import programs, second_programs
from tests.compatibility.snapshots import (
    SECOND_RELEASE,
    assert_holds,
    expected,
    restore,
    with_clustered_errors,
    without_bootstrap_error,
)
from tests.stats.reference import clustered_stderr, jackknife_interval

EXPECTED = expected("second_release")


@pytest.fixture
def root(tmp_path):
    return restore(tmp_path.resolve() / "released", SECOND_RELEASE)


def contents(folder, pattern="*"):
    """Tells whether any of these files was written again, even with the same bytes."""
    files = [file for file in folder.rglob(pattern) if file.is_file()]
    assert files
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


def released_result(file):
    """A stored result, without the keys that the changelog lists as changed."""
    values = json.loads(file.read_text())
    return {key: value for key, value in values.items() if key not in ("format", "perplexity", ITEMS_KEY)}


def assert_released_items(result, released):
    assert list(result.metrics) == list(released)
    for metric, arrays in released.items():
        for key, value in asdict(result.item_scores(metric)).items():
            np.testing.assert_array_equal(value, arrays.get(key), f"{metric}: {key}")


@pytest.mark.parametrize("name", EXPECTED["corpora"])
def test_a_corpus_opens(root, name):
    assert_holds(programs.inspect(root / name), expected("second_release", root)["corpora"][name])


@pytest.mark.parametrize("name", EXPECTED["item scores"])
def test_every_result_opens_with_its_item_scores_and_keeps_them_in_the_new_format(name, tmp_path):
    file = SECOND_RELEASE / name
    result, released = Result.read(file), released_result(file)
    if result.name == "plugin":
        released["plugin_baselines"] = released.pop("baselines")
    assert released.items() <= result.as_dict().items() and result.version == "0.1.0"
    assert_released_items(result, EXPECTED["item scores"][name])
    if name != "printed.json":  # which is one line
        assert json.loads(migrate.result_without_arrays(file))[ITEMS_KEY]["arrays"] == []

    result.write(tmp_path / "new.json")
    assert Result.read(tmp_path / "new.json") == result
    assert_released_items(Result.read(tmp_path / "new.json"), EXPECTED["item scores"][name])


@pytest.mark.parametrize("other", EXPECTED["comparisons"])
def test_results_compare_as_released_and_nothing_is_written(root, other):
    before = contents(root)
    found, released = ambilm.compare(root / "finished", root / other), EXPECTED["comparisons"][other]
    # The changelog lists two changes: verdicts are corrected for their number, and uneven documents and
    # copies widen an interval.
    for entry, old in zip(found, released, strict=True):
        moved = {"detectable", "verdict", "reason"}
        if not entry["evaluation"].startswith("retrieval"):
            moved |= {"low", "high", "p_value"}
        assert_holds(entry, {key: value for key, value in old.items() if key not in moved})
        assert entry["verdict"] in (old["verdict"], "undecided")
        assert entry["high"] - entry["low"] >= 0.999 * (old["high"] - old["low"])
    assert contents(root) == before


def test_a_checkpoint_knows_its_corpora_and_its_parent(root):
    record = last_saved(Run(root / "fork"))
    fingerprints = [EXPECTED["corpora"][name]["fingerprint"][:16] for name in ("documents", "others")]
    assert [corpus.fingerprint for corpus in record.data] == fingerprints
    assert [corpus.share for corpus in record.data] == [0.666667, 0.333333]
    parent = Parent("finished", second_programs.FORK_STEP)
    assert record.config.parent == Run(root / "fork").record().parent == parent


def test_every_result_still_stands(root):
    for run in (Run(root / name) for name in second_programs.RUNS):
        record = last_saved(run)
        for name, config in second_programs.evaluations(root).items():
            wanted = wanted_by(config, record.weights_digest)
            assert run.evaluation(name, record.step).why_stale(wanted) is None


@pytest.mark.parametrize("name", second_programs.evaluations(SECOND_RELEASE))
def test_an_evaluation_repeats_the_released_result_and_replaces_it(root, in_worker, name):
    run = Run(root / "finished")
    released, earlier = released_result(run.result_file(name, 40)), run.evaluation(name, 40)
    items = earlier.item_scores(earlier.headline)
    result = in_worker(ambilm.evaluate, run.path, second_programs.evaluations(root)[name])
    if name != "zeroshot":  # the others have a document, a pair or a query twice
        released["metrics"] = with_clustered_errors(released["metrics"], result)
    assert_holds(result, released)
    again = run.evaluation(name, 40)
    assert again.version == ambilm.__version__ and not (run.results / "replaced").exists()
    np.testing.assert_array_equal(again.item_scores(again.headline).ids, items.ids)


def test_a_stopped_run_on_two_corpora_resumes_to_the_released_losses(root, in_worker):
    before = (root / "stopped" / "metrics.jsonl").read_text()
    assert before.count("\n") < 8
    in_worker(ambilm.train, second_programs.run_config(root, "stopped"), root / "stopped")
    assert (root / "stopped" / "metrics.jsonl").read_text().startswith(before)
    assert_holds(programs.metrics(root / "stopped"), EXPECTED["answers"]["uninterrupted"])


@pytest.mark.parametrize("name", second_programs.RUNS)
def test_a_finished_run_is_not_trained_again(root, in_worker, name):
    before = contents(root / name / "checkpoints")
    in_worker(ambilm.train, second_programs.run_config(root, name), root / name)
    assert contents(root / name / "checkpoints") == before


def test_an_overlap_opens_and_is_found_again(root):
    assert read_overlap(root / "overlap.json").sources[0].found
    released = json.loads((root / "overlap.json").read_text())
    assert_holds(second_programs.overlap(root, root / "overlap.json"), released)


def with_corrected_errors(metrics, root):
    """Released metrics on the test file, which has one text twice, with the reference's error of accuracy."""
    lines = EXPECTED["answers"]["predict"]["predictions"]
    right = [[line["prediction"]] == line["answers"] for line in lines]
    texts = [json.loads(line)["text"] for line in (root / "test.jsonl").read_text().splitlines()]
    stderr = float(clustered_stderr(right, np.ones(len(right)), texts))
    moved = metrics.keys() & {"accuracy_stderr", "accuracy_best_stderr"}
    return without_bootstrap_error(metrics) | dict.fromkeys(moved, stderr)


def test_a_fine_tuned_model_predicts_as_released(root, in_worker):
    released = EXPECTED["answers"]["predict"]
    released = released | {
        "metrics": with_corrected_errors(released["metrics"], root),
        "stderr_by": "cluster",
    }
    assert_holds(in_worker(second_programs.predict, root), released)


def test_the_tables_of_finetune_and_predict_show_half_of_the_95_percent_interval(root):
    said = command("predict", root / "tuned", "--data", root / "test.jsonl").stderr.splitlines()
    right = [
        [line["prediction"]] == line["answers"] for line in EXPECTED["answers"]["predict"]["predictions"]
    ]
    texts = [json.loads(line)["text"] for line in (root / "test.jsonl").read_text().splitlines()]
    clusters = np.unique(texts, return_inverse=True)[1]  # one text is there twice
    high = jackknife_interval(np.bincount(clusters, right), np.bincount(clusters))[1]
    assert said[-4].split() == ["accuracy", f"{np.mean(right):.4f}", "±", f"{high - np.mean(right):.4f}"]
    assert said[-1] == "± is half of the 95% interval over clusters."

    flags = [
        "--attention=bidirectional",
        "--lr=1e-2",
        "--batch=8",
        "--seed=0,1",
        "--epochs=2",
        "--set=dropout=0",
    ]
    data = ["--task=classification", "--data", root / "labelled", "--test", root / "test.jsonl"]
    table = command("finetune", root / "finished", *data, *flags, "--out", root / "tuned").stdout
    best = next(line for line in table.splitlines() if line.startswith("  accuracy_best"))
    assert best.split()[1:4] == said[-4].split()[1:] and "(majority baseline" in best
    assert "± is half of the 95% interval over clusters and seeds." in table


def released_test_scores(root):
    """The stored fine-tuning without its scores on dev, two of whose ten items are in the training data."""
    released = released_result(root / "tuned" / "result.json") | {"stderr_by": "cluster"}
    released["metrics"] = with_corrected_errors(released["metrics"], root)
    released["best"]["test_metrics"] = with_corrected_errors(released["best"]["test_metrics"], root)
    del released["baselines"]["macro_f1"]  # the changelog lists it as changed
    for key in ("metrics", "baselines"):
        released[key] = {name: value for name, value in released[key].items() if not name.startswith("dev/")}
    del released["best"]["metrics"], released["grid"], released["dev_items"]
    return released


def finetune_with_a_mended_reader(root, folder):
    """The same files give other items, as they do once a fault in a reader has been mended."""
    read = ItemReader.read

    def mended(*arguments, **keywords):
        items = read(*arguments, **keywords)
        return [replace(item, texts=(item.texts[0].lower(),)) for item in items[1:]]

    with mock.patch.object(ItemReader, "read", mended):
        return second_programs.finetune(root, folder)


@pytest.mark.parametrize("finetune", [second_programs.finetune, finetune_with_a_mended_reader])
def test_a_finished_fine_tuning_is_known_by_its_files_and_not_done_again(root, in_worker, finetune):
    released = released_test_scores(root)
    del released["name"]  # it has a digest of the data's path, which was another
    before = contents(root / "tuned", "trials/*") | contents(root / "tuned", "model/*")
    assert "trained on" in Result.read(root / "tuned" / "result.json").outdated
    for each in (second_programs.finetune, finetune, finetune):  # the first scores it again
        result = in_worker(each, root, "tuned")
        assert Result.from_dict(result).outdated is None
        assert_holds(result, released)
        for metric in (name for name in released["metrics"] if not name.endswith("_stderr")):
            arrays = EXPECTED["item scores"]["tuned/result.json"][metric]
            scores = Result.from_dict(result).item_scores(metric)
            np.testing.assert_array_equal(scores.totals, arrays["totals"])
            np.testing.assert_array_equal(scores.ids, arrays["ids"])
    assert contents(root / "tuned", "trials/*") | contents(root / "tuned", "model/*") == before


def test_a_half_way_fine_tuning_goes_on_to_the_released_result(root, in_worker):
    assert len(list((root / "half-tuned").glob("paused-*"))) == 1
    first_trial = contents(root / "half-tuned", "trials/*")
    result = in_worker(second_programs.finetune, root, "half-tuned")
    released = released_test_scores(root)
    assert_holds(result["metrics"], released["metrics"])
    assert (result["metrics"]["dev/accuracy"], result["left_out"]) == (5 / 8, {"dev": 2, "test": 0})
    assert_holds(result["best"]["losses"], released["best"]["losses"])
    assert first_trial.items() <= contents(root / "half-tuned", "trials/*").items()


def test_trials_that_read_other_items_are_kept_but_never_ranked_with_new_ones(root, in_worker):
    folder = root / "tuned"
    in_worker(second_programs.finetune, root, "tuned")  # which records the files in its manifest
    (folder / "result.json").unlink()
    min(folder.glob("trials/*.json")).unlink()
    before = {file.name: file.read_bytes() for file in folder.glob("trials/*")}
    result = in_worker(finetune_with_a_mended_reader, root, "tuned")
    assert {file.name: file.read_bytes() for file in folder.glob("earlier/*/trials/*")} == before
    assert result["items"] == 8 and Result.from_dict(result).item_scores("accuracy").totals.shape == (2, 8)


def test_a_changed_file_is_other_data(root):
    with (root / "labelled" / "train.jsonl").open("a") as file:
        file.write('{"text": "A new cat.", "label": "cat"}\n')
    with pytest.raises(ambilm.UserError, match="holds trials with other data"):
        second_programs.finetune(root, "tuned")

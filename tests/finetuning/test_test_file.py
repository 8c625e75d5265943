"""A test file is reported, and dev makes every choice."""

import json
import random
import shutil

import pytest
from sklearn.metrics import accuracy_score

from ambilm.cli.finetune import _report
from ambilm.comparison.compare import compare
from ambilm.errors import UserError
from ambilm.evaluation.provenance import wanted_by
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.config import Trial
from ambilm.finetuning.finetune import finetune
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.preflight import resolve_finetune
from ambilm.finetuning.reading.splits import read_splits
from ambilm.finetuning.summary import summarise
from ambilm.records.result import Result
from ambilm.runs.stored_model import open_model
from tests.finetuning import samples
from tests.finetuning.samples import ANIMALS, lines, settings, tuned, write, write_task
from tests.records.samples import unpack

GRID = {"attention": "causal,bidirectional", "seed": [0, 1], "epochs": 2}


def write_test(path, seed=5):
    rng = random.Random(seed)
    return write(path, [samples.classification(rng, ANIMALS[index % 3]) for index in range(13)])


@pytest.fixture(scope="module")
def grids(barely_trained, tmp_path_factory):
    """A folder with the data and one grid twice, and its results without and with the test file."""
    root, model = tmp_path_factory.mktemp("tested"), barely_trained("nxtuni")
    data, test = write_task(root / "data", samples.classification, train=17), write_test(root / "test.jsonl")
    plain = tuned(model, settings("classification", data, **GRID), root / "plain")
    return root, plain, tuned(model, settings("classification", data, test=test, **GRID), root / "tested")


def test_dev_chooses_even_where_test_disagrees_with_every_choice():
    scores = {
        ("causal", 1.0): ([0.9, 0.8], [0.1, 0.2]),
        ("causal", 2.0): ([0.5, 0.5], [0.9, 0.9]),
        ("bidirectional", 1.0): ([0.4, 0.4], [1.0, 1.0]),
        ("bidirectional", 2.0): ([0.3, 0.95], [0.5, 0.3]),
    }
    outcomes = {
        Trial(8, attention, lr, seed): {
            "metrics": {"accuracy": dev[seed], "accuracy_stderr": 0.0},
            "test_metrics": {"accuracy": test[seed], "accuracy_stderr": 0.0},
        }
        for (attention, lr), (dev, test) in scores.items()
        for seed in (0, 1)
    }
    metrics, _ = summarise(outcomes, list(outcomes), TASKS["sst2"])
    test = {"accuracy": 0.15, "accuracy_best": 0.3, "bidirectional/accuracy": 0.4, "causal/accuracy": 0.15}
    dev = dict(zip((f"dev/{name}" for name in test), (0.85, 0.95, 0.625, 0.85), strict=True))
    assert {name: metric.value for name, metric in metrics.items()} == pytest.approx(test | dev)
    assert next(iter(metrics)) == "accuracy" and metrics["accuracy"].stderr == pytest.approx(0.05)


def test_a_test_file_changes_nothing_on_dev_and_is_reported(grids):
    root, plain, tested = grids
    on_dev = {name[4:]: value for name, value in tested["metrics"].items() if name.startswith("dev/")}
    assert on_dev == plain["metrics"] and tested["grid"] == plain["grid"]
    assert [(r["reported"], r["items"], r["dev_items"]) for r in (plain, tested)] == [
        ("dev", 23, 23),
        ("test", 13, 23),
    ]
    labels = [row["label"] for row in lines(root / "test.jsonl")]

    def accuracy(file):
        return accuracy_score(labels, [line["prediction"] for line in lines(file)])

    chosen = (root / "tested/trials").glob(f"{tested['grid'][0]['attention']}-*.test.jsonl")
    assert tested["metrics"]["accuracy"] == pytest.approx(sum(map(accuracy, chosen)) / 2)
    assert tested["metrics"]["accuracy_best"] == accuracy(root / "tested/predictions-test.jsonl")
    assert lines(root / "tested/predictions.jsonl") == lines(root / "plain/predictions.jsonl")
    assert "13 test items; the setting that is best on dev" in "\n".join(_report(tested))


def test_each_metric_has_the_baseline_of_its_own_split(grids):
    """CAT and DOG tie in training, so the guess is CAT: 5 of the 13 test items, and 8 of the 23 of dev."""
    tested = grids[2]
    assert tested["baselines"].keys() == tested["higher_is_better"].keys()
    for name in ("accuracy", "accuracy_best", "causal/accuracy"):
        assert tested["baselines"][name] == {"value": pytest.approx(5 / 13), "name": "majority"}
        assert tested["baselines"][f"dev/{name}"] == {"value": pytest.approx(8 / 23), "name": "majority"}
    assert "(majority baseline 0.3846)" in "\n".join(_report(tested))


def test_a_folder_keeps_to_one_test_file_which_may_move(barely_trained, grids, tmp_path):
    (root, _, tested), other = grids, write_test(tmp_path / "other.jsonl", seed=6)

    def config(test):
        return settings("classification", root / "data", test=test, **GRID)

    for folder, test, message in [
        ("plain", other, "no scores on a --test file"),
        ("tested", other, "another --test file"),
        ("tested", None, "which this command leaves out"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune(barely_trained("nxtuni"), config(test), root / folder)
    moved = shutil.copy(root / "test.jsonl", tmp_path / "moved.jsonl")
    again = tuned(barely_trained("nxtuni"), config(moved), shutil.copytree(root / "tested", tmp_path / "out"))
    assert (again["metrics"], again["provenance"]) == (tested["metrics"], tested["provenance"])
    stored = Result.from_dict(tested)
    assert stored.why_stale(wanted_by(config(moved))) is None
    assert stored.why_stale(wanted_by(config(other))).reason == "another `test` than is there now"
    assert "test=given" in stored.why_stale(wanted_by(config(None))).reason

    start, folder = open_model(barely_trained("nxtuni")), Folder(root / "plain", TASKS["classification"])
    in_study = {
        resolve_finetune(start, config(test).for_study(), folder, chosen=False).folder.path
        for test in (None, other, moved)
    }
    assert len(in_study) == 3 and folder.path in in_study


@pytest.mark.parametrize(
    ("task", "name", "text"),
    [
        ("sst2", "test.tsv", "index\tsentence\n0\tgood\n1\tbad\n"),
        ("cola", "test.tsv", "index\tsentence\n0\tgood\n1\tbad\n"),
        ("sst2", "test.jsonl", json.dumps({"sentence": "good", "label": -1})),
        ("sst2", "test.jsonl", json.dumps({"sentence": "good", "label": None})),
        ("qa", "test.jsonl", json.dumps({"context": "a cat", "question": "who"})),
        ("qa", "test.jsonl", json.dumps({"context": "a cat", "question": "who", "answers": []})),
    ],
)
def test_a_test_file_without_labels_is_refused(tmp_path, task, name, text):
    row = {"sentence": "fine", "label": 1, "context": "a", "question": "b", "answers": [{"text": "a"}]}
    data = write(tmp_path / "train.jsonl", [row])
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=rf"{name} has no labels.*`ambilm predict`"):
        read_splits(settings(task, data, dev=data, test=tmp_path / name), lambda _: None)


def test_overlap_with_training_or_dev_is_warned_of(tmp_path):
    def file(name, texts):
        return write(tmp_path / f"{name}.jsonl", [{"sentence": text, "label": 1} for text in texts])

    told = []
    config = settings("sst2", file("train", "abc"), dev=file("dev", "de"), test=file("test", "abdx"))
    read_splits(config, told.append)
    assert told == [
        "warning: 2 of 4 test items are also in the training data.",
        "warning: 1 of 4 test items are also in the dev data.",
    ]


def test_every_metric_keeps_its_item_scores_by_seed_and_folders_compare(grids):
    root, plain, tested = grids
    assert all(unpack(result, name) for result in (plain, tested) for name in result["higher_is_better"])
    files = sorted((root / "tested/trials").glob("causal-*.test.jsonl"))
    hits = [[[line["prediction"]] == line["answers"] for line in lines(file)] for file in files]
    assert unpack(tested, "causal/accuracy").totals.tolist() == hits
    assert unpack(tested, "dev/matthews").totals.shape == (2, 23)
    same = compare(root / "tested", root / "tested/result.json")
    assert [(entry["metric"], entry["difference"]) for entry in same] == [
        (n, 0) for n in tested["higher_is_better"]
    ]
    with pytest.raises(UserError, match=r"different items \(23 and 13"):
        compare(root / "plain", root / "tested")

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
from ambilm.finetuning.finetune import finetune
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.preflight import resolve_finetune
from ambilm.finetuning.reading.splits import read_splits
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

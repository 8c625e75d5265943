"""Each kind of task is fine-tuned to its end on a GPU, against a CPU."""

import pytest

import ambilm
from ambilm.finetuning.catalogue import TASKS
from tests.cuda.runs import on_the_cpu, small
from tests.finetuning import samples
from tests.finetuning.samples import among, lines, settings, write_task

pytestmark = pytest.mark.usefixtures("uncompiled")


def tagging(rng, animal):
    words = among(rng, animal, 3).split()
    return {"tokens": words, "ner_tags": ["B-PET" if word == animal else "O" for word in words]}


def contrastive(rng, animal):
    return {"anchor": among(rng, animal, 2), "positive": among(rng, animal, 3)}


ITEMS = {
    "classification": samples.classification,
    "regression": samples.regression,
    "choice": samples.choice,
    "qa": samples.qa,
    "seq2seq": samples.seq2seq,
    "tagging": tagging,
    "contrastive": contrastive,
}


@pytest.fixture(scope="module")
def pretrained(cpu, corpora, tmp_path_factory):
    config = small(corpora, "hybpre", train__steps=1, model__positions="learned", model__init_std=0.1)
    return on_the_cpu(cpu, config, tmp_path_factory.mktemp("pretrained")).result().path


def assert_alike(found, expected):
    """Predictions are nested lists and mappings of labels, texts and real numbers."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-3, nan_ok=True)
    else:
        assert found == expected


def test_no_kind_of_task_is_left_out():
    assert ITEMS.keys() == {task.kind for task in TASKS.values()}


@pytest.mark.parametrize("task", ITEMS)
def test_each_task_in_fp32(cpu, pretrained, tmp_path, task):
    data = write_task(tmp_path / "data", ITEMS[task], train=16, dev=7)
    config = settings(task, data, epochs=2, lr=1e-3, **({"attention": "causal"} if task == "seq2seq" else {}))
    expected = cpu.submit(ambilm.finetune, pretrained, config, tmp_path / "cpu")
    found = ambilm.finetune(pretrained, config, tmp_path / "gpu")
    assert_alike(found["metrics"], expected.result()["metrics"])
    assert_alike(lines(tmp_path / "gpu/predictions.jsonl"), lines(tmp_path / "cpu/predictions.jsonl"))


def test_a_grid_learns_in_bf16_with_dropout_and_predict_agrees(pretrained, tmp_path):
    data = write_task(tmp_path / "data", samples.classification)
    grid = {"attention": ["causal", "bidirectional"], "batch": 16, "epochs": 5}
    config = settings("classification", data, precision="auto", dropout=0.05, **grid)
    assert ambilm.finetune(pretrained, config, tmp_path / "out")["metrics"]["accuracy"] > 0.9
    assert ambilm.Predictor(tmp_path / "out").predict_file(data / "dev.jsonl")["metrics"]["accuracy"] > 0.9

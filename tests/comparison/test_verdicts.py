"""When `ambilm compare` gives a verdict, on results that are made up."""

import numpy as np
import pytest

from ambilm.comparison.compare import compare
from ambilm.evaluation.results import Metric, identified
from ambilm.records.corrections import Correction
from tests.records.samples import result_of


def stored(file, metrics, **fields):
    named = {
        name: identified(each, np.arange(len(each.item_scores.counts))) for name, each in metrics.items()
    }
    result_of("quiz", 1, named, **fields).write(file)
    return file


def accuracy(hits):
    return {"acc": Metric.mean(np.arange(200) < hits, higher_is_better=True, baseline=0.25)}


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({}, {}, None),
        ({"told": ("length",)}, {"told": ("length",)}, None),
        ({"told": ("length",)}, {}, "A was told the answer's length, and B was given only the questions"),
        ({}, {"scorer_revision": 0}, "the result of B is outdated, as it was made with a leak"),
        ({"told": ("rest_of_answer",)}, {"told": ("rest_of_answer",)}, "part of the answer"),
    ],
)
def test_a_verdict_needs_the_same_information_and_no_outdated_score(
    tmp_path, monkeypatch, ours, theirs, reason
):
    monkeypatch.setattr("ambilm.records.corrections.CORRECTIONS", [Correction("a leak", lambda result: True)])
    a = stored(tmp_path / "a.json", accuracy(150), **{"scorer_revision": 1} | ours)
    b = stored(tmp_path / "b.json", accuracy(100), **{"scorer_revision": 1} | theirs)
    [entry] = compare(a, b)
    assert entry["difference"] == 0.25 and entry["verdict"] == ("undecided" if reason else "a")
    assert reason in entry["reason"] if reason else entry["reason"] is None


def test_equal_models_on_uneven_documents_get_no_verdict_among_many_metrics(tmp_path):
    rng, ours, theirs = np.random.default_rng(0), {}, {}
    for draw in range(400):
        tokens = np.ceil(500 * np.exp(1.5 * rng.normal(size=20)))
        loss, lean = rng.normal(3, 0.3, size=20), rng.normal(0, 0.025, size=20)
        ours[f"loss{draw}"] = Metric.mean((loss + lean) * tokens, tokens, higher_is_better=False)
        theirs[f"loss{draw}"] = Metric.mean((loss - lean) * tokens, tokens, higher_is_better=False)
    entries = compare(stored(tmp_path / "a.json", ours), stored(tmp_path / "b.json", theirs))
    lucky = [entry for entry in entries if entry["p_value"] < 0.05]
    assert 0.01 < len(lucky) / len(entries) <= 0.05
    assert {entry["verdict"] for entry in entries} == {"undecided"}
    assert {entry["reason"] for entry in lucky} == {"too small a gap for one of 400 comparisons"}

"""Objectives that are the same under other names get no winner, and a real gap does get one."""

import math
import random

import pytest

import ambilm
from tests.corpora import write_jsonl
from tests.studies.report.simulation import GAP, STUDIES, Classifiers, rates
from tests.studies.samples import make_study

LEAST_POWER = {
    "One seed": 0,
    "Six objectives, half the runs stuck": 0,
    "Two seeds": 0.4,
    "20 documents, σ = 1": 0.5,
    "20 documents, σ = 1.5": 0.2,
    "20 documents, σ = 2": 0.1,
    "100 documents, σ = 2": 0.4,
    "Classifiers that ignore the input": 0.5,
}
"""The rows that have less evidence than the rest, which must find the gap seven times in ten."""


def with_error(share, times):
    """The share, and two standard errors of a simulation of this size."""
    return share + 2 * math.sqrt(share * (1 - share) / times)


@pytest.mark.parametrize("name", STUDIES)
def test_simulated_placebos_seldom_get_a_winner_and_a_real_gap_does(name):
    study = STUDIES[name]
    times = 40 if name == "17 columns" else 100
    placebo = rates(study, times)
    assert placebo["winner"] <= placebo["verdict"] <= with_error(0.05, times)
    if name == "One seed":
        assert placebo["verdict"] == 0
    elif "stuck" in name:
        assert placebo["winner"] == 0
    else:
        assert placebo["means"] >= 0.9 and placebo["differences"] >= 0.9

    least, outcome = LEAST_POWER.get(name, 0.7), "first wins"
    if isinstance(study, Classifiers):
        outcome = "first beats the baseline"
        assert placebo[outcome] <= with_error(0.025, times)
    if least:
        assert rates(study, times // 4, GAP)[outcome] >= least


def test_a_real_study_of_one_objective_under_two_names_has_no_winner(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(30)]
    text = write_jsonl(tmp_path / "text.jsonl", [" ".join(rng.choices(words, k=5)) for _ in range(3000)])
    ambilm.prepare(text, tmp_path / "data", tokenizer="train:260", seq_len=32, holdout=0.2, workers=1)
    twin = {"objective": {"name": "mixture", "parts": {"only": {"objective": "hybpre"}}}}
    keys = {
        "sizes": {"s": ["tiny", {"model": {"layers": 1, "width": 32, "positions": "rotary"}}]},
        "objectives": ["hybpre", {"twin": twin}],
        "evaluations": ["perplexity"],
        "set": {"train": {"steps": 60, "global_batch": 16, "precision": "fp32", "validate_rows": 0}},
    }
    for seeds in ([0], [0, 1]):
        study = make_study(tmp_path, tmp_path / "data", seeds=seeds, **keys)
        ambilm.submit(study)
        report = ambilm.report(study)
        [answer], [verdict] = report.answers.values(), report.verdicts
        assert [(cell.best, cell.note) for *_, (cell,) in report.table.rows] == [(False, "")] * 2
        assert " wins" not in answer and verdict["verdict"] == "undecided" and verdict["difference"] != 0
        if len(seeds) == 1:
            assert "the luck between seeds is not measured" in answer and "2 more runs" in answer
        else:  # nothing but the test itself stands in the way
            assert verdict["reason"] is None and answer.startswith("It cannot be told")

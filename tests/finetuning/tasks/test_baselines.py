"""The scores of a constant answer, worked out by hand."""

import math

import numpy as np
import pytest

from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.items import Item
from ambilm.finetuning.scoring import ScoredItems
from ambilm.finetuning.tasks.baselines import baseline
from ambilm.stats.paired import against_baseline


def baselines(task, train, scored):
    splits = [[Item("", ("text",), (label,)) for label in labels] for labels in (train, scored)]
    found = {name: baseline(TASKS[task], name, *splits) for name in TASKS[task].metrics}
    return {name: each and (pytest.approx(each[0]), each[1]) for name, each in found.items()}


def test_the_commonest_label_is_that_of_training_and_not_of_the_scored_split():
    assert baselines("classification", "abbc", "aaabc") == {
        "accuracy": (1 / 5, "majority"),
        "macro_f1": (1 / 3, "chance"),
        "matthews": (0, "chance"),
    }
    assert baselines("mrpc", "110", "1000") == {"accuracy": (0.25, "majority"), "f1": (0.4, "majority")}
    assert baselines("mrpc", "100", "1000") == {"accuracy": (0.75, "majority"), "f1": (0.4, "majority")}


def test_a_scored_split_with_another_majority_or_mean_has_its_own_constant():
    assert baselines("sst2", "110", "0" * 70 + "1" * 30) == {"accuracy": (0.7, "majority")}
    assert baselines("regression", "01", "79" * 5)["rmse"] == (1, "majority")


@pytest.mark.parametrize(("share_of_ones", "says_one"), [(0.5, 0.5), (0.5, 0), (0.3, 0), (0.3, 0.3)])
def test_a_classifier_that_ignores_its_input_does_not_beat_the_baseline(share_of_ones, says_one):
    """Training's majority is 1. The test is one-sided, so 2.5% is right."""
    rng, wins, studies = np.random.default_rng(0), np.zeros(3), 150
    train = [Item("", ("text",), (label,)) for label in "110"]
    for _ in range(studies):
        labels, guesses = ((rng.random(200) < p).astype(int).astype(str) for p in (share_of_ones, says_one))
        items = [Item("", (str(index),), (label,)) for index, label in enumerate(labels.tolist())]
        for index, name in enumerate(("accuracy", "f1", "macro_f1")):
            scored = ScoredItems.of(
                TASKS["mrpc" if name == "f1" else "classification"], train, items, range(200)
            )
            metric = scored.metric(name, [guesses.tolist()])
            found = against_baseline([metric.item_scores], metric.baseline, higher_is_better=True)
            wins[index] += found.verdict == "a"
    assert (wins / studies <= 0.025 + 2 * math.sqrt(0.025 * 0.975 / studies)).all(), wins


def test_a_tie_does_not_depend_on_the_order_of_the_rows():
    assert (
        baselines("sst2", "10", "001") == baselines("sst2", "01", "001") == {"accuracy": (2 / 3, "majority")}
    )


def test_regression_guesses_the_training_mean():
    assert baselines("regression", "126", "07") == {
        "pearson": (0, "chance"),
        "spearman": (0, "chance"),
        "rmse": (math.sqrt((9 + 16) / 2), "majority"),
    }


def test_multiple_choice_is_a_guess_among_each_items_options():
    items = [Item("", ("", "?"), ("A",), tuple(options)) for options in ("xy", "wxyz")]
    assert baseline(TASKS["choice"], "accuracy", items[:1], items) == (0.375, "chance", None)


def test_text_has_none_unless_most_often_there_is_no_answer():
    assert {*baselines("seq2seq", "aab", "ab").values(), *baselines("qa", "xxy", "xy").values()} == {None}
    found = baselines("qa", ["", "", "cat"], ["", "cat", "dog", "bird"])
    assert found == {"f1": (0.25, "majority"), "exact_match": (0.25, "majority")}

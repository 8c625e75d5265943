"""The scores of a constant answer, worked out by hand."""

import math

import pytest

from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.baselines import baseline


def baselines(task, train, scored):
    splits = [[Item("", ("text",), (label,)) for label in labels] for labels in (train, scored)]
    found = {name: baseline(TASKS[task], name, *splits) for name in TASKS[task].metrics}
    return {name: each and (pytest.approx(each[0]), each[1]) for name, each in found.items()}


def test_the_commonest_label_is_that_of_training_and_not_of_the_scored_split():
    assert baselines("classification", "abbc", "aaabc") == {
        "accuracy": (1 / 5, "majority"),
        "macro_f1": (2 / (5 + 1) / 3, "majority"),
        "matthews": (0, "chance"),
    }
    assert baselines("mrpc", "110", "1000") == {"accuracy": (0.25, "majority"), "f1": (0.4, "majority")}
    assert baselines("mrpc", "100", "1000") == {"accuracy": (0.75, "majority"), "f1": (0, "majority")}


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
    assert baseline(TASKS["choice"], "accuracy", items[:1], items) == (0.375, "chance")


def test_text_has_none_unless_most_often_there_is_no_answer():
    assert {*baselines("seq2seq", "aab", "ab").values(), *baselines("qa", "xxy", "xy").values()} == {None}
    found = baselines("qa", ["", "", "cat"], ["", "cat", "dog", "bird"])
    assert found == {"f1": (0.25, "majority"), "exact_match": (0.25, "majority")}

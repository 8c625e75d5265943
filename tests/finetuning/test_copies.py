"""Copies are one sample, and an item that was trained on is not a test."""

import random

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.copies import clusters_of, halves_of
from ambilm.finetuning.items import Item
from ambilm.finetuning.reading.splits import Splits, read_splits, unseen_items
from ambilm.finetuning.scoring import ScoredItems
from tests.finetuning.samples import settings, write


def items_of(rows):
    return [Item("", tuple(row), (str(index % 2),)) for index, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("kind", "rows", "clusters"),
    [
        ("classification", [["A cat"], ["dog"], ["a  CAT"]], [0, 1, 0]),
        ("classification", ["ab", "cd", "ae", "ef", "gh", "ij"], [0, 1, 0, 0, 2, 3]),
        ("classification", ["ax", "ay", "bx", "by", "cx", "cy"], [0, 0, 1, 1, 2, 2]),  # x and y are templates
        ("regression", ["qa", "qb", "qc", "qa"], [0, 1, 2, 0]),
        ("contrastive", ["ab", "cb", "de", "fg"], [0, 0, 1, 2]),
        ("qa", ["pq", "rq", "ps"], [0, 1, 0]),
        ("choice", [["", "q"], ["", "r"], ["", "q"]], [0, 1, 0]),
        ("qa", ["pq", "pr", "pq"], [0, 1, 0]),  # with one passage, only its questions can be sampled
    ],
)
def test_items_that_share_a_text_are_one_cluster(kind, rows, clusters):
    assert clusters_of(items_of(rows), TASKS[kind]) == clusters


def test_halves_keep_clusters_whole_whatever_the_order_and_the_labels():
    rows = [(f"passage {index % 31}", f"question {index}") for index in range(100)]
    found = set()
    for seed in range(3):
        random.Random(seed).shuffle(rows)
        items = items_of(rows)
        halves = halves_of(items, clusters_of(items, TASKS["qa"]), TASKS["qa"])
        found |= {(row[0], half) for row, half in zip(rows, halves.tolist(), strict=True)}
        assert 48 <= halves.sum() <= 52
    assert len(found) == 31


def test_copies_do_not_narrow_the_error():
    def stderr(copies):
        items = [Item("", (f"text {index}",), ("1",)) for index in range(10)] * copies
        scored = ScoredItems.of(TASKS["sst2"], items, items, range(len(items)))
        return scored.metric("accuracy", [list("1110001110") * copies]).stderr

    assert stderr(5) == pytest.approx(stderr(1)) == pytest.approx(np.sqrt(0.6 * 0.4 / 9))


def unseen(folder, told, seed=0, **texts):
    files = {
        key: write(folder / f"{key}.jsonl", [{"sentence": text, "label": 1} for text in each])
        for key, each in texts.items()
    }
    config = settings("sst2", seed=seed, **files)
    return unseen_items(config, read_splits(config, told.append), told.append)


def test_items_that_were_trained_on_or_chosen_by_are_left_out_and_counted(tmp_path):
    told = []
    assert unseen(tmp_path, told, data="abc", dev="dCe", test="abdx") == {"dev": [0, 2], "test": [3]}
    assert told == [
        "1 of 3 dev items are also in the training data, and are not scored.",
        "3 of 4 test items are also in the training data or in dev, and are not scored.",
    ]


@pytest.mark.parametrize(
    ("task", "scored"),
    [("qqp", [1]), ("mrpc", [1]), ("stsb", [1]), ("contrastive", [1]), ("rte", [0, 1]), ("qnli", [0, 1])],
)
def test_a_swapped_pair_is_a_copy_only_where_the_order_says_nothing(tmp_path, task, scored):
    splits = Splits(items_of(["ab"]), {"": items_of(["ba", "cd"])}, items_of(["dc", "ef"]))
    assert unseen_items(settings(task, tmp_path), splits, print) == {"dev": scored, "test": scored}


def test_a_split_that_cannot_test_the_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="Every dev item is also in the training data"):
        unseen(tmp_path, [], data="abc", dev="ab")
    with pytest.raises(UserError, match="Every test item is also in the training data or in dev"):
        unseen(tmp_path, [], data="abc", dev="de", test="de")
    with pytest.raises(UserError, match="cannot both choose among the trials and score them"):
        unseen(tmp_path, [], seed=[0, 1], data="abc", dev="add")

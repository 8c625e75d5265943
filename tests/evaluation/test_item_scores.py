"""Item scores: their stored form, and their pseudo-values for metrics that are no means."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, matthews_corrcoef, root_mean_squared_error

from ambilm import Metric
from ambilm.errors import UserError
from ambilm.evaluation.item_ids import content_ids
from ambilm.records.result import ITEMS_KEY
from ambilm.stats import influence
from ambilm.stats.items import ItemScores, mean_of_tasks
from tests.records.samples import result_of, unpack

pytestmark = pytest.mark.filterwarnings("ignore:A single label")


def named(totals, counts=1, first=0):
    return replace(ItemScores.of(totals, counts), ids=content_ids(range(first, first + len(totals))))


def stored(scores):
    metrics = {
        name: Metric(each.values.mean(), higher_is_better=True, item_scores=each)
        for name, each in scores.items()
    }
    return json.loads(json.dumps(result_of("mine", 1, metrics).as_dict()))


def jackknife(statistic, given, right):
    """The statistic, and its pseudo-values by leaving out each item in turn."""
    left_out = np.array([statistic(np.delete(right, i), np.delete(given, i)) for i in range(len(given))])
    return statistic(right, given) + (len(given) - 1) * (left_out.mean() - left_out)


def test_scores_are_stored_without_loss_and_small():
    rng = np.random.default_rng(0)
    hits, losses = (
        named(rng.random(10_000) < 0.5),
        named(rng.normal(size=10_000), rng.integers(1, 999, 10_000)),
    )
    result = stored({"acc": hits, "loss": losses, "perplexity": replace(losses, exponential=True)})
    for name, scores in (("acc", hits), ("loss", losses)):
        for key in ("totals", "counts", "ids", "accuracy"):
            np.testing.assert_array_equal(getattr(unpack(result, name), key), getattr(scores, key))
    assert unpack(result, "perplexity").exponential and unpack(result, "other") is None
    assert len(json.dumps(stored({"acc": hits}))) < 60_000 and len(json.dumps(result)) < 190_000


def test_damaged_scores_are_named():
    edited, cut = stored({"acc": named([1, 0])}), stored({"acc": named([1, 0])})
    edited["metrics"]["acc"], cut[ITEMS_KEY]["arrays"][0] = 0.9, cut[ITEMS_KEY]["arrays"][0][:-8]
    for result in (edited, cut):
        with pytest.raises(UserError, match="item scores of acc in 'mine' are damaged"):
            unpack(result, "acc")


def test_an_identity_is_of_the_content_alone():
    tokens = np.arange(5000)
    same = content_ids([(tokens.astype("u2"), {"a", "b"}, object()), [tokens, {"b", "a"}, object()]])
    assert same[0] == same[1]
    assert len(set(content_ids([tokens, np.where(tokens == 2500, 0, tokens), ("ab", "c"), ("a", "bc")]))) == 4


def test_a_mean_of_tasks_weighs_each_task_and_not_each_item():
    small, large = [1, 0, 0, 1], [1] * 90 + [0] * 10
    mean = mean_of_tasks([named(small), named(large, first=4)], [1, 1])
    assert mean.values == pytest.approx([0.7]) and mean.accuracy
    assert np.square(mean.shares()).sum() == pytest.approx((np.var(small) / 4 + np.var(large) / 100) / 4)


@pytest.mark.parametrize(
    ("ours", "theirs", "classes"),
    [
        (influence.matthews, matthews_corrcoef, 4),
        (influence.macro_f1, partial(f1_score, average="macro"), 15),
        (influence.binary_f1, partial(f1_score, pos_label="1"), 2),
    ],
)
def test_metrics_of_classes_are_scikit_learns_jackknifed(ours, theirs, classes):
    rng = np.random.default_rng(0)
    right = rng.integers(classes, size=30)
    given, right = (
        np.where(rng.random(30) < 0.6, right, rng.integers(classes, size=30)).astype(str),
        right.astype(str),
    )
    for predicted in (given, np.full(30, "0")):
        assert ours(predicted, right).totals[0] == pytest.approx(jackknife(theirs, predicted, right))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (influence.pearson, lambda x, y: stats.pearsonr(x, y).statistic),
        (influence.spearman, lambda x, y: stats.spearmanr(x, y).statistic),
        (influence.rmse, root_mean_squared_error),
    ],
)
def test_metrics_of_numbers_are_close_to_their_jackknife(ours, theirs):
    rng = np.random.default_rng(0)
    right = rng.integers(6, size=300).astype(float)  # with many ties, as in STS-B
    given = right + rng.normal(size=300)
    found, expected = ours(given, right.astype(str)), jackknife(theirs, given, right)
    assert found.values == pytest.approx([theirs(right, given)])
    assert np.std(found.totals[0] - expected) < 0.03 * np.std(expected)

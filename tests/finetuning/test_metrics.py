import random

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from ambilm.finetuning import metrics
from ambilm.finetuning.config import Trial
from ambilm.finetuning.summary import summarise


def noisy_labels(classes, n=300):
    rng = np.random.default_rng(classes)
    right = rng.integers(classes, size=n)
    given = np.where(rng.random(n) < 0.6, right, rng.integers(classes, size=n))
    return [*map(str, given)], [*map(str, right)]


def answers(values):
    return [(str(value),) for value in values]


@pytest.mark.parametrize("classes", [2, 12])
def test_label_metrics_equal_scikit_learns(classes):
    given, right = noisy_labels(classes)
    value, error = metrics.accuracy(given, answers(right))
    assert value == pytest.approx(reference.accuracy_score(right, given))
    assert error == pytest.approx(stats.sem(np.equal(given, right)))
    assert metrics.matthews(given, answers(right))[0] == pytest.approx(
        reference.matthews_corrcoef(right, given)
    )
    macro = reference.f1_score(right, given, average="macro")
    assert metrics.macro_f1(given, answers(right))[0] == pytest.approx(macro)


def test_questions_of_one_passage_count_as_one_draw():
    given, passages = "AAAABBBBAB", "ppqqrrsstt"
    found = metrics.score_by_passage({"accuracy": metrics.accuracy}, given, answers("A" * 10), passages)
    assert found == pytest.approx({"accuracy": 0.5, "accuracy_stderr": stats.sem([1, 1, 0, 0, 0.5])})


def test_glues_f1_is_that_of_the_class_1():
    given, right = noisy_labels(2)
    assert metrics.binary_f1(given, answers(right))[0] == pytest.approx(
        reference.f1_score(right, given, pos_label="1")
    )


def test_number_metrics_equal_scipys_with_ties():
    rng = np.random.default_rng(0)
    right = rng.normal(size=400).round(1)
    given = (right + rng.normal(size=400)).round(1).tolist()
    value, error = metrics.pearson(given, answers(right))
    assert value == pytest.approx(stats.pearsonr(given, right)[0])
    assert error == pytest.approx((1 - value**2) / 400**0.5, rel=0.2)  # the normal theory's
    assert metrics.spearman(given, answers(right))[0] == pytest.approx(stats.spearmanr(given, right)[0])
    assert metrics.rmse(given, answers(right))[0] == pytest.approx(
        reference.root_mean_squared_error(right, given)
    )


def test_a_constant_prediction_scores_zero_rather_than_nan():
    assert metrics.matthews(["1"] * 3, answers("101")) == (0, 0)
    assert metrics.binary_f1(["0"] * 3, answers("000")) == (0, 0)
    assert metrics.pearson([2.0] * 3, answers("123")) == metrics.spearman([2.0] * 3, answers("123")) == (0, 0)


@pytest.mark.parametrize(
    ("given", "right", "match", "f1"),
    [
        ("The Denver Broncos.", ["denver broncos"], 1, 1),
        ("Denver", ["Carolina", "Denver Broncos"], 0, 2 / 3),
        ("to to be", ["to be or"], 0, 2 / 3),
        ("", [""], 1, 1),
        ("Denver", [""], 0, 0),
        ("", ["Denver"], 0, 0),
        ("cafe\u0301", ["café"], 1, 1),
        ("北京市", ["北京"], 0, 0.8),
    ],
)
def test_squads_metrics(given, right, match, f1):
    assert metrics.answer_match([given], [right])[0] == match
    assert metrics.answer_f1([given], [right])[0] == pytest.approx(f1)


def test_rouge_equals_googles_without_stemming():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rouge2", "rougeL"])
    rng = random.Random(0)
    for _ in range(200):
        given, right = (
            " ".join(rng.choices(["a", "B", "cat,", "it's", "9"], k=rng.randint(0, 9))) for _ in "12"
        )
        ours = [
            metric([given], [[right]])[0] for metric in (metrics.rouge_1, metrics.rouge_2, metrics.rouge_l)
        ]
        assert ours == pytest.approx([each.fmeasure for each in scorer.score(right, given).values()])


def test_the_headline_is_the_best_mean_and_not_the_luckiest_seed():
    scores = {"causal": [0.5, 0.95, 0.5], "bidirectional": [0.7, 0.8, 0.9]}
    outcomes = {
        Trial(16, attention, 1e-5, seed): {"metrics": {"accuracy": value, "accuracy_stderr": 0.02}}
        for attention, values in scores.items()
        for seed, value in enumerate(values)
    }
    summary = summarise(outcomes, list(outcomes))
    found = summary["metrics"]
    assert next(iter(found)) == "accuracy"
    assert found["accuracy"] == found["bidirectional/accuracy"] == pytest.approx(0.8)
    assert found["accuracy_stderr"] == pytest.approx(np.hypot(0.02, stats.sem(scores["bidirectional"])))
    assert (found["accuracy_best"], found["causal/accuracy"]) == pytest.approx((0.95, 0.65))
    assert summary["grid"][0]["deviation"] == pytest.approx(0.1)

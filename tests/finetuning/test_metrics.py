import random

import numpy as np
import pytest

from ambilm.finetuning import metrics


def noisy_labels(classes, n):
    rng = np.random.default_rng(classes)
    right = rng.integers(classes, size=n)
    given = np.where(rng.random(n) < 0.6, right, rng.integers(classes, size=n))
    return given.astype(str), right.astype(str)


def answers(values):
    return [(str(value),) for value in values]


def sem(values):
    return np.std(values, ddof=1) / len(values) ** 0.5


def correlation(x, y):
    """Of [items] or of [items, classes]. Matthews' is that of one-hot rows."""
    x, y = x - x.mean(0), y - y.mean(0)
    return (x * y).sum() / spread if (spread := np.sqrt((x * x).sum() * (y * y).sum())) else 0


def matthews(given, right):
    classes = np.union1d(given, right)
    return correlation(*((each[:, None] == classes).astype(float) for each in (given, right)))


def f1(given, right, label="1"):
    return 2 * np.sum((given == label) & (right == label)) / max(np.sum([given == label, right == label]), 1)


def macro_f1(given, right):
    return np.mean([f1(given, right, label) for label in np.union1d(given, right)])


def ranks(values):
    return (values[:, None] > values).sum(1) + (values[:, None] == values).sum(1) / 2


def measured(metric, *arguments):
    found = metric.measure(*arguments)
    return found.value, found.stderr


def jackknifed(definition, given, right, rel=1e-6):
    """The value, and its standard error from leaving out each item in turn."""
    left_out = [definition(np.delete(given, i), np.delete(right, i)) for i in range(len(given))]
    error = np.sqrt((len(given) - 1) * np.var(left_out))
    return pytest.approx(definition(given, right)), pytest.approx(error, rel=rel, abs=1e-9)


def bootstrap_error(definition, given, right):
    samples = np.random.default_rng(0).integers(len(given), size=(500, len(given)))
    return np.std([definition(given[each], right[each]) for each in samples], ddof=1)


@pytest.mark.parametrize(("classes", "n"), [(2, 300), (12, 300), (12, 9), (2, 3)])
def test_label_metrics_and_their_errors_follow_the_definitions(classes, n):
    """With few items, leaving one out removes a class."""
    given, right = noisy_labels(classes, n)
    both = given.tolist(), answers(right)
    assert measured(metrics.accuracy, *both) == pytest.approx((np.mean(given == right), sem(given == right)))
    assert measured(metrics.matthews, *both) == jackknifed(matthews, given, right)
    assert measured(metrics.macro_f1, *both) == jackknifed(macro_f1, given, right)
    assert measured(metrics.binary_f1, *both) == jackknifed(f1, given, right)


@pytest.mark.parametrize("classes", [2, 12])
def test_the_errors_of_label_metrics_agree_with_a_bootstrap(classes):
    given, right = noisy_labels(classes, 300)
    for metric, definition in (
        (metrics.matthews, matthews),
        (metrics.macro_f1, macro_f1),
        (metrics.binary_f1, f1),
    ):
        error = metric.measure(given.tolist(), answers(right)).stderr
        assert error == pytest.approx(bootstrap_error(definition, given, right), rel=0.1)


def test_equal_predictions_in_another_order_tie_exactly():
    given, right = noisy_labels(12, 300)
    orders = (np.random.default_rng(seed).permutation(300) for seed in range(20))
    assert len({metrics.matthews.measure(given[o].tolist(), answers(right[o])).value for o in orders}) == 1


def test_label_metrics_on_a_confusion_matrix_worked_by_hand():
    """3 true and 1 false positives, 4 true and 2 false negatives. GLUE's F1 is that of the class 1."""
    both = [*"1111000000"], answers("1110000011")
    assert measured(metrics.binary_f1, *both)[0] == pytest.approx(6 / 9)
    assert measured(metrics.macro_f1, *both)[0] == pytest.approx((6 / 9 + 8 / 11) / 2)
    assert measured(metrics.matthews, *both)[0] == pytest.approx((3 * 4 - 1 * 2) / (4 * 5 * 5 * 6) ** 0.5)


def test_questions_of_one_passage_count_as_one_draw():
    given, passages = "AAAABBBBAB", [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    found = measured(metrics.accuracy, given, answers("A" * 10), passages)
    assert found == pytest.approx((0.5, sem([1, 1, 0, 0, 0.5])))


@pytest.mark.parametrize("digits", [1, 9])
def test_number_metrics_and_their_errors_follow_the_definitions_with_and_without_ties(digits):
    rng = np.random.default_rng(0)
    right = rng.normal(size=400).round(digits)
    given = (right + rng.normal(size=400)).round(digits)
    both = given.tolist(), answers(right)
    value, error = measured(metrics.pearson, *both)
    assert (value, error) == jackknifed(correlation, given, right, 0.03)
    assert error == pytest.approx((1 - value**2) / 400**0.5, rel=0.2)  # the normal theory's
    assert measured(metrics.spearman, *both) == jackknifed(
        lambda x, y: correlation(ranks(x), ranks(y)), given, right, 0.03
    )
    assert measured(metrics.rmse, *both) == jackknifed(
        lambda x, y: np.mean((x - y) ** 2) ** 0.5, given, right, 0.03
    )


def test_a_constant_prediction_scores_zero_rather_than_nan():
    assert measured(metrics.matthews, ["1"] * 3, answers("101")) == (0, 0)
    assert measured(metrics.binary_f1, ["0"] * 3, answers("000")) == (0, 0)
    assert (
        measured(metrics.pearson, [2.0] * 3, answers("123"))
        == measured(metrics.spearman, [2.0] * 3, answers("123"))
        == (0, 0)
    )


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
    assert measured(metrics.answer_match, [given], [right])[0] == match
    assert measured(metrics.answer_f1, [given], [right])[0] == pytest.approx(f1)


def test_rouge_equals_googles_without_stemming():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rouge2", "rougeL"])
    rng = random.Random(0)
    for _ in range(200):
        given, right = (
            " ".join(rng.choices(["a", "B", "cat,", "it's", "9"], k=rng.randint(0, 9))) for _ in "12"
        )
        ours = [
            measured(metric, [given], [[right]])[0]
            for metric in (metrics.rouge_1, metrics.rouge_2, metrics.rouge_l)
        ]
        assert ours == pytest.approx([each.fmeasure for each in scorer.score(right, given).values()])

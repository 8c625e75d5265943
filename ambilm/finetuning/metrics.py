"""Scores of predictions against answers, each with its standard error over the items.

scikit-learn and scipy take seconds to import, and `status` reads this module, so they are imported on use.
"""

import operator
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ambilm.evaluation.benchmarks.squad import normalize_answer
from ambilm.evaluation.results import Metric
from ambilm.finetuning.entities import entities
from ambilm.stats import influence
from ambilm.stats.items import Array, ItemScores

Answers = Sequence[Sequence[str]]
"""For each item, every answer that counts as right."""
Groups = Sequence[int] | None
"""[items]: numbers the sets of items that are not independent."""
Estimate = tuple[float, float]
"""A value and its standard error."""

_RESAMPLES = 500
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters, each of which counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


@dataclass(frozen=True)
class MeanMetric:
    """The mean over items of `compare(prediction, answer)`, for the answer that suits the prediction best."""

    compare: Callable[[Any, str], float]
    higher_is_better: bool

    def __call__(self, predictions: Sequence[Any], answers: Answers, groups: Groups = None) -> Estimate:
        """The value, and its standard error over `groups` [items] if there are any, and else over items."""
        values = self.item_scores(predictions, answers).totals[0]
        groups = groups or range(len(values))
        totals, counts = np.bincount(groups, values), np.bincount(groups)
        mean = Metric.mean(totals, counts, higher_is_better=self.higher_is_better)
        return mean.value, mean.stderr or 0.0

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        pairs = zip(predictions, answers, strict=True)
        return ItemScores.of([max(self.compare(given, each) for each in right) for given, right in pairs])


@dataclass(frozen=True)
class SpanMetric:
    """Over all sentences together: the entities that are exactly right, as a share of a weighted mean of the
    predicted and the true ones. A prediction and its answers are each a tag for every word."""

    of_predicted: float
    """1 for precision, 0 for recall, and a half for F1."""
    higher_is_better: bool = True

    def __call__(self, predictions: Sequence[Any], answers: Answers, groups: Groups = None) -> Estimate:
        mean = Metric.mean(self.item_scores(predictions, answers).totals[0], higher_is_better=True)
        return mean.value, mean.stderr or 0.0

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        """Pseudo-values, since what a sentence counts for depends on the model."""
        pairs = ((set(entities(a)), set(entities(b))) for a, b in zip(predictions, answers, strict=True))
        hits, said, true = np.array([(len(a & b), len(a), len(b)) for a, b in pairs]).T
        counts = self.of_predicted * said + (1 - self.of_predicted) * true
        value = hits.sum() / (counts.sum() or 1)
        return ItemScores.linearised(value, (hits - value * counts) / (counts.mean() or 1))


@dataclass(frozen=True)
class BootstrapMetric:
    """A statistic that is not a mean over items, so that its standard error comes from a bootstrap."""

    statistic: Callable[[Array, Array], ArrayLike]
    """From the predictions [items] and the answers [items] to its value on each of the `_samples`."""
    pseudo_values: Callable[[Array, Array], ItemScores]
    """From the same to a score for each item."""
    higher_is_better: bool

    def __call__(self, predictions: Sequence[Any], answers: Answers, groups: Groups = None) -> Estimate:
        values = np.asarray(self.statistic(np.array(predictions), np.array([right[0] for right in answers])))
        return float(values[0]), float(values[1:].std(ddof=1))

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        return self.pseudo_values(np.array(predictions), np.array([right[0] for right in answers]))


Metrics = Mapping[str, MeanMetric | SpanMetric | BootstrapMetric]


def score(metrics: Metrics, predictions: Sequence[Any], answers: Answers, groups: Groups) -> dict[str, float]:
    """Each metric and its `_stderr`."""
    scores = {}
    for name, metric in metrics.items():
        scores[name], scores[f"{name}_stderr"] = metric(predictions, answers, groups)
    return scores


def _samples(n: int) -> Iterator[Array]:
    """Indices [n] of items: first all of them, and then the bootstrap's resamples, from a fixed seed."""
    rng = np.random.default_rng(0)
    yield np.arange(n)
    yield from (rng.integers(n, size=n) for _ in range(_RESAMPLES))


def _confusion(given: Array, right: Array) -> tuple[Array, Array, Array, Array]:
    """The confusion matrix of each sample, which scikit-learn reads far faster than the items themselves.

    Returns the names of the classes, each occupied cell's predicted and right class [cells], and the items in
    each cell [samples, cells].
    """
    classes, ids = np.unique([given, right], return_inverse=True)
    cells, cell_of_item = np.unique(ids[0] * len(classes) + ids[1], return_inverse=True)
    counts = [np.bincount(cell_of_item[sample], minlength=len(cells)) for sample in _samples(len(given))]
    return classes, cells // len(classes), cells % len(classes), np.array(counts)


def _matthews(given: Array, right: Array) -> Array:
    """The value is scikit-learn's. 500 more calls would take seconds, so the resamples use its formula."""
    from sklearn.metrics import matthews_corrcoef

    n, (classes, given, right, counts) = len(given), _confusion(given, right)
    said, true = (counts @ np.eye(len(classes))[each] for each in (given, right))  # [samples, classes]
    covariance = n * (counts @ (given == right)) - (said * true).sum(1)
    spread = np.sqrt((n * n - (said * said).sum(1)) * (n * n - (true * true).sum(1)))
    with warnings.catch_warnings(action="ignore"):  # about a constant prediction, which scores 0
        value = matthews_corrcoef(right, given, sample_weight=counts[0])
        return np.append(value, np.nan_to_num(covariance / spread)[1:])


def _f1_by_class(given: Array, right: Array) -> tuple[Array, Array]:
    """The classes, and their F1 [samples, classes]. It is NaN for a class that a sample lacks altogether."""
    from sklearn.metrics import f1_score

    classes, given, right, counts = _confusion(given, right)
    # One call scores all the samples, if each has class ids of its own.
    offsets = np.arange(len(counts))[:, None] * len(classes)
    labels = [(offsets + each).ravel() for each in (right, given)]
    scores = f1_score(*labels, sample_weight=counts.ravel(), average=None, zero_division=np.nan)
    return classes, scores.reshape(len(counts), len(classes))


def _binary_f1(given: Array, right: Array) -> Array:
    """[samples]: the F1 of the class `1`, as GLUE reports it."""
    classes, scores = _f1_by_class(given, right)
    return np.asarray(np.nansum(scores[:, classes == "1"], axis=1))


def _correlations(correlate: Callable[[Array, Array], Any], given: Array, right: Array) -> list[float]:
    """[samples]: the correlation of predictions and answers. Where either is constant, it counts as 0."""
    samples = ((given[sample], right[sample]) for sample in _samples(len(given)))
    return [correlate(x, y).statistic if np.ptp(x) and np.ptp(y) else 0.0 for x, y in samples]


def _pearson(given: Array, right: Array) -> list[float]:
    from scipy.stats import pearsonr

    return _correlations(pearsonr, given.astype(float), right.astype(float))


def _spearman(given: Array, right: Array) -> list[float]:
    from scipy.stats import rankdata, spearmanr

    # Only the order counts, and small integers sort several times faster than floats.
    ranks = rankdata([given.astype(float), right.astype(float)], "dense", axis=1)
    return _correlations(spearmanr, *ranks.astype(np.min_scalar_type(len(given))))


def _rmse(given: Array, right: Array) -> list[float]:
    from sklearn.metrics import root_mean_squared_error

    given, right = given.astype(float), right.astype(float)
    return [root_mean_squared_error(right[sample], given[sample]) for sample in _samples(len(given))]


def _squad_words(text: str) -> list[str]:
    return _WORD.findall(normalize_answer(unicodedata.normalize("NFC", text)))


def _rouge_words(text: str) -> list[str]:
    """Runs of letters, marks and digits of any script, unstemmed."""
    lowered = unicodedata.normalize("NFC", text).lower()
    return _WORD.findall("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in lowered))


def _overlap(given: Sequence[object], right: Sequence[object]) -> float:
    """The F1 of two bags of words or n-grams."""
    return 2 * (Counter(given) & Counter(right)).total() / max(len(given) + len(right), 1)


def _answer_f1(given: str, right: str) -> float:
    ours, theirs = _squad_words(given), _squad_words(right)
    return 1.0 if ours == theirs else _overlap(ours, theirs)


def _rouge_n(n: int, given: str, right: str) -> float:
    def grams(text: str) -> list[tuple[str, ...]]:
        words = _rouge_words(text)
        return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]

    return _overlap(grams(given), grams(right))


def _rouge_l(given: str, right: str) -> float:
    """The F1 of the longest common subsequence of words, by dynamic programming with one row kept."""
    ours, theirs = _rouge_words(given), np.array(_rouge_words(right), str)
    common = np.zeros(len(theirs) + 1, np.int64)  # the longest subsequence shared with each prefix of theirs
    for word in ours:
        common[1:] = np.maximum.accumulate(np.where(theirs == word, common[:-1] + 1, common[1:]))
    return 2 * int(common[-1]) / max(len(ours) + len(theirs), 1)


accuracy = MeanMetric(operator.eq, higher_is_better=True)
matthews = BootstrapMetric(_matthews, influence.matthews, higher_is_better=True)
macro_f1 = BootstrapMetric(
    lambda *both: np.nanmean(_f1_by_class(*both)[1], axis=1), influence.macro_f1, higher_is_better=True
)
binary_f1 = BootstrapMetric(_binary_f1, influence.binary_f1, higher_is_better=True)
pearson = BootstrapMetric(_pearson, influence.pearson, higher_is_better=True)
spearman = BootstrapMetric(_spearman, influence.spearman, higher_is_better=True)
rmse = BootstrapMetric(_rmse, influence.rmse, higher_is_better=False)
answer_match = MeanMetric(lambda a, b: _squad_words(a) == _squad_words(b), higher_is_better=True)
answer_f1 = MeanMetric(_answer_f1, higher_is_better=True)
text_match = MeanMetric(lambda a, b: a.split() == b.split(), higher_is_better=True)
rouge_1 = MeanMetric(partial(_rouge_n, 1), higher_is_better=True)
rouge_2 = MeanMetric(partial(_rouge_n, 2), higher_is_better=True)
rouge_l = MeanMetric(_rouge_l, higher_is_better=True)
span_f1, span_precision, span_recall = SpanMetric(0.5), SpanMetric(1.0), SpanMetric(0.0)
reciprocal_rank = MeanMetric(lambda rank, _: 1 / rank, higher_is_better=True)
ranked_first = MeanMetric(lambda rank, _: rank == 1, higher_is_better=True)

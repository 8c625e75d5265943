"""Scores of predictions against answers, each with its standard error over the items."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ambilm.evaluation.squad import normalize_answer

Answers = Sequence[Sequence[str]]
"""For each item, every answer that counts as right."""
Metric = Callable[[Sequence[Any], Answers], tuple[float, float]]
Array = NDArray[Any]

_RESAMPLES = 500
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters, each of which counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def score(metrics: Mapping[str, Metric], predictions: Sequence[Any], answers: Answers) -> dict[str, float]:
    scores = {}
    for name, metric in metrics.items():
        scores[name], scores[f"{name}_stderr"] = metric(predictions, answers)
    return scores


def score_by_passage(
    metrics: Mapping[str, Metric], predictions: Sequence[Any], answers: Answers, passages: Sequence[str]
) -> dict[str, float]:
    """For means over questions. Those of one passage are not independent, so the error is over passages."""
    scores, ids = score(metrics, predictions, answers), dict[str, int]()
    groups = [ids.setdefault(passage, len(ids)) for passage in passages]
    for name, metric in metrics.items() if len(ids) > 1 else ():
        values = [metric([given], [right])[0] for given, right in zip(predictions, answers, strict=True)]
        excess = np.bincount(groups, np.subtract(values, scores[name]))
        scores[f"{name}_stderr"] = float(np.sqrt(excess @ excess * len(ids) / (len(ids) - 1)) / len(values))
    return scores


def _mean_of(compare: Callable[[str, str], float]) -> Metric:
    """Each item scores against the answer that suits the prediction best."""

    def metric(predictions: Sequence[str], answers: Answers) -> tuple[float, float]:
        pairs = zip(predictions, answers, strict=True)
        values = np.array([max(compare(given, each) for each in right) for given, right in pairs], float)
        return float(values.mean()), float(values.std() / np.sqrt(max(len(values) - 1, 1)))

    return metric


def _resampled(statistic: Callable[[Array, Array], float], dtype: type) -> Metric:
    """For a score that is no mean over items, the error comes from a bootstrap."""

    def metric(predictions: Sequence[Any], answers: Answers) -> tuple[float, float]:
        both: Array = np.array([predictions, [right[0] for right in answers]]).astype(dtype)
        if dtype is str:
            both = np.unique(both, return_inverse=True)[1].reshape(both.shape)
        rng, n = np.random.default_rng(0), len(answers)
        draws = [statistic(*both[:, rng.integers(n, size=n)]) for _ in range(_RESAMPLES)]
        return float(statistic(*both)), float(np.std(draws, ddof=1))

    return metric


def _by_class(given: Array, right: Array) -> tuple[Array, Array, Array]:
    """How often each class is predicted rightly, is predicted, and is the answer."""
    classes = max(given.max(), right.max()) + 1
    hits, said, true = (np.bincount(x, minlength=classes) for x in (given[given == right], given, right))
    return hits.astype(float), said.astype(float), true.astype(float)


def _matthews(given: Array, right: Array) -> float:
    (hits, said, true), n = _by_class(given, right), len(given)
    spread = np.sqrt((n * n - said @ said) * (n * n - true @ true))
    return float((n * hits.sum() - said @ true) / spread) if spread else 0.0


def _macro_f1(given: Array, right: Array) -> float:
    hits, said, true = _by_class(given, right)
    seen = said + true > 0
    return float(np.mean(2 * hits[seen] / (said + true)[seen]))


def _pearson(given: Array, right: Array) -> float:
    """A constant has no correlation, and scores 0."""
    return float(np.corrcoef(given, right)[0, 1]) if np.ptp(given) and np.ptp(right) else 0.0


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - (counts - 1) / 2).take(place)


def _squad_words(text: str) -> list[str]:
    return _WORD.findall(normalize_answer(unicodedata.normalize("NFC", text)))


def _rouge_words(text: str) -> list[str]:
    """Runs of letters, marks and digits of any script, unstemmed."""
    lowered = unicodedata.normalize("NFC", text).lower()
    return _WORD.findall("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in lowered))


def _overlap(given: Sequence[object], right: Sequence[object]) -> float:
    return 2 * (Counter(given) & Counter(right)).total() / max(len(given) + len(right), 1)


def _answer_f1(given: str, right: str) -> float:
    ours, theirs = _squad_words(given), _squad_words(right)
    return 1.0 if ours == theirs else _overlap(ours, theirs)


def _rouge_n(n: int) -> Metric:
    def grams(text: str) -> list[tuple[str, ...]]:
        words = _rouge_words(text)
        return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]

    return _mean_of(lambda given, right: _overlap(grams(given), grams(right)))


def _rouge_l(given: str, right: str) -> float:
    ours, theirs = _rouge_words(given), np.array(_rouge_words(right), str)
    common = np.zeros(len(theirs) + 1, np.int64)  # the longest subsequence shared with each prefix of theirs
    for word in ours:
        common[1:] = np.maximum.accumulate(np.where(theirs == word, common[:-1] + 1, common[1:]))
    return 2 * int(common[-1]) / max(len(ours) + len(theirs), 1)


accuracy = _mean_of(lambda given, right: given == right)
matthews = _resampled(_matthews, str)
macro_f1 = _resampled(_macro_f1, str)
binary_f1 = _resampled(lambda given, right: 2 * (given @ right) / max(given.sum() + right.sum(), 1), int)
pearson = _resampled(_pearson, float)
spearman = _resampled(lambda given, right: _pearson(_ranks(given), _ranks(right)), float)
rmse = _resampled(lambda given, right: np.sqrt(np.square(given - right).mean()), float)
answer_match = _mean_of(lambda given, right: _squad_words(given) == _squad_words(right))
answer_f1 = _mean_of(_answer_f1)
text_match = _mean_of(lambda given, right: given.split() == right.split())
rouge_1, rouge_2, rouge_l = _rouge_n(1), _rouge_n(2), _mean_of(_rouge_l)

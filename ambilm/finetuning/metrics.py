"""The metrics of fine-tuning. Each gives a score for every item, and its value and error come from those."""

import operator
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ambilm.evaluation.benchmarks.squad import normalize_answer
from ambilm.evaluation.results import Metric
from ambilm.finetuning.entities import entities
from ambilm.stats import influence
from ambilm.stats.items import Array, ItemScores

Answers = Sequence[Sequence[str]]
"""For each item, every answer that counts as right."""
Groups = Sequence[int] | None
"""[items]: numbers the sets of items that are not independent."""

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters, each of which counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


class TaskMetric(ABC):
    """A way to score predictions against answers."""

    higher_is_better: bool

    @abstractmethod
    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores: ...

    def measure(self, predictions: Sequence[Any], answers: Answers, groups: Groups = None) -> Metric:
        """Return the metric, with its standard error over `groups` if there are any, and else over items."""
        items = self.item_scores(predictions, answers)
        places = np.arange(len(items.counts))
        clusters = np.array(groups) if groups else places
        totals, counts = np.bincount(clusters, items.totals[0]), np.bincount(clusters)
        mean = Metric.mean(totals, counts, higher_is_better=self.higher_is_better)
        # The mean of pseudo-values is off in its last bits, which must not break a tie between two trials.
        value = round(mean.value, 12) + 0.0 if items.pseudo else mean.value
        items = replace(items, ids=places, clusters=clusters)
        return replace(mean, value=value, stderr=mean.stderr or 0.0, item_scores=items)


@dataclass(frozen=True)
class MeanMetric(TaskMetric):
    """The mean over items of `compare(prediction, answer)`, for the answer that suits the prediction best."""

    compare: Callable[[Any, str], float]
    higher_is_better: bool

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        pairs = zip(predictions, answers, strict=True)
        return ItemScores.of([max(self.compare(given, each) for each in right) for given, right in pairs])


@dataclass(frozen=True)
class SpanMetric(TaskMetric):
    """Over all sentences together: the entities that are exactly right, as a share of a weighted mean of the
    predicted and the true ones. A prediction and its answers are each a tag for every word."""

    of_predicted: float
    """1 for precision, 0 for recall, and a half for F1."""
    higher_is_better: bool = True

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        """Return pseudo-values, since what a sentence counts for depends on the model."""
        pairs = ((set(entities(a)), set(entities(b))) for a, b in zip(predictions, answers, strict=True))
        hits, said, true = np.array([(len(a & b), len(a), len(b)) for a, b in pairs]).T
        counts = self.of_predicted * said + (1 - self.of_predicted) * true
        value = hits.sum() / (counts.sum() or 1)
        return ItemScores.linearised(value, (hits - value * counts) / (counts.mean() or 1))


@dataclass(frozen=True)
class WholeSetMetric(TaskMetric):
    """A statistic of all the items together that is no mean over them, such as F1 or a correlation."""

    pseudo_values: Callable[[Array, Array], ItemScores]
    """A function of `stats.influence`, from the predictions [items] and the answers [items]."""
    higher_is_better: bool

    def item_scores(self, predictions: Sequence[Any], answers: Answers) -> ItemScores:
        return self.pseudo_values(np.array(predictions), np.array([right[0] for right in answers]))


Metrics = Mapping[str, TaskMetric]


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
matthews = WholeSetMetric(influence.matthews, higher_is_better=True)
macro_f1 = WholeSetMetric(influence.macro_f1, higher_is_better=True)
binary_f1 = WholeSetMetric(influence.binary_f1, higher_is_better=True)
pearson = WholeSetMetric(influence.pearson, higher_is_better=True)
spearman = WholeSetMetric(influence.spearman, higher_is_better=True)
rmse = WholeSetMetric(influence.rmse, higher_is_better=False)
answer_match = MeanMetric(lambda a, b: _squad_words(a) == _squad_words(b), higher_is_better=True)
answer_f1 = MeanMetric(_answer_f1, higher_is_better=True)
text_match = MeanMetric(lambda a, b: a.split() == b.split(), higher_is_better=True)
rouge_1 = MeanMetric(partial(_rouge_n, 1), higher_is_better=True)
rouge_2 = MeanMetric(partial(_rouge_n, 2), higher_is_better=True)
rouge_l = MeanMetric(_rouge_l, higher_is_better=True)
span_f1, span_precision, span_recall = SpanMetric(0.5), SpanMetric(1.0), SpanMetric(0.0)
reciprocal_rank = MeanMetric(lambda rank, _: 1 / rank, higher_is_better=True)
ranked_first = MeanMetric(lambda rank, _: rank == 1, higher_is_better=True)

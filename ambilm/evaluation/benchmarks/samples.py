"""Item scores from the samples that lm-eval logs: one for each question of a task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from lm_eval.api import metrics

from ambilm.evaluation.benchmarks.examples import question_in
from ambilm.evaluation.benchmarks.questions import passage_of, question_clusters
from ambilm.evaluation.item_ids import content_ids
from ambilm.stats.items import ItemScores

Aggregate = Callable[[list[Any]], float]
"""How a task makes a metric of its questions' values."""

_OF_ANSWERS = {"f1", "mcc"}  # accuracies in all but their values, which are not just 0 and 1
_MOST_PAIRS = 100


def item_scores_of(
    task: Any, samples: Sequence[Mapping[str, Any]], name: str, unigram_values: list[Any] | None = None
) -> ItemScores | None:
    """For the metric `name`. None if it cannot be taken apart by item, as a median or BLEU cannot.

    `unigram_values` are those that the baseline gets for each question, if it answers them.
    """
    samples = [sample for sample in samples if name in sample["metrics"]]
    aggregate = task.aggregation().get(name, metrics.mean)
    scores = _take_apart([sample[name] for sample in samples], aggregate)
    if scores is None:
        return None
    baseline = _take_apart(unigram_values, aggregate) if unigram_values else None
    if baseline:
        scores = scores.with_baseline(baseline.totals[0])
    ids = content_ids((sample["doc_hash"], sample["target_hash"]) for sample in samples)
    rows = [sample["doc"] for sample in samples]
    passages = [passage_of(row.get) for row in rows]
    clusters = question_clusters(ids, passages, (question_in(task, row) for row in rows))
    return replace(scores, ids=ids, clusters=clusters, accuracy=scores.accuracy or name in _OF_ANSWERS)


def _take_apart(values: list[Any], aggregate: Aggregate) -> ItemScores | None:
    if aggregate is metrics.perplexity:
        return replace(ItemScores.of(-np.array(values)), exponential=True, accuracy=False)
    if aggregate in (metrics.weighted_perplexity, metrics.bits_per_byte):
        likelihoods, sizes = np.array(values).T
        exponential = aggregate is metrics.weighted_perplexity
        losses = -likelihoods if exponential else -likelihoods / math.log(2)
        return replace(ItemScores.of(losses, sizes), exponential=exponential, accuracy=False)
    if aggregate is metrics.brier_score:
        return ItemScores.of([aggregate([value]) for value in values])
    if aggregate is metrics.nanmean:
        return ItemScores.of(np.nan_to_num(values), ~np.isnan(values))
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        # A task may bring its own function for the mean. The caller checks that the value is met.
        return None if aggregate is metrics.median else ItemScores.of(values)
    if len(values) > 1 and all(map(_is_pair_of_classes, values)) and len(set(values)) <= _MOST_PAIRS:
        # As for F1 and Matthews' correlation. Leaving out any one of the equal pairs has the same effect.
        places = {pair: index for index, pair in enumerate(values)}
        without = {pair: aggregate(values[:index] + values[index + 1 :]) for pair, index in places.items()}
        left_out = np.array([without[pair] for pair in values])
        return replace(ItemScores.jackknifed(aggregate(values), left_out), accuracy=True)
    return None


def _is_pair_of_classes(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, int | np.integer | np.bool_) for each in value)

"""Item scores from the samples that lm-eval logs: one for each question of a task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from lm_eval.api import metrics

from ambilm.evaluation.benchmarks.questions import passage_clusters, passage_of
from ambilm.evaluation.item_ids import content_ids
from ambilm.stats.items import ItemScores

Aggregate = Callable[[list[Any]], float]
"""How a task makes a metric of its questions' values."""

_OF_ANSWERS = {"f1", "mcc"}  # accuracies in all but their values, which are not just 0 and 1
_MOST_PAIRS = 100


def item_scores_of(
    samples: Sequence[Mapping[str, Any]], name: str, aggregate: Aggregate
) -> ItemScores | None:
    """For the metric `name`. None if it cannot be taken apart by item, as a median or BLEU cannot."""
    samples = [sample for sample in samples if name in sample["metrics"]]
    if not (scores := _take_apart([sample[name] for sample in samples], aggregate)):
        return None
    return replace(
        scores,
        ids=content_ids((sample["doc_hash"], sample["target_hash"]) for sample in samples),
        clusters=passage_clusters([passage_of(sample["doc"].get) for sample in samples]),
        accuracy=scores.accuracy or name in _OF_ANSWERS,
    )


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

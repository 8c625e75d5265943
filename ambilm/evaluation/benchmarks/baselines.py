"""What a model that ignores the context scores on one of lm-eval's tasks, from the samples that it logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from lm_eval.api import metrics
from lm_eval.api.task import ConfigurableTask

from ambilm.evaluation.unigram import Unigram
from ambilm.records.result import BaselineName

Sample = Mapping[str, Any]

_ACCURACIES = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info", "em", "f1"}
_OF_LOSSES = (metrics.perplexity, metrics.weighted_perplexity, metrics.bits_per_byte)
_UNLIKELY = -1e4  # a log-likelihood


def baseline_of_task(
    task: Any, samples: Sequence[Sample], name: str, unigram: Callable[[], Unigram]
) -> tuple[float, BaselineName] | None:
    """Chance for an accuracy over options, and the unigram's score for a perplexity. Else None."""
    samples = [sample for sample in samples if name in sample["metrics"]]
    aggregate = task.aggregation().get(name, metrics.mean)
    is_accuracy = task.OUTPUT_TYPE == "multiple_choice" and name in _ACCURACIES and aggregate is metrics.mean
    values = unigram_values(task, samples, name, unigram)
    if not (is_accuracy or values):
        return None
    try:
        value = aggregate(values) if values else fmean(_chance(task, sample, name) for sample in samples)
    except Exception:  # whatever a task's own code raises on made-up answers must not cost the score
        return None
    return (value, unigram().name if values else "chance") if math.isfinite(value) else None


def unigram_values(
    task: Any, samples: Sequence[Sample], name: str, unigram: Callable[[], Unigram]
) -> list[Any] | None:
    """Return the unigram's value for each question, if the metric `name` is a perplexity or the like."""
    aggregate = task.aggregation().get(name, metrics.mean)
    if task.OUTPUT_TYPE not in ("loglikelihood", "loglikelihood_rolling") or aggregate not in _OF_LOSSES:
        return None
    model = unigram()
    try:
        return [_by_unigram(task, sample, model)[name] for sample in samples if name in sample["metrics"]]
    except Exception:  # as above
        return None


def _chance(task: Any, sample: Sample, name: str) -> float:
    """The mean score of a question's options."""
    requests = len(sample["arguments"])
    # For mutual information, lm-eval asks about each option once more, without the context.
    options = requests // 2 if "acc_mutual_info" in sample["metrics"] else requests
    own_rule = task.config.process_results or type(task) is not ConfigurableTask
    if not (own_rule or task.multiple_target):
        return 1 / options
    # Several options may be right, as in ReCoRD, so let the task judge a model that picks each in turn.
    picks = ([(0.0 if i == pick else _UNLIKELY, False) for i in range(requests)] for pick in range(options))
    return fmean(task.process_results(sample["doc"], answers)[name] for answers in picks)


def _by_unigram(task: Any, sample: Sample, unigram: Unigram) -> Any:
    """The task's values for one question, by metric, if the unigram model answers its requests."""
    answers: list[object]
    if task.OUTPUT_TYPE == "loglikelihood":
        answers = [(-unigram.continuation_loss(*pair), False) for pair in sample["arguments"]]
    else:
        answers = [-unigram.continuation_loss("", arguments[0]) for arguments in sample["arguments"]]
    return task.process_results(sample["doc"], answers)

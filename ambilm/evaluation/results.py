"""What an evaluation measures: its metrics, each with an error, a direction and a baseline."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from ambilm.errors import UserError
from ambilm.records.item_store import ItemStore
from ambilm.records.result import Baseline, BaselineName, StoredMetric, Told, is_accuracy
from ambilm.stats.items import Array, ItemScores
from ambilm.stats.samples import cluster_of_items


@dataclass(frozen=True)
class Metric:
    """One measured number, with its standard error and the direction in which it improves."""

    value: float
    stderr: float | None = None
    _: KW_ONLY
    higher_is_better: bool | None
    """None is only for a metric of lm-eval's that does not say. A report refuses to rank by it."""
    log_scale: bool = False
    """Whether it is the exponential of a loss, as a perplexity is. A report then fits its logarithm."""
    baseline: float | None = None
    """The value that a model which ignores the context gets on the same items."""
    baseline_name: BaselineName = "chance"
    """How that model answers: by the tokens' frequencies, at random, or with one constant label."""
    item_scores: ItemScores | None = field(default=None, compare=False, repr=False)
    """Each item's score, if the value was made of those."""

    def __post_init__(self) -> None:
        number = isinstance(self.baseline, int | float | np.number) and math.isfinite(self.baseline)
        if not (number or self.baseline is None):
            raise UserError(f"A metric's baseline must be one finite number, not {self.baseline!r:.40}.")
        if self.baseline_name not in (names := get_args(BaselineName)):
            raise UserError(
                f"baseline_name is '{self.baseline_name}', but must be one of {', '.join(names)}."
            )

    @classmethod
    def mean(
        cls,
        values: ArrayLike,
        counts: ArrayLike = 1,
        *,
        higher_is_better: bool,
        baseline: float | None = None,
        baseline_name: BaselineName = "chance",
    ) -> Self:
        """The mean of independent `values` [items], with its standard error if there are several.

        With `counts` [items], each value is a sum over that many parts which are not independent, such as a
        document's tokens. The result is then sum(values) / sum(counts), with its standard error over items.
        """
        totals, sizes = np.broadcast_arrays(np.asarray(values, np.float64), np.asarray(counts, np.float64))
        if totals.ndim != 1 or not sizes.sum():
            raise UserError(f"A mean needs one number for each of some items, not the shape {totals.shape}.")
        mean, n = float(totals.sum() / sizes.sum()), len(totals)
        stderr = None
        if n > 1:
            stderr = float(np.sqrt(np.square(totals - mean * sizes).sum() * n / (n - 1)) / sizes.sum())
        return cls(
            mean,
            stderr,
            higher_is_better=higher_is_better,
            baseline=baseline,
            baseline_name=baseline_name,
            item_scores=ItemScores.of(totals, sizes),
        )


def identified(metric: Metric, ids: Array, clusters: Array | None = None) -> Metric:
    """The metric, with the identity and the cluster of each of its items."""
    scores = metric.item_scores and replace(metric.item_scores, ids=ids, clusters=clusters)
    return replace(metric, item_scores=scores)


def with_baseline_items(metric: Metric, totals: ArrayLike) -> Metric:
    """Return the metric with its baseline's score on each item, so that a test can pair the two."""
    return replace(metric, item_scores=metric.item_scores and metric.item_scores.with_baseline(totals))


def with_copies_as_one(metric: Metric) -> Metric:
    """Return the metric with a standard error in which copies, and the items of a cluster, are one sample."""
    items = metric.item_scores
    if metric.stderr is None or items is None or items.ids is None or not items.adds_up_to(metric.value):
        return metric
    shares = np.bincount(cluster_of_items(items), items.shares().mean(0))
    n = len(shares)
    if n == len(items.ids):
        return metric
    return replace(metric, stderr=float(np.sqrt(np.square(shares).sum() * n / (n - 1))) if n > 1 else None)


def with_baseline(metric: Metric, baseline: tuple[float, BaselineName] | None) -> Metric:
    return replace(metric, baseline=baseline[0], baseline_name=baseline[1]) if baseline else metric


def perplexity_of(loss: Metric) -> Metric:
    """The exponential of a mean loss, with its standard error by the delta method."""
    value = math.exp(loss.value)
    stderr = None if loss.stderr is None else value * loss.stderr
    scores = loss.item_scores and replace(loss.item_scores, exponential=True)
    metric = Metric(value, stderr, higher_is_better=False, log_scale=True, item_scores=scores)
    if loss.baseline is None or loss.baseline > math.log(sys.float_info.max):
        return metric
    return with_baseline(metric, (math.exp(loss.baseline), loss.baseline_name))


@dataclass(frozen=True)
class Scores:
    """What an evaluation's `score` returns."""

    metrics: Mapping[str, Metric]
    """By name. The first is the headline, which a study's report shows by default."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """More keys for the stored result, with JSON values. A count under `items` is printed too."""
    _: KW_ONLY
    stderr_by: str = "item"
    """What the standard errors are taken over, in the singular."""
    kind: str = "none"
    """The kind of likelihood that the metrics rest on, if any. `LikelihoodEvaluation` fills it in."""
    told: tuple[Told, ...] = ()
    """What the model was shown beside the questions. `LikelihoodEvaluation` fills it in."""

    def __post_init__(self) -> None:
        for name, metric in self.metrics.items():
            if not isinstance(metric, Metric):
                raise UserError(
                    f"The metric '{name}' does not say whether higher is better. Give it as "
                    "Metric(value, higher_is_better=...) or Metric.mean(values, higher_is_better=...)."
                )
            if name.endswith("_stderr"):
                raise UserError(f"'{name}' cannot be a metric's name. Give an error as a Metric's `stderr`.")

    @classmethod
    def require(cls, returned: object) -> Self:
        """Check what a user's `score` returned."""
        if not (isinstance(returned, cls) and returned.metrics):
            raise UserError("An evaluation's score() must return Scores({name: Metric, ...}).")
        return returned


def merge_sweep(shares: Sequence[float], metrics: Sequence[Mapping[str, Metric]]) -> dict[str, Metric]:
    """The metrics at the first `r_bidir`, and if there are several, those at each as `r_bidir_R/NAME`."""
    merged = dict(metrics[0])
    if len(shares) > 1:
        for share, values in zip(shares, metrics, strict=True):
            merged |= {f"r_bidir_{share:g}/{name}": value for name, value in values.items()}
    return merged


def as_numbers(metrics: Mapping[str, Metric]) -> dict[str, float]:
    """Return each value under its name, followed by its standard error as `NAME_stderr`."""
    numbers: dict[str, float | None] = {}
    for name, metric in metrics.items():
        numbers |= {name: metric.value, f"{name}_stderr": metric.stderr}
    return {key: float(number) for key, number in numbers.items() if number is not None}


def stored_metrics(metrics: Mapping[str, Metric]) -> tuple[dict[str, StoredMetric], ItemStore]:
    """Split metrics into what a result's header says of them, and their item scores."""
    scores = {}
    for name, metric in metrics.items():
        # A metric whose value was changed after `Metric.mean` made it is no longer that of its items.
        if metric.item_scores and metric.item_scores.adds_up_to(metric.value):
            scores[name] = metric.item_scores
    items = ItemStore.of(scores)
    stored = {}
    for name, metric in metrics.items():
        baseline = None if metric.baseline is None else Baseline(float(metric.baseline), metric.baseline_name)
        stored[name] = StoredMetric(
            value=float(metric.value),
            stderr=None if metric.stderr is None else float(metric.stderr),
            higher_is_better=metric.higher_is_better,
            log_scale=metric.log_scale,
            baseline=baseline,
            is_accuracy=is_accuracy(name, items.index.get(name)),
            has_items=name in scores,
        )
    return stored, items

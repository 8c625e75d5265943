"""What an evaluation measures, and the JSON object that is made of it and stored."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from ambilm.errors import UserError
from ambilm.evaluation.item_scores import KEY, Array, ItemScores, pack
from ambilm.evaluation.provenance import Provenance, Settled
from ambilm.io.progress import say
from ambilm.runs.folder import EVALUATION_FORMAT

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel

Result = dict[str, Any]
"""What `make_result` returns. The first of its `metrics` is the headline."""
BaselineName = Literal["unigram", "chance", "majority"]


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
    """The stored form: each value under its name, followed by its standard error as `NAME_stderr`."""
    numbers: dict[str, float | None] = {}
    for name, metric in metrics.items():
        numbers |= {name: metric.value, f"{name}_stderr": metric.stderr}
    return {key: float(number) for key, number in numbers.items() if number is not None}


def make_result(
    name: str,
    evaluation: str,
    model: "StoredModel",
    config: Settled,
    made: Provenance,
    scores: Scores,
    **more: Any,
) -> Result:
    more |= {"settings": config.settings(), "provenance": asdict(made)}
    if config.in_study:
        more["in_study"] = True
    # A metric whose value was changed after `Metric.mean` made it is no longer that of its items.
    kept = ((key, metric.item_scores, metric.value) for key, metric in scores.metrics.items())
    more[KEY] = pack({key: items for key, items, value in kept if items and items.adds_up_to(value)})
    result = {
        "format": EVALUATION_FORMAT,
        "name": name,
        "evaluation": evaluation,
        "model": model.name,
        "step": model.checkpoint.step if model.checkpoint else None,
        "kind": scores.kind,
        "metrics": as_numbers(scores.metrics),
        "higher_is_better": {key: metric.higher_is_better for key, metric in scores.metrics.items()},
        "log_scale": [key for key, metric in scores.metrics.items() if metric.log_scale],
        "stderr_by": scores.stderr_by,
    }
    baselines = {
        key: {"value": float(metric.baseline), "name": metric.baseline_name}
        for key, metric in scores.metrics.items()
        if metric.baseline is not None
    }
    if baselines or "baselines" not in scores.details:  # an older plugin may use the key for its own ends
        result["baselines"] = baselines
    if taken := scores.details.keys() & (result | more).keys():
        raise UserError(f"ambilm itself stores '{min(taken)}' in a result. Give that detail another name.")
    return result | dict(scores.details) | more


def stored_baseline(result: Mapping[str, Any], metric: str) -> tuple[float, BaselineName] | None:
    """None if the metric has none, the result predates baselines, or a plugin keeps its own under the key."""
    baselines = result.get("baselines")
    match baselines.get(metric) if isinstance(baselines, dict) else None:
        case {"value": int(value) | float(value), "name": name} if name in get_args(BaselineName):
            return value, name
    return None


def baseline_note(result: Mapping[str, Any], metric: str) -> str:
    """What the terminal shows after a score."""
    found = stored_baseline(result, metric)
    return f"  ({found[1]} baseline {found[0]:.4f})" if found else ""


def check_replaces(name: str, made: Provenance, config: Settled, model: "StoredModel") -> None:
    """Before the work: refuse to put a result with other settings in the place of one of a study's."""
    old = model.checkpoint and model.run and model.run.evaluation(name, model.checkpoint.step)
    protected = old and old.get("in_study") and not config.in_study
    if old and protected and (change := Provenance.stored(old, config).other_settings(made)):
        raise UserError(f"A study keeps its result '{name}' in this run, with {change}. Give another --name.")


def store_result(result: Result, config: Settled, model: "StoredModel") -> None:
    """Keep a result in the run that `model` belongs to, if any, and in MLflow. A failure only warns.

    It overwrites only a repeat of itself. Any other result of that name is moved aside.
    """
    from ambilm.runs.tracking import mirror_once

    if not (model.checkpoint and (run := model.run)):
        return
    name, step = result["name"], model.checkpoint.step
    try:
        old = run.evaluation(name, step) or {}
        change = Provenance.stored(old, config).difference(Provenance.stored(result, config))
        if old and "provenance" not in old:
            change = change or "a release that kept no provenance"
        if change:
            kept = run.retire_result(name, step)
            say(f"warning: the earlier result '{name}' was made with {change}. It is now {kept}")
        elif old.get("in_study"):
            result["in_study"] = True
        file = run.record_evaluation(name, step, result)
    except OSError as error:
        say(f"warning: cannot store the result in {run.path} ({error.strerror}), so keep this output.")
        return
    say(f"Stored in {file}")
    mirror_once(run)

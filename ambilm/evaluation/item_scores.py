"""Each item's score behind a metric, and its compact form in a result. Two models are compared on these.

Every metric takes one form, sum(totals) / sum(counts), or the exponential of that. A statistic that is no
such ratio is stored by its pseudo-values: numbers whose mean is the statistic, and which vary from item to
item as much as each item moves it.
"""

import base64
import dataclasses
import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ambilm.errors import UserError

Array = NDArray[Any]
KEY = "packed_scores"
"""Where a result keeps them."""

_ARRAYS = ("totals", "counts", "ids", "clusters")


@dataclass(frozen=True, eq=False)
class ItemScores:
    totals: Array
    """[repeats, items]. There is one repeat, but for fine-tuning, which has one for each of its seeds."""
    counts: Array
    """[items]: how many parts, such as tokens, each total is a sum over."""
    ids: Array | None = None
    """[items]: from `content_ids`. Every stored score has them."""
    clusters: Array | None = None
    """[items]: equal for items that are not independent, such as one passage's questions. None if all are."""
    exponential: bool = False
    """Whether the metric is the exponential of the ratio, as a perplexity is."""
    accuracy: bool = False
    """Whether it judges answers and not likelihoods, so that it compares however the answers were found."""
    pseudo: bool = False
    """Whether the totals are pseudo-values. The mean of only some is then just near the metric on those."""

    @classmethod
    def of(cls, totals: ArrayLike, counts: ArrayLike = 1) -> Self:
        """From `totals` [items]. It is an accuracy if each total is a number of hits among its count."""
        totals, counts = map(
            np.array, np.broadcast_arrays(np.asarray(totals, float), np.asarray(counts, float))
        )
        hits = (totals == totals.round()) & (totals >= 0) & (totals <= counts)
        return cls(totals[None], counts, accuracy=bool(hits.all()))

    @classmethod
    def linearised(cls, value: float, influence: Array) -> Self:
        """The pseudo-values of a statistic that is no ratio of sums.

        `influence` [items] is how far each item pulls it, times the number of items. For a mean, that would
        be the item's distance from it.
        """
        return cls((value + influence - influence.mean())[None], np.ones(len(influence)), pseudo=True)

    @classmethod
    def jackknifed(cls, value: float, left_out: Array) -> Self:
        """The same, from the statistic's value with each item `left_out` [items]."""
        return cls.linearised(value, (1 - len(left_out)) * (left_out - value))

    @property
    def values(self) -> Array:
        """[repeats]: the metric."""
        ratios: Array = self.totals.sum(1) / self.counts.sum()
        return np.exp(ratios) if self.exponential else ratios

    def shares(self) -> Array:
        """[repeats, items]: each item's part in the metric's sampling error, by the delta method.

        A row adds up to 0, and the sum of its squares is the metric's variance over samples of items.
        """
        size = self.counts.sum()
        shares: Array = (self.totals - self.totals.sum(1, keepdims=True) / size * self.counts) / size
        return shares * self.values[:, None] if self.exponential else shares

    def adds_up_to(self, value: float) -> bool:
        return math.isfinite(value) and math.isclose(self.values.mean(), value, rel_tol=1e-6, abs_tol=1e-9)


def mean_of_tasks(tasks: Sequence[ItemScores], weights: Sequence[float]) -> ItemScores:
    """The weighted mean of several tasks' metrics, on all their items together."""
    parts = [(weight / sum(weights), task) for weight, task in zip(weights, tasks, strict=True)]
    shares = np.concatenate([weight * task.shares()[0] for weight, task in parts])
    mean = ItemScores.linearised(sum(weight * task.values[0] for weight, task in parts), shares * len(shares))
    # By content, so a question that two tasks share is one cluster.
    clusters = np.hstack([np.asarray(task.ids if task.clusters is None else task.clusters) for task in tasks])
    ids = np.hstack([np.asarray(task.ids) for task in tasks])
    return dataclasses.replace(mean, ids=ids, clusters=clusters, accuracy=all(t.accuracy for t in tasks))


def content_ids(contents: Iterable[object]) -> Array:
    """[items]: 32 bits that are equal for equal contents, on any machine."""
    digests = (hashlib.blake2b(json.dumps(_plain(each)).encode(), digest_size=4) for each in contents)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4")


def _plain(value: object) -> object:
    """Any value as JSON that depends on neither a memory address nor the order of a set."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":  # tokens, which JSON would spell slowly
        return hashlib.blake2b(value.astype("<i8").tobytes()).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    if isinstance(value, set | frozenset):
        return sorted(content_ids(value).tolist())
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text


def pack(scores: Mapping[str, ItemScores]) -> dict[str, Any]:
    """By metric, as JSON. An array is one string, which is quick to parse, and metrics share equal arrays."""
    arrays: dict[str, int] = {}
    metrics = {}
    for name, each in scores.items():
        present = {key: array for key in _ARRAYS if (array := getattr(each, key)) is not None}
        places = {key: arrays.setdefault(_encode(array), len(arrays)) for key, array in present.items()}
        metrics[name] = places | {
            "exponential": each.exponential,
            "accuracy": each.accuracy,
            "pseudo": each.pseudo,
        }
    return {"metrics": metrics, "arrays": list(arrays)}


def unpack(result: Mapping[str, Any], metric: str) -> ItemScores | None:
    """The item scores of a result's metric, or None if it was stored without any."""
    try:
        if KEY not in result or (entry := result[KEY]["metrics"].get(metric)) is None:
            return None
        arrays = {key: _decode(result[KEY]["arrays"][entry[key]]) for key in _ARRAYS if key in entry}
        counts = arrays["counts"].astype(float)
        totals = arrays["totals"].astype(float).reshape(-1, len(counts))
        flags = entry["exponential"], entry["accuracy"], entry.get("pseudo", False)
        scores = ItemScores(totals, counts, arrays["ids"], arrays.get("clusters"), *flags)
        if scores.adds_up_to(result["metrics"][metric]):
            return scores
        problem = "they do not add up to it"
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        problem = f"{type(error).__name__}: {error}"
    raise UserError(
        f"The item scores of {metric} in '{result['name']}' are damaged ({problem}). Evaluate again."
    )


def _encode(array: Array) -> str:
    """`DTYPE:BASE64` of the compressed bytes, in the smallest type that loses nothing."""
    whole = (array == array.round()).all() and array.min() >= 0 and array.max() < 2**32
    dtype = np.dtype(np.min_scalar_type(int(array.max())) if whole else float).newbyteorder("<")
    return f"{dtype.str}:{base64.b64encode(zlib.compress(array.astype(dtype).tobytes())).decode()}"


def _decode(text: str) -> Array:
    dtype, _, data = text.partition(":")
    return np.frombuffer(zlib.decompress(base64.b64decode(data)), dtype)

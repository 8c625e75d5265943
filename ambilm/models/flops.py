"""The matrix FLOPs that training on an example needs, forward and backward.

Work that the model can skip is not counted: attention between slots that do not see one another, logits away
from targets, and the last layer's projection and MLP at slots that no head reads. Nor is recomputation. So
the count is the same in every layout.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ambilm.example import NEVER, UNUSED, Example, Ints, head_of
from ambilm.models.config import ModelSpec
from ambilm.models.heads.base import make_head
from ambilm.models.parameters import layer_parameter_specs

_FLOPS_PER_MULTIPLY_ADD = 6  # two operations, once forward and twice backward
_ROWS_AT_ONCE = 256


@dataclass
class Work:
    """All that the FLOPs of some examples depend on, so that the examples need not be kept."""

    slots: int = 0
    pairs: int = 0
    read: int = 0
    targets: Counter[str] = field(default_factory=Counter)
    """By head."""
    window: int | None = None
    """The model's, if it has one."""
    near_pairs: int = 0
    """Those of `pairs` that lie within it."""

    def add(self, example: Example) -> Self:
        self.slots += len(example)
        self.pairs += visible_pairs(example)
        self.near_pairs += near_pairs(example, self.window) if self.window else 0
        self.read += len(slots_read(example))
        for term, targets in example.targets.items():
            self.targets[head_of(term)] += len(targets)
        return self


def training_flops(spec: ModelSpec, example: Example | Work) -> int:
    config = spec.config
    work = example if isinstance(example, Work) else Work(window=config.window).add(example)
    assert work.window == config.window, "the work was counted for another model"
    layer = layer_parameter_specs(config)
    sizes = {n: math.prod(p.shape) for n, p in layer.items() if "linear_" in n and n.endswith("weight")}
    qkv = sizes.pop("self_attention.linear_qkv.weight")
    after_attention = sum(sizes.values())  # the output projection and the MLP
    per_pair = (
        3 if config.positions == "relative" else 2
    ) * config.attention_width  # scores, distances, values
    pairs = sum(work.near_pairs if config.window_of(layer) else work.pairs for layer in range(config.layers))
    multiply_adds = config.layers * qkv * work.slots + per_pair * pairs
    multiply_adds += after_attention * ((config.layers - 1) * work.slots + work.read)
    for head, count in work.targets.items():
        multiply_adds += count * make_head(spec.heads[head]).multiply_adds(spec)
    return _FLOPS_PER_MULTIPLY_ADD * multiply_adds


def visible_pairs(example: Example) -> int:
    """How many (query, key) pairs attend: `example.visible().sum()`, without building that matrix."""
    base = example.document * 4 * NEVER  # puts each document's ranks in a range of their own
    keys = np.sort(base + example.reveal)
    seen_or_earlier = np.searchsorted(keys, base + example.horizon, "right").sum()
    lengths = np.bincount(example.document)
    of_earlier_documents = (lengths * (lengths.cumsum() - lengths)).sum()
    return int(seen_or_earlier - of_earlier_documents)


def near_pairs(example: Example, window: int) -> int:
    """How many of the `visible_pairs` are at most `window` positions apart."""
    base = example.document * 4 * NEVER
    order = np.argsort(base + example.positions, kind="stable")
    at, reveal, horizon = (
        (base + each)[order] for each in (example.positions, example.reveal, example.horizon)
    )
    first, stop = at.searchsorted(at - window), at.searchsorted(at + window, "right")
    if (np.diff(reveal) >= 0).all():  # as under causal, prefix and bidirectional attention
        return int((np.minimum(stop, reveal.searchsorted(horizon, "right")) - first).clip(min=0).sum())
    count = 0
    for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(at), _ROWS_AT_ONCE)):
        keys = np.arange(first[rows][0], stop[rows][-1])
        near = (keys >= first[rows, None]) & (keys < stop[rows, None])
        count += int(np.count_nonzero(near & (reveal[keys] <= horizon[rows, None])))
    return count


def slots_read(example: Example) -> Ints:
    """The slots that any target reads, in order."""
    read = np.zeros(len(example), bool)
    for targets in example.targets.values():
        read[targets.at[targets.at != UNUSED]] = True
    return np.flatnonzero(read)

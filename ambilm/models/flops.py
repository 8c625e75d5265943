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


@dataclass
class Work:
    """All that the FLOPs of some examples depend on, so that the examples need not be kept."""

    slots: int = 0
    pairs: int = 0
    read: int = 0
    targets: Counter[str] = field(default_factory=Counter)
    """By head."""

    def add(self, example: Example) -> Self:
        self.slots += len(example)
        self.pairs += visible_pairs(example)
        self.read += len(slots_read(example))
        for term, targets in example.targets.items():
            self.targets[head_of(term)] += len(targets)
        return self


def training_flops(spec: ModelSpec, example: Example | Work) -> int:
    work = example if isinstance(example, Work) else Work().add(example)
    config = spec.config
    layer = layer_parameter_specs(config)
    sizes = {n: math.prod(p.shape) for n, p in layer.items() if "linear_" in n and n.endswith("weight")}
    qkv = sizes.pop("self_attention.linear_qkv.weight")
    after_attention = sum(sizes.values())  # the output projection and the MLP
    per_pair = (3 if config.positions == "relative" else 2) * config.width  # scores, distances, values
    multiply_adds = config.layers * (qkv * work.slots + per_pair * work.pairs)
    multiply_adds += after_attention * ((config.layers - 1) * work.slots + work.read)
    for head, count in work.targets.items():
        multiply_adds += count * make_head(spec.heads[head]).multiply_adds(spec)
    return _FLOPS_PER_MULTIPLY_ADD * multiply_adds


def visible_pairs(example: Example) -> int:
    """How many (query, key) pairs attend: `example.visible().sum()`, without building that matrix."""
    base = example.document * 4 * NEVER  # puts each document's ranks in a range of their own
    keys = np.sort(base + example.reveal)
    seen = np.searchsorted(keys, base + example.horizon, "right") - np.searchsorted(keys, base - NEVER)
    return int(seen.sum())


def slots_read(example: Example) -> Ints:
    """The slots that any target reads, in order."""
    read = np.zeros(len(example), bool)
    for targets in example.targets.values():
        read[targets.at[targets.at != UNUSED]] = True
    return np.flatnonzero(read)

"""The matrix FLOPs that training on an example needs, forward and backward.

Work that the model can skip is not counted: attention between slots that do not see one another, logits away
from targets, and the last layer's projection and MLP at slots that no head reads. Nor is recomputation. So
the count is the same in every layout.
"""

import math

import numpy as np

from ambilm.example import NEVER, UNUSED, Example, Ints, head_of
from ambilm.models.config import ModelSpec
from ambilm.models.parameters import ParameterSpec, head_parameter_specs, layer_parameter_specs

_PER_PRODUCT = 6  # a multiply and an add, once forward and twice backward


def training_flops(spec: ModelSpec, example: Example, pairs: int | None = None) -> int:
    """`pairs` is `visible_pairs(example)`, for a caller that asks about one example many times."""
    config = spec.config
    layer = layer_parameter_specs(config)
    before = math.prod(layer["self_attention.linear_qkv.weight"].shape)
    after = _matrix_size({name: entry for name, entry in layer.items() if "linear_" in name}) - before
    per_pair = (3 if config.positions == "relative" else 2) * config.width
    products = config.layers * (before * len(example) + per_pair * (pairs or visible_pairs(example)))
    products += after * ((config.layers - 1) * len(example) + len(slots_read(example)))
    for term, targets in example.targets.items():
        head = spec.heads[head_of(term)]
        entries = {
            name: entry for name, entry in head_parameter_specs(head, spec).items() if "offsets" not in name
        }
        words = spec.output_size * config.width if head.kind in ("token", "boundary") else 0
        products += len(targets) * (_matrix_size(entries) + words)
    return _PER_PRODUCT * products


def visible_pairs(example: Example) -> int:
    """`example.visible().sum()`, without the square."""
    base = example.document * 4 * NEVER
    keys = np.sort(base + example.reveal)
    seen = np.searchsorted(keys, base + example.horizon, "right") - np.searchsorted(keys, base - NEVER)
    return int(seen.sum())


def slots_read(example: Example) -> Ints:
    """The slots that any target reads, in order."""
    read = np.zeros(len(example), bool)
    for targets in example.targets.values():
        read[targets.at[targets.at != UNUSED]] = True
    return np.flatnonzero(read)


def _matrix_size(entries: dict[str, ParameterSpec]) -> int:
    return sum(math.prod(entry.shape) for entry in entries.values() if len(entry.shape) == 2)

"""Where a span starts, as judged from its last slot. Under causal attention no earlier one has read it."""

import math
from typing import Any

from ambilm.example import UNUSED
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpec, ParameterSpecs, linear_specs

SPAN_START = "span_start"
_KEY_WIDTH = 64


@HEADS.register(SPAN_START)
class SpanStart(Head):
    """A target reads the span's last slot and then those before it, nearest first, up to `classes` in all.

    Each is scored by how well it matches the last slot, and by the length that it would give the span.
    """

    slots = None

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        width = spec.config.width
        key = {"key.weight": ParameterSpec((_KEY_WIDTH, width), linear=True)}
        return key | linear_specs("query", width, _KEY_WIDTH) | linear_specs("length", width, self.classes)

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        return {
            "key": nn.Linear(config.width, _KEY_WIDTH, bias=False),
            "query": nn.Linear(config.width, _KEY_WIDTH),
            "length": nn.Linear(config.width, self.classes),
            "dropout": nn.Dropout(config.dropout),
        }

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        states = layers["dropout"](states)
        last = states.index_select(0, targets.at[:, 0])  # [targets, width]
        keys = layers["key"](states)[targets.at].float()  # [targets, slots read, key width]
        matches = (keys * layers["query"](last)[:, None]).sum(2) / math.sqrt(_KEY_WIDTH)
        lengths = layers["length"](last)[:, : targets.at.shape[1]]
        return (matches + lengths).masked_fill(targets.at == UNUSED, -math.inf)

    def label_range(self, vocab_size: int, slots_read: int) -> int:
        return slots_read

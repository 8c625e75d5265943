"""A choice among the slots that a target reads, such as each option's last slot, or an answer's start."""

import math
from typing import Any

from ambilm.example import UNUSED
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpec, ParameterSpecs


@HEADS.register("pointer")
class Pointer(Head):
    slots = None

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        return {"output.weight": ParameterSpec((1, spec.config.width), linear=True)}

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        return {"output": nn.Linear(config.width, 1, bias=False), "dropout": nn.Dropout(config.dropout)}

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        scores = layers["output"](layers["dropout"](states))[:, 0].float()  # [slots]
        return scores[targets.at].masked_fill(targets.at == UNUSED, -math.inf)  # [targets, slots read]

    def label_range(self, vocab_size: int, slots_read: int) -> int:
        return slots_read

"""SpanBERT's head: a token, predicted from the slots on either side of its span and its offset in it."""

from typing import Any, ClassVar

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import BOUNDARY_OFFSETS, HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpec, ParameterSpecs, output_bias_specs, transform_specs

_OFFSET_WIDTH = 200


@HEADS.register("boundary")
class Boundary(Head):
    pretraining: ClassVar = {"boundary": 1}
    slots = 2
    predicts_tokens = True

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        config = spec.config
        offsets = {"offsets.weight": ParameterSpec((BOUNDARY_OFFSETS, _OFFSET_WIDTH))}
        first = transform_specs("first", 2 * config.width + _OFFSET_WIDTH, config)
        return offsets | first | transform_specs("second", config.width, config) | output_bias_specs(spec)

    def multiply_adds(self, spec: ModelSpec) -> int:
        return super().multiply_adds(spec) - BOUNDARY_OFFSETS * _OFFSET_WIDTH  # a lookup multiplies nothing

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        from ambilm.models.heads.module import Transform

        return {
            "offsets": nn.Embedding(BOUNDARY_OFFSETS, _OFFSET_WIDTH),
            "first": Transform(config, 2 * config.width + _OFFSET_WIDTH),
            "second": Transform(config, config.width),
        }

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        import torch

        left, right = states.index_select(0, targets.at[:, 0]), states.index_select(0, targets.at[:, -1])
        joined = torch.cat([left, right, layers["offsets"](targets.offset)], 1)  # [targets, 2 × width + 200]
        return layers["second"](layers["first"](joined))

"""The head of language modelling: a token, predicted from one slot."""

from typing import Any, ClassVar

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpecs, output_bias_specs, transform_specs


@HEADS.register("token")
class Token(Head):
    pretraining: ClassVar = {"token": 1}
    predicts_tokens = True

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        config = spec.config
        specs = transform_specs("transform", config.width, config) if config.head_transform else {}
        return specs | output_bias_specs(spec) if config.output_bias else specs

    def layers(self, config: ModelConfig) -> Layers:
        from ambilm.models.heads.module import Transform

        return {"transform": Transform(config, config.width)} if config.head_transform else {}

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        read = states.index_select(0, targets.at[:, 0])  # [targets, width]
        return layers["transform"](read) if layers else read

"""A linear layer on a slot's hidden state, as in transformers' token classifiers."""

from typing import Any

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpecs, linear_specs, transform_specs

TAG = "tag"
"""The name of this kind of head, and of the one such head that a tagger has."""


def has_transform(config: ModelConfig) -> bool:
    """ModernBERT's token classifier, unlike the other families', keeps the dense layer of its LM head."""
    return config.head_transform and config.activation == "geglu"


@HEADS.register(TAG)
class Tag(Head):
    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        config = spec.config
        transform = transform_specs("transform", config.width, config) if has_transform(config) else {}
        return transform | linear_specs("output", config.width, self.classes)

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        from ambilm.models.heads.module import Transform

        return {
            "transform": Transform(config, config.width) if has_transform(config) else nn.Identity(),
            "output": nn.Linear(config.width, self.classes),
            "dropout": nn.Dropout(config.dropout),
        }

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        read = layers["transform"](states.index_select(0, targets.at[:, 0]))
        return layers["output"](layers["dropout"](read))

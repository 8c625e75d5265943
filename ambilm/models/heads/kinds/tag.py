"""One linear layer on a slot's hidden state, as in transformers' token classifiers."""

from typing import Any

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpecs, linear_specs

TAG = "tag"
"""The name of this kind of head, and of the one such head that a tagger has."""


@HEADS.register(TAG)
class Tag(Head):
    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        return linear_specs("output", spec.config.width, self.classes)

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        return {"output": nn.Linear(config.width, self.classes), "dropout": nn.Dropout(config.dropout)}

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        return layers["output"](layers["dropout"](states.index_select(0, targets.at[:, 0])))

"""BERT's pooler under a linear layer: a class or a number, predicted from one slot."""

from typing import Any, ClassVar

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpecs, linear_specs


@HEADS.register("class")
class Classification(Head):
    pretraining: ClassVar = {"sentence": 2}

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        width = spec.config.width
        return linear_specs("pooler", width, width) | linear_specs("output", width, self.classes)

    def layers(self, config: ModelConfig) -> Layers:
        from torch import nn

        pooler, output = nn.Linear(config.width, config.width), nn.Linear(config.width, self.classes)
        return {"pooler": pooler, "output": output, "dropout": nn.Dropout(config.dropout)}

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        pooled = layers["pooler"](states.index_select(0, targets.at[:, 0])).tanh()  # [targets, width]
        return layers["output"](layers["dropout"](pooled))


@HEADS.register("regression")
class Regression(Classification):
    def losses(self, logits: Any, label: Any) -> Any:
        return (logits[:, 0] - label).square()

    def label_range(self, vocab_size: int, slots_read: int) -> None:
        return None

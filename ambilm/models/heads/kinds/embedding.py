"""A text's embedding: the mean of the hidden states that a target reads. It has no parameters."""

from typing import Any

from ambilm.example import UNUSED
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import HEADS, Head, HeadTargets, Layers
from ambilm.models.shapes import ParameterSpecs

EMBEDDING = "embedding"
"""The name of this kind of head, and of its targets."""


@HEADS.register(EMBEDDING)
class Embedding(Head):
    slots = None

    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        return {}

    def layers(self, config: ModelConfig) -> Layers:
        return {}

    def forward(self, layers: Layers, states: Any, targets: HeadTargets) -> Any:
        from torch.nn.functional import embedding_bag

        # Indexing would hold [targets, longest text, width], which one long text among short ones makes vast.
        used = (targets.at != UNUSED).float()
        shares = used / used.sum(1, keepdim=True)
        return embedding_bag(targets.at.clamp(min=0), states.float(), mode="sum", per_sample_weights=shares)

    def losses(self, logits: Any, label: Any) -> Any:
        """`label` [targets, width] is the gradient of a loss that was worked out over the global batch.

        This product has that same gradient, and needs no other target. Its value means nothing.
        """
        return (logits * label.reshape(logits.shape)).sum(1)

    def label_range(self, vocab_size: int, slots_read: int) -> None:
        return None

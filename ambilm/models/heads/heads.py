"""Heads: from the final states to one loss per target.

Called, a head gives the scaled total of its losses and each target's own. It must run even with no targets:
under ZeRO, a rank that skipped one would leave the others waiting for its gradients.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from ambilm.example import UNUSED
from ambilm.models.batch import HeadTargets
from ambilm.models.config import BOUNDARY_OFFSET_WIDTH, BOUNDARY_OFFSETS, HeadConfig, ModelConfig, ModelSpec
from ambilm.models.heads.lm_head import LMHead
from ambilm.models.layer import ACTIVATIONS, make_norm
from ambilm.models.placement import Placement


class Head(nn.Module, ABC):
    @abstractmethod
    def logits(self, states: Tensor, targets: HeadTargets) -> Tensor:
        """[targets, choices] in fp32."""

    def forward(self, states: Tensor, targets: HeadTargets) -> tuple[Tensor, Tensor]:
        losses = self.losses(self.logits(states, targets), targets.label)
        return losses @ targets.scale, losses.detach()

    def losses(self, logits: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(logits, label, reduction="none")


class VocabularyHead(Head):
    """Predicts a word, never holding all its targets' logits at once."""

    decoder: LMHead

    @abstractmethod
    def features(self, states: Tensor, targets: HeadTargets) -> Tensor: ...

    def logits(self, states: Tensor, targets: HeadTargets) -> Tensor:
        return self.decoder.logits(self.features(states, targets))

    def forward(self, states: Tensor, targets: HeadTargets) -> tuple[Tensor, Tensor]:
        result: tuple[Tensor, Tensor] = self.decoder(self.features(states, targets), targets)
        return result


class Transform(nn.Module):
    def __init__(self, config: ModelConfig, inputs: int) -> None:
        super().__init__()
        self.dense, self.norm = nn.Linear(inputs, config.width), make_norm(config)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, states: Tensor) -> Tensor:
        normed: Tensor = self.norm(self.activation(self.dense(states)))
        return normed


class TokenHead(VocabularyHead):
    def __init__(self, spec: ModelSpec, words: nn.Parameter, placement: Placement) -> None:
        super().__init__()
        config = spec.config
        self.transform = Transform(config, config.width) if config.head_transform else nn.Identity()
        self.decoder = LMHead(words, spec.output_size, config.output_bias, placement)

    def features(self, states: Tensor, targets: HeadTargets) -> Tensor:
        features: Tensor = self.transform(states.index_select(0, targets.at[:, 0]))
        return features


class BoundaryHead(VocabularyHead):
    """SpanBERT's: a word from the states on either side of its span, and its offset in the span."""

    def __init__(self, spec: ModelSpec, words: nn.Parameter, placement: Placement) -> None:
        super().__init__()
        config = spec.config
        self.offsets = nn.Embedding(BOUNDARY_OFFSETS, BOUNDARY_OFFSET_WIDTH)
        self.first = Transform(config, 2 * config.width + BOUNDARY_OFFSET_WIDTH)
        self.second = Transform(config, config.width)
        self.decoder = LMHead(words, spec.output_size, True, placement)

    def features(self, states: Tensor, targets: HeadTargets) -> Tensor:
        left, right = states.index_select(0, targets.at[:, 0]), states.index_select(0, targets.at[:, -1])
        features: Tensor = self.second(self.first(torch.cat([left, right, self.offsets(targets.offset)], 1)))
        return features


class ClassHead(Head):
    """BERT's pooler under a linear classifier."""

    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        self.pooler, self.output = nn.Linear(config.width, config.width), nn.Linear(config.width, classes)
        self.dropout = nn.Dropout(config.dropout)

    def logits(self, states: Tensor, targets: HeadTargets) -> Tensor:
        pooled = self.pooler(states.index_select(0, targets.at[:, 0])).tanh()
        logits: Tensor = self.output(self.dropout(pooled))
        return logits.float()


class RegressionHead(ClassHead):
    def losses(self, logits: Tensor, label: Tensor) -> Tensor:
        return (logits[:, 0] - label).square()


class PointerHead(Head):
    """Chooses one of the slots that a target reads: an option's last slot, or an answer's edge."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.output, self.dropout = nn.Linear(config.width, 1, bias=False), nn.Dropout(config.dropout)

    def logits(self, states: Tensor, targets: HeadTargets) -> Tensor:
        scores: Tensor = self.output(self.dropout(states))[:, 0].float()
        return scores[targets.at].masked_fill(targets.at == UNUSED, -torch.inf)


def make_head(head: HeadConfig, spec: ModelSpec, words: nn.Parameter | None, placement: Placement) -> Head:
    match head.kind:
        case "token" | "boundary":
            assert words is not None
            return (TokenHead if head.kind == "token" else BoundaryHead)(spec, words, placement)
        case "class" | "regression":
            return (ClassHead if head.kind == "class" else RegressionHead)(spec.config, head.classes)
        case "pointer":
            return PointerHead(spec.config)

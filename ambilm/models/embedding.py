"""From token embeddings to the first hidden states: positions, segment types, norm and dropout."""

import math

import torch
from torch import Tensor, nn

from ambilm.example import QUERY
from ambilm.models.attention.positions import sinusoid
from ambilm.models.batch import Batch
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.layer import make_norm


def embedding_scale(config: ModelConfig) -> float:
    """Sinusoids have amplitude 1, and would drown out token embeddings that were not scaled up."""
    return math.sqrt(config.width) if config.positions == "sinusoidal" else 1.0


class Embedding(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        config = self.config = spec.config
        self.query = nn.Parameter(torch.empty(config.width)) if spec.query_stream else None
        self.positions = (
            nn.Embedding(spec.max_positions, config.width) if config.positions == "learned" else None
        )
        self.types = nn.Embedding(config.segment_types, config.width) if config.segment_types else None
        self.norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Token embeddings, [slots, width] -> the first layer's input, [slots, 1, width]."""
        if self.query is not None:
            hidden = torch.where(batch.tokens[:, None] == QUERY, self.query, hidden)
        if self.config.positions == "sinusoidal":
            waves = sinusoid(batch.positions, self.config.width)
            hidden = torch.add(waves, hidden, alpha=embedding_scale(self.config)).to(hidden.dtype)
        if self.positions is not None:
            hidden = hidden + self.positions(batch.positions)
        if self.types is not None:
            hidden = hidden + self.types(batch.types)
        if self.training and self.config.dropout:
            batch.reseed(0, divided=False)
        states: Tensor = self.dropout(self.norm(hidden))
        return states[:, None]  # Megatron's layout, with a batch of one

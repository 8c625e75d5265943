"""From token embeddings to the first hidden states: positions, segment types, norm and dropout."""

import torch
from torch import Tensor, nn

from ambilm.example import QUERY
from ambilm.models.attention.positions import sinusoid
from ambilm.models.batch import Batch
from ambilm.models.config import ModelSpec
from ambilm.models.fast.paths import FastPath
from ambilm.models.fast.regions import Region
from ambilm.models.layer import make_norm
from ambilm.models.parametrisation import Multipliers


class Embedding(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        config = self.config = spec.config
        self.scale = Multipliers.of(config).embedding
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
            add = _ADD_SINUSOID.choose(FastPath.COMPILED_LAYERS in batch.fast)
            hidden = add(hidden, batch.positions, self.scale)
        elif self.scale != 1:
            hidden = hidden * self.scale
        if self.positions is not None:
            hidden = hidden + self.positions(batch.positions)
        if self.types is not None:
            hidden = hidden + self.types(batch.types)
        if self.training and self.config.dropout:
            batch.reseed(0, divided=False)
        states: Tensor = self.dropout(self.norm(hidden))
        return states[:, None]  # Megatron's layout, with a batch of one


def _add_sinusoid(embedded: Tensor, positions: Tensor, scale: float) -> Tensor:
    """[slots, width] and [slots] -> [slots, width], summed in fp32."""
    return torch.add(sinusoid(positions, embedded.shape[1]), embedded, alpha=scale).to(embedded.dtype)


_ADD_SINUSOID = Region(_add_sinusoid, varying=2)

"""Megatron's `core_attention`: all between a layer's query-key-value projection and its output one."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ambilm.models.attention.positions import rotate, sinusoid
from ambilm.models.batch import Batch
from ambilm.models.config import ModelConfig
from ambilm.models.fast.paths import FastPath
from ambilm.models.parametrisation import Multipliers


class Attention(nn.Module):
    """This applies the norms and rotary positions to queries and keys, and attends as the batch plans."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.config, self.index, self.query_scale = config, index, Multipliers.of(config).query
        if config.qk_norm:
            self.query_norm, self.key_norm = (nn.RMSNorm(config.head_width, config.norm_eps) for _ in "qk")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """Three of [slots, heads, head width] -> [slots, 1, heads × head width], for this rank's heads."""
        if self.config.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.config.positions == "rotary":
            waves = batch.rotary_waves(self.config.rotary_base_of(self.index), query.dtype)
            query, key = rotate.choose(FastPath.COMPILED_LAYERS in batch.fast)(query, key, waves)
        if batch.cache is not None:
            key, value = batch.cache.extend(self.index, key, value)
        dropout = self.config.attention_dropout_rate if self.training else 0.0
        if dropout:
            batch.reseed(self.index + 1, 0, divided=True)
        attended = self.attend(query, key, value, batch, dropout)
        if batch.read is not None and self.index == self.config.layers - 1:
            attended = attended.index_select(0, batch.read)
        return attended.reshape(attended.shape[0], 1, -1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, dropout: float) -> Tensor:
        """All three inputs and the result are [slots, heads, head width]."""
        plan = batch.attention.within(self.config.window_of(self.index))
        return plan.attend(self._scaled(query), key, value, dropout)

    def _scaled(self, query: Tensor) -> Tensor:
        return query if self.query_scale == 1 else query * self.query_scale


class RelativeAttention(Attention):
    """XLNet's score: content, plus the distance between two slots, plus whether they share a segment."""

    def __init__(self, config: ModelConfig, index: int, heads: int) -> None:
        super().__init__(config, index)
        self.position_weight = nn.Parameter(torch.empty(heads * config.head_width, config.width))
        self.segment_weight = nn.Parameter(torch.empty(heads, 2, config.head_width))
        self.content_bias = nn.Parameter(torch.empty(heads, config.head_width))
        self.position_bias = nn.Parameter(torch.empty(heads, config.head_width))
        self.segment_bias = nn.Parameter(torch.empty(heads, config.head_width))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, dropout: float) -> Tensor:
        scale, reach = self.query_scale * self.config.head_width**-0.5, batch.attention.reach
        waves = sinusoid(torch.arange(-reach, reach + 1, device=query.device), self.config.width)
        distances = linear(waves.to(query.dtype), self.position_weight * scale).unflatten(1, query.shape[1:])
        # Softmax ignores what is added to a whole row, so only the difference between the two matters.
        same, other = (self.segment_weight * scale).unbind(1)
        apart = (other - same)[:, :, None]  # [heads, head width, 1]
        position_query = query + self.position_bias  # which the backward pass keeps anyway
        offset = (self.segment_bias - self.position_bias)[:, None] @ apart
        segment_score = torch.baddbmm(offset, position_query.transpose(0, 1), apart).transpose(0, 1)
        queries = self._scaled(query + self.content_bias), position_query, segment_score
        return batch.attention.attend_relative(queries, key, value, distances, dropout)

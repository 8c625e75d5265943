"""What stands between a Megatron layer's query-key-value projection and its output projection."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from ambilm.models.batch import Batch
from ambilm.models.config import ModelConfig
from ambilm.models.flex import attend_by_block
from ambilm.models.positions import rotate, sinusoid
from ambilm.models.segments import attend_by_segment


class Attention(nn.Module):
    """Megatron passes its attention mask through unread, so that argument carries the whole `Batch`."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, **_: Any) -> Tensor:
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)  # [slots, heads, head width]
        if self.config.positions == "rotary":
            query, key = rotate((query, key), batch.positions, self.config.rotary_base)
        if batch.cache is not None:
            key, value = batch.cache.extend(self.index, key, value)
        attended = self.attend(query, key, value, batch, self.config.dropout if self.training else 0.0)
        if batch.read is not None and self.index == self.config.layers - 1:
            attended = attended.index_select(0, batch.read)
        return attended.flatten(1)[:, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, dropout: float) -> Tensor:
        if batch.blocks is not None:
            return attend_by_block(query, key, value, batch.blocks)
        return attend_by_segment(query, key, value, batch.segments, dropout)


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
        scale, reach = self.config.head_width**-0.5, batch.reach
        waves = sinusoid(torch.arange(-reach, reach + 1, device=query.device), self.config.width)
        distances = linear(waves.to(query.dtype), self.position_weight).unflatten(1, query.shape[1:]) * scale
        by_segment = torch.einsum("ihd,hsd->his", query + self.segment_bias, self.segment_weight * scale)

        sizes = [segment.length for segment in batch.segments]
        key_sizes = sizes if batch.cache is None else [len(key)]
        asking = (query, by_segment.transpose(0, 1), batch.positions, batch.types)
        answering = (key, value, batch.key_positions, batch.key_types)
        pieces = zip(*(x.split(sizes) for x in asking), *(x.split(key_sizes) for x in answering), strict=True)
        results = []
        for segment, (q, segment_scores, at, types, *keys) in zip(batch.segments, pieces, strict=True):
            assert segment.mask is not None
            k, v, key_at, key_types = (x[: segment.mask.shape[1]] for x in keys)
            distance = (at[:, None] - key_at + reach).expand(q.shape[1], -1, -1)  # [heads, queries, keys]
            bias = torch.einsum("ihd,rhd->hir", q + self.position_bias, distances).gather(2, distance)
            same, other = segment_scores.transpose(0, 1).split(1, 2)
            # Softmax ignores what is added to a whole row, so only the difference between the two matters.
            bias = torch.addcmul(bias, other - same, (types[:, None] != key_types).to(bias.dtype))
            bias = bias.masked_fill_(~segment.mask, -torch.inf)
            q, k, v = (x.transpose(0, 1)[None] for x in (q + self.content_bias, k, v))
            results.append(scaled_dot_product_attention(q, k, v, bias[None], dropout)[0].transpose(0, 1))
        return torch.cat(results)

"""XLNet's relative attention, which has no fused kernel: a few queries at a time, and no score kept."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ambilm.example import Example
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.sdpa import Segment
from ambilm.models.upload import upload

_SCORES_PER_TILE = {"cpu": 2**21, "cuda": 2**28}
_FUSES_A_BIAS = {"cuda"}  # elsewhere, SDPA with a learned bias adds passes and always multiplies in fp32


@dataclass(frozen=True)
class Tile:
    """Adjacent queries of one document. Its tensors are [queries, keys]."""

    window: slice
    """The rows of the table of distances that these queries need: about half of it."""
    distance: Tensor
    """An index into the window."""
    apart: Tensor
    """Whether the two slots are of different types."""
    visible: Tensor


class Tiling:
    """What every layer shares. With a cache, the one segment is asked about all the slots so far."""

    def __init__(
        self, segments: list[Segment], asking: Example, answering: Example | KVCache, heads: int
    ) -> None:
        self.reach = int(np.ptp(answering.positions))
        """The table of distances runs from `-reach` to `reach`."""
        self.key_counts = [segment.length for segment in segments]
        self.key_counts[0] += len(answering) - len(asking)
        self.documents: list[list[Tile]] = []
        start = 0
        for segment in segments:
            assert segment.mask is not None
            keys = slice(start, start + segment.mask.shape[1])
            rows = max(_SCORES_PER_TILE[segment.mask.device.type] // (heads * segment.mask.shape[1]), 1)
            tiles = []
            for visible in segment.mask.tensor_split(-(-segment.length // rows)):
                queries = slice(start, start := start + len(visible))
                tiles.append(self._tile(asking, queries, answering, keys, visible))
            self.documents.append(tiles)

    def _tile(
        self, asking: Example, queries: slice, answering: Example | KVCache, keys: slice, visible: Tensor
    ) -> Tile:
        at, key_at = asking.positions[queries], answering.positions[keys]
        least, most = int(at.min() - key_at.max()), int(at.max() - key_at.min())
        i, j, types, key_types = (
            upload(values, visible.device)
            for values in (at - least, key_at, asking.types[queries], answering.types[keys])
        )
        window = slice(self.reach + least, self.reach + most + 1)
        return Tile(window, i[:, None] - j, types[:, None] != key_types, visible)


def attend_by_tile(
    queries: tuple[Tensor, Tensor, Tensor],
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    tiling: Tiling,
    dropout: float,
) -> Tensor:
    """All tensors are [slots or distances, heads, width].

    The three queries meet the keys, meet the `distances`, and (of width 1) score a key of another type.
    """
    sizes = [len(tile.visible) for tiles in tiling.documents for tile in tiles]
    asking = zip(*(x.transpose(0, 1).split(sizes, 1) for x in queries), strict=True)
    answering = (x.transpose(0, 1).split(tiling.key_counts, 1) for x in (key, value))
    results = []
    for tiles, *pair in zip(tiling.documents, *answering, strict=True):
        k, v = (x[:, : tiles[0].visible.shape[1]] for x in pair)
        for tile in tiles:
            inputs = (*next(asking), k, v, distances[tile.window], tile, dropout)
            results.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=dropout > 0))
    return torch.cat(results)


def _attend(
    by_content: Tensor,
    by_distance: Tensor,
    if_apart: Tensor,
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    tile: Tile,
    dropout: float,
) -> Tensor:
    bias = (by_distance @ distances.permute(1, 2, 0)).gather(2, tile.distance.expand(len(key), -1, -1))
    bias.addcmul_(if_apart, tile.apart.to(bias.dtype))
    bias += bias.new_zeros(()).where(tile.visible, -torch.inf)  # unlike a fill, a sum is free going backward
    if bias.device.type in _FUSES_A_BIAS:
        q, k, v = by_content[None], key[None], value[None]
        return functional.scaled_dot_product_attention(q, k, v, bias[None], dropout)[0].transpose(0, 1)
    weights = bias.baddbmm_(by_content, key.mT, alpha=key.shape[2] ** -0.5).softmax(2)
    return (functional.dropout(weights, dropout) @ value).transpose(0, 1)

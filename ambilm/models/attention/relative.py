"""XLNet's relative attention, which has no fused kernel: a tile of queries at a time.

No scores are kept: the backward pass computes each tile's again.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ambilm.example import Example
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.sdpa import Segment, sdpa
from ambilm.models.fast.upload import upload

_SCORES_PER_TILE = {"cpu": 2**21, "cuda": 2**28}
_PAIRS_KEPT = 2**23  # whose indices, at 9 bytes each, the layers share. Long rows' are made again in each.
_FUSES_A_BIAS = {"cuda"}  # elsewhere, SDPA with a learned bias adds passes and always multiplies in fp32


@dataclass(frozen=True)
class Tile:
    """Adjacent queries of one document."""

    window: slice
    """The rows of the table of distances that these queries need: about half of it."""
    pairs: Callable[[], tuple[Tensor, Tensor]]
    """Two of [queries, keys]: an index into the window, and whether their segment types differ."""
    visible: Tensor
    """[queries, keys]."""


class Tiling:
    """A batch's tiles, which every layer shares.

    `key_slots` are the same as `query_slots`, except with a KV cache, which holds all the slots so far.
    """

    def __init__(
        self,
        segments: list[Segment],
        query_slots: Example,
        key_slots: Example | KVCache,
        heads: int,
        reach: int,
    ) -> None:
        self.reach = reach
        """The table of distances runs from `-reach` to `reach`."""
        self.key_counts = [segment.length for segment in segments]
        self.key_counts[0] += len(key_slots) - len(query_slots)
        self.documents: list[list[Tile]] = []
        self._room = _PAIRS_KEPT
        start = 0
        for segment in segments:
            assert segment.mask is not None
            keys = slice(start, start + segment.mask.shape[1])
            rows = max(_SCORES_PER_TILE[segment.mask.device.type] // (heads * segment.mask.shape[1]), 1)
            tiles = []
            for visible in segment.mask.tensor_split(-(-segment.length // rows)):
                queries = slice(start, start := start + len(visible))
                tiles.append(self._tile(query_slots, queries, key_slots, keys, visible))
            self.documents.append(tiles)

    def _tile(
        self, query_slots: Example, queries: slice, key_slots: Example | KVCache, keys: slice, visible: Tensor
    ) -> Tile:
        at, key_at = query_slots.positions[queries], key_slots.positions[keys]
        least, most = int(at.min() - key_at.max()), int(at.max() - key_at.min())
        i, j, types, key_types = (
            upload(values, visible.device)
            for values in (at - least, key_at, query_slots.types[queries], key_slots.types[keys])
        )
        window = slice(self.reach + least, self.reach + most + 1)

        def pairs() -> tuple[Tensor, Tensor]:
            return i[:, None] - j, types[:, None] != key_types

        self._room -= visible.numel()
        return Tile(window, functools.cache(pairs) if self._room >= 0 else pairs, visible)


def attend_by_tile(
    queries: tuple[Tensor, Tensor, Tensor],
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    tiling: Tiling,
    dropout: float,
) -> Tensor:
    """All tensors are [slots or distances, heads, width].

    `queries` has one entry per term of the score: the query that multiplies the keys, the query that
    multiplies the embeddings of the `distances`, and (of width 1) the score for a key of another segment.
    """
    sizes = [len(tile.visible) for tiles in tiling.documents for tile in tiles]
    query_tiles = zip(*(x.transpose(0, 1).split(sizes, 1) for x in queries), strict=True)
    by_document = (x.transpose(0, 1).split(tiling.key_counts, 1) for x in (key, value))
    results = []
    for tiles, *pair in zip(tiling.documents, *by_document, strict=True):
        k, v = (x[:, : tiles[0].visible.shape[1]] for x in pair)
        for tile in tiles:
            inputs = (*next(query_tiles), k, v, distances[tile.window], tile, dropout)
            results.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=dropout > 0))
    return torch.cat(results)


def _attend(
    content_query: Tensor,
    position_query: Tensor,
    segment_score: Tensor,
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    tile: Tile,
    dropout: float,
) -> Tensor:
    """One tile. Inputs are [heads, queries or keys, width], but `distances` is [window, heads, width]."""
    distance, apart = tile.pairs()
    bias = (position_query @ distances.permute(1, 2, 0)).gather(2, distance.expand(len(key), -1, -1))
    bias.addcmul_(segment_score, apart.to(bias.dtype))
    bias += bias.new_zeros(()).where(tile.visible, -torch.inf)  # unlike a fill, a sum is free going backward
    if bias.device.type in _FUSES_A_BIAS:
        q, k, v = content_query[None], key[None], value[None]
        return sdpa(q, k, v, bias[None], dropout).squeeze(0).transpose(0, 1)
    weights = bias.baddbmm_(content_query, key.mT, alpha=key.shape[2] ** -0.5).softmax(2)
    return (functional.dropout(weights, dropout) @ value).transpose(0, 1)

"""XLNet's relative attention on buckets of documents: SDPA, with a bias that holds its two extra terms.

The bias is not kept. The backward pass makes it again, without running SDPA's forward pass a second time.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ambilm.example import Example
from ambilm.models.attention.buckets import Buckets, Call
from ambilm.models.attention.sdpa import sdpa
from ambilm.models.upload import upload

_ROWS = 384  # n queries of a document of m keys need n + m distances, so a long one takes several calls
_ALIGNMENT = 8  # of a product's sizes, for the tensor cores
_HIDDEN = 32
"""Columns of minus infinity, where a hidden pair reads its bias. With just one, a GPU's threads would queue
for it in the backward pass."""
MARGIN = _HIDDEN + _ALIGNMENT
"""How far the table of distances must reach beyond the greatest."""


class _Lookup:
    """How one call's bias is made from its queries."""

    def __init__(self, example: Example, call: Call, reach: int) -> None:
        device = call.reveal.device
        at, key_at = example.positions[call.queries], example.positions[call.keys]
        least, most = int((at.min(1) - key_at.max(1)).min()), int((at.max(1) - key_at.min(1)).max())
        least -= _HIDDEN + (least - most - 1) % _ALIGNMENT
        self.window = slice(reach + least, reach + most + 1)
        """The rows of the table of distances that it multiplies by. The first are then overwritten."""
        distance = upload(at[:, :, None] - least, device) - upload(key_at[:, None], device)
        self.column = distance.where(call.visible(), upload(np.arange(key_at.shape[1]) % _HIDDEN, device))
        """[documents, queries, keys]: an index into the window."""
        types = np.unique(example.types[call.keys])
        types = np.pad(types, (0, -len(types) % _ALIGNMENT), constant_values=types[0] - 1)
        self.key_has = upload(example.types[call.keys][:, :, None] == types, device)
        """[documents, keys, segment types]"""
        self.query_lacks = upload(example.types[call.queries][:, :, None] != types, device)
        self.apart = upload(example.types[call.queries][:, :, None], device) != upload(
            example.types[call.keys][:, None], device
        )


class RelativeBuckets(Buckets):
    def __init__(
        self, example: Example, documents: list[slice], heads: int, device: torch.device, reach: int
    ) -> None:
        super().__init__(example, documents, heads, device, _ROWS)
        self.lookups = [_Lookup(example, call, reach) for call in self.calls]


def attend_by_relative_bucket(
    queries: tuple[Tensor, Tensor, Tensor],
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    buckets: RelativeBuckets,
    dropout: float,
) -> Tensor:
    """The tensors are those of `attend_by_tile`."""
    inputs = *map(buckets.queries, queries), buckets.keys(key), buckets.keys(value), buckets.lookups
    results = []
    for content_query, position_query, segment_score, k, v, lookup in zip(*inputs, strict=True):
        terms = position_query, segment_score, distances[lookup.window]
        bias = _Bias.apply(*terms, lookup)
        with _made_again(bias, functools.partial(_bias, *(x.detach() for x in terms), lookup)):
            results.append(sdpa(content_query, k, v, bias, dropout))
    return buckets.join(results)


def _made_again(tensor: Tensor, make: Callable[[], Tensor]) -> saved_tensors_hooks:
    """In this context, autograd saves `make` in place of `tensor`, or of a view of all of it."""
    identity, layout = id(tensor.untyped_storage()), (tensor.shape, tensor.stride())

    def pack(x: Tensor) -> Callable[[], Tensor]:
        same = id(x.untyped_storage()) == identity and (x.shape, x.stride()) == layout
        return make if same else x.detach().detach  # a saved output must not hold on to its own graph

    return saved_tensors_hooks(pack, lambda unpack: unpack())


def _bias(query: Tensor, segment_score: Tensor, distances: Tensor, lookup: _Lookup) -> Tensor:
    """[documents, heads, queries, keys]. `distances` is [window, heads, width]."""
    documents, heads = query.shape[:2]
    by_distance = _by_head(query) @ distances.permute(1, 2, 0)  # [heads, documents × queries, window]
    by_distance[:, :, :_HIDDEN] = -torch.inf
    by_distance = by_distance.unflatten(1, (documents, -1)).transpose(0, 1)
    bias = by_distance.gather(3, lookup.column[:, None].expand(-1, heads, -1, -1))
    return bias.addcmul_(segment_score, lookup.apart[:, None])


class _Bias(torch.autograd.Function):
    """Autograd would keep the product with every distance, and take more passes over the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, segment_score: Tensor, distances: Tensor, lookup: _Lookup) -> Tensor:
        ctx.save_for_backward(query, distances)
        ctx.lookup = lookup
        return _bias(query, segment_score, distances, lookup)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, distances), lookup = ctx.saved_tensors, ctx.lookup
        documents, heads, rows, _ = upstream.shape
        by_type = upstream.flatten(1, 2) @ lookup.key_has.to(upstream.dtype)
        d_segment = (by_type.unflatten(1, (heads, rows)) * lookup.query_lacks[:, None]).sum(3, keepdim=True)
        # Hidden pairs have no gradient, so the columns that they read stay zero.
        by_distance = upstream.new_zeros(heads, documents, rows, len(distances))
        by_distance.scatter_add_(3, lookup.column.expand(heads, -1, -1, -1), upstream.transpose(0, 1))
        by_distance = by_distance.flatten(1, 2)
        d_query = (by_distance @ distances.transpose(0, 1)).unflatten(1, (documents, rows)).transpose(0, 1)
        return d_query, d_segment, (by_distance.mT @ _by_head(query)).transpose(0, 1), None


def _by_head(query: Tensor) -> Tensor:
    return query.transpose(0, 1).flatten(1, 2)

"""XLNet's relative attention on buckets of documents: SDPA, with a bias that holds its two extra terms.

Making that bias is bound by memory traffic, so the layouts here are chosen to move as little as possible.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from ambilm.example import Example, Ints
from ambilm.models.attention.buckets import Buckets, Call, seen_slots
from ambilm.models.attention.sdpa import sdpa
from ambilm.models.config import KEYS_WITH_BIAS_KEPT
from ambilm.models.fast.upload import upload

_ALIGNMENT = 8  # of a product's sizes, for the tensor cores


class _Lookup:
    """How one call's bias is made. Each query is multiplied by its band's window of the distances."""

    def __init__(self, example: Example, call: Call, reach: int) -> None:
        def put(values: Ints) -> Tensor:
            return upload(values.astype(np.int32), call.reveal.device)

        documents, keys = call.keys.shape
        at = example.positions[call.queries].reshape(documents, -1, call.bands, 1)
        key_at = example.positions[call.keys][:, None, None]
        first = (at - key_at.max(3, keepdims=True)).min((0, 1)) - 1  # [bands, 1]. Column 0 is minus infinity.
        width = int((at - key_at.min(3, keepdims=True) - first).max()) + 1
        width += -width % _ALIGNMENT
        self.windows = np.clip(reach + first + np.arange(width), 0, 2 * reach).T
        """[window, bands]: rows of the table of distances."""
        visible = call.visible().unflatten(1, (-1, call.bands))
        self.column = (put(at - first) - put(key_at)) * visible
        """[documents, rows, bands, keys]: each pair's place in the window."""
        padding = keys - 1  # a key that is never seen, so that its gradient is zero
        self.key = self.column.new_full((*self.column.shape[:3], width), padding)
        """[documents, rows, bands, window]: the inverse."""
        self.key.scatter_(3, self.column, put(np.arange(keys)).expand_as(self.column))

        # Softmax ignores what is added to a whole row. So the segment term is taken relative to that of a
        # document's last key, and only the keys of other types, which come first, have one.
        types, key_types = (
            example.types[call.queries][:, None, :, None],
            example.types[call.keys][:, None, None],
        )
        count = int((key_types != key_types[..., -1:]).sum(3).max())
        apart = (put(types) != put(np.concatenate([key_types[..., :count], key_types[..., -1:]], 3))).char()
        self.apart = apart[..., :-1] - apart[..., -1:]
        """[documents, 1, queries, leading keys]: what the segment score is multiplied by."""


class RelativeBuckets(Buckets):
    def __init__(
        self, example: Example, documents: list[slice], heads: int, device: torch.device, reach: int
    ) -> None:
        queries = [slots.start + example.positions[slots].argsort(kind="stable") for slots in documents]
        keys = [_commonest_type_last(example, seen_slots(example, slots)) for slots in documents]
        # Narrow bands need fewer distances each, but every band has to fetch its own.
        super().__init__(example, queries, keys, heads, device, lambda rows: math.ceil(math.sqrt(rows / 128)))
        self.lookups = [_Lookup(example, call, reach) for call in self.calls]
        self._rows = upload(np.concatenate([lookup.windows for lookup in self.lookups], None), device)

    def windows(self, distances: Tensor) -> list[Tensor]:
        """[distances, heads, width] -> for each call, [window, bands × heads, width]."""
        rows = embedding(self._rows, distances.flatten(1))  # whose backward pass sums in fp32
        parts = zip(rows.split([lookup.windows.size for lookup in self.lookups]), self.lookups, strict=True)
        return [part.view(len(lookup.windows), -1, distances.shape[2]) for part, lookup in parts]


def fits(example: Example, documents: list[slice]) -> bool:
    """Whether no two keys of a document share a position, as the inverse lookup needs."""
    positions = (example.positions[seen_slots(example, slots)] for slots in documents)
    return all(len(np.unique(each)) == len(each) for each in positions)


def attend_by_relative_bucket(
    queries: tuple[Tensor, Tensor, Tensor],
    key: Tensor,
    value: Tensor,
    distances: Tensor,
    buckets: RelativeBuckets,
    dropout: float,
) -> Tensor:
    """The tensors are those of `attend_by_tile`."""
    inputs = (
        *map(buckets.queries, queries),
        buckets.keys(key),
        buckets.keys(value),
        buckets.windows(distances),
    )
    results = []
    for call, *arguments in zip(buckets.calls, *inputs, buckets.lookups, strict=True):
        if call.keys.shape[1] <= KEYS_WITH_BIAS_KEPT:
            results.append(_attend(*arguments, dropout=dropout))
        else:
            results.append(checkpoint(_attend, *arguments, dropout=dropout, use_reentrant=False))
    return buckets.join(results)


def _attend(*arguments: Any, dropout: float) -> Tensor:
    content_query, position_query, segment_score, key, value, windows, lookup = arguments
    bias = _Bias.apply(position_query, segment_score, windows, lookup)  # type: ignore[no-untyped-call]
    return sdpa(content_query, key, value, bias, dropout)


class _Bias(torch.autograd.Function):
    """[documents, heads, queries, keys]. Autograd would keep the product with every distance, and scatter."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, segment_score: Tensor, windows: Tensor, lookup: _Lookup) -> Tensor:
        (documents, rows, bands, _), heads = lookup.column.shape, query.shape[1]
        by_band = query.transpose(1, 2).reshape(documents * rows, bands * heads, -1).transpose(0, 1)
        by_distance = by_band @ windows.permute(1, 2, 0)  # [bands × heads, documents × rows, window]
        by_distance[:, :, 0].fill_(-torch.inf)
        by_distance = by_distance.view(bands, heads, documents, rows, -1).permute(2, 1, 3, 0, 4)
        bias = by_distance.gather(4, lookup.column[:, None].expand(-1, heads, -1, -1, -1)).flatten(2, 3)
        bias[..., : lookup.apart.shape[3]].addcmul_(segment_score, lookup.apart)
        ctx.save_for_backward(by_band, windows)
        ctx.lookup = lookup
        return bias

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (by_band, windows), lookup = ctx.saved_tensors, ctx.lookup
        (documents, rows, bands, _), heads = lookup.column.shape, upstream.shape[1]
        d_segment = (upstream[..., : lookup.apart.shape[3]] * lookup.apart).sum(3, keepdim=True)
        key = lookup.key.permute(2, 0, 1, 3)[:, None].expand(-1, heads, -1, -1, -1)
        by_distance = upstream.unflatten(2, (rows, bands)).permute(3, 1, 0, 2, 4).gather(4, key)
        by_distance = by_distance.reshape(bands * heads, documents * rows, -1)
        d_query = (by_distance @ windows.transpose(0, 1)).transpose(0, 1)
        d_query = d_query.reshape(documents, rows * bands, heads, -1).transpose(1, 2)
        return d_query, d_segment, (by_distance.mT @ by_band).transpose(0, 1), None


def _commonest_type_last(example: Example, slots: Ints) -> Ints:
    types, counts = np.unique(example.types[slots], return_counts=True)
    return slots[np.argsort(example.types[slots] == types[counts.argmax()], kind="stable")]

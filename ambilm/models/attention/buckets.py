"""Documents of similar length padded into one masked SDPA call, where a call each would leave a GPU idle."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ambilm.example import Bools, Example, Ints
from ambilm.models.attention.sdpa import near, sdpa
from ambilm.models.fast.upload import upload

_CALL_IN_SCORES = 2**22  # a bucket takes this much padding, which costs about what one more call would
_MOST_SCORES = 2**28  # in a call: it bounds a bias's memory, and the kernel's offsets have 32 bits
_ALIGNMENT = 16  # of a mask's rows, or torch would copy it in every layer


@dataclass(frozen=True)
class Call:
    """Some queries of each of a bucket's documents. A short document repeats its last slot as padding."""

    queries: Ints
    """[documents, queries]: slots."""
    keys: Ints
    """[documents, keys]: slots. The last is always padding."""
    bands: int
    """The queries are interleaved: query i is of band i % `bands`."""
    horizon: Tensor
    """[documents, queries, 1]"""
    reveal: Tensor
    """[documents, 1, keys]. Nothing sees a padded key."""
    within: tuple[Tensor, Tensor, int] | None = None
    """For a sliding window: the queries' and the keys' positions, shaped as above, and the window."""

    def visible(self) -> Tensor:
        visible = self.reveal <= self.horizon
        return visible & near(*self.within) if self.within else visible


class _Order:
    """Matrices of slots. `real` marks the entries that are not padding, which has each slot at most once."""

    def __init__(self, blocks: list[Ints], real: list[Bools], length: int, device: torch.device) -> None:
        slots, places = np.concatenate(blocks, None), np.flatnonzero(np.concatenate(real, None))
        back = np.full(length, len(slots))
        back[slots[places]] = places
        self.shapes, self.slots = [block.shape for block in blocks], upload(slots, device)
        self.back = upload(back, device)
        """Each slot's place in `slots`, or one past the end if it has none."""


class _Spread(torch.autograd.Function):
    """Padding has no gradient, so the backward pass can pick rows too. Autograd would add them atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: _Order) -> tuple[Tensor, ...]:
        ctx.order = order
        blocks = x.index_select(0, order.slots).split([math.prod(shape) for shape in order.shapes])
        return tuple(
            x.unflatten(0, shape).transpose(1, 2) for x, shape in zip(blocks, order.shapes, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *blocks: Tensor) -> tuple[Tensor, None]:
        return _collect([*blocks, torch.zeros_like(blocks[0][:1, :, :1])], ctx.order), None


def _collect(blocks: list[Tensor], order: _Order) -> Tensor:
    return torch.cat([x.transpose(1, 2).flatten(0, 1) for x in blocks]).index_select(0, order.back)


class Buckets:
    """A batch's calls, which every layer shares. `queries` and `keys` list each document's slots.

    `bands` says, given the number of queries in a call, into how many stretches to cut each document's.
    """

    def __init__(
        self,
        example: Example,
        queries: list[Ints],
        keys: list[Ints],
        heads: int,
        device: torch.device,
        bands: Callable[[int], int] = lambda _: 1,
        window: int | None = None,
    ) -> None:
        self.calls: list[Call] = []
        self._bucket_of: list[int] = []
        key_blocks, real_keys, real_queries = list[Ints](), [], []
        for members in _group([len(each) for each in queries], [len(each) for each in keys], heads):
            most_queries, most_keys = (max(len(each[i]) for i in members) for each in (queries, keys))
            columns = np.arange(_ALIGNMENT * (most_keys // _ALIGNMENT + 1))
            k, real_k = _padded([keys[i] for i in members], columns)
            reveal = upload(np.where(real_k, example.reveal[k], np.iinfo(np.int64).max)[:, None], device)
            parts = math.ceil(
                heads * k.size * most_queries / _MOST_SCORES
            )  # only long documents have several
            count = bands(len(members) * math.ceil(most_queries / parts))
            rows = math.ceil(most_queries / parts / count)
            for columns in np.arange(parts * count * rows).reshape(parts, count, rows):
                q, real_q = _padded([queries[i] for i in members], columns.T.ravel())
                horizon, within = upload(example.horizon[q][:, :, None], device), None
                if window is not None:
                    at = example.positions
                    within = upload(at[q][:, :, None], device), upload(at[k][:, None], device), window
                self.calls.append(Call(q, k, count, horizon, reveal, within))
                self._bucket_of.append(len(key_blocks))
                real_queries.append(real_q)
            key_blocks.append(k)
            real_keys.append(real_k)
        self._queries = _Order([call.queries for call in self.calls], real_queries, len(example), device)
        self._keys = _Order(key_blocks, real_keys, len(example), device)
        self._masks: list[Tensor] = []

    def queries(self, x: Tensor) -> list[Tensor]:
        """[slots, heads, width] -> for each call, [documents, heads, queries, width]."""
        return list(_Spread.apply(x, self._queries))  # type: ignore[no-untyped-call]

    def keys(self, x: Tensor) -> list[Tensor]:
        """[slots, heads, width] -> for each call, [documents, heads, keys, width]."""
        blocks = _Spread.apply(x, self._keys)  # type: ignore[no-untyped-call]
        return [blocks[bucket] for bucket in self._bucket_of]

    def join(self, results: list[Tensor]) -> Tensor:
        """The inverse of `queries`."""
        return _collect(results, self._queries)

    def masks(self, dtype: torch.dtype) -> list[Tensor]:
        """0 or minus infinity. SDPA would convert a boolean mask, and keep the result, in every layer."""
        if not self._masks:
            zero = self.calls[0].reveal.new_zeros((), dtype=dtype)
            self._masks = [zero.where(call.visible(), -torch.inf)[:, None] for call in self.calls]
        return self._masks


def seen_slots(example: Example, document: slice) -> Ints:
    """Those that any query sees, which leaves out XLNet's query stream."""
    seen: Bools = example.reveal[document] <= example.horizon[document].max()
    return np.arange(document.start, document.stop)[seen]


def attend_by_bucket(query: Tensor, key: Tensor, value: Tensor, buckets: Buckets, dropout: float) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    inputs = buckets.queries(query), buckets.keys(key), buckets.keys(value), buckets.masks(query.dtype)
    return buckets.join([sdpa(q, k, v, mask, dropout) for q, k, v, mask in zip(*inputs, strict=True)])


def _group(queries: list[int], keys: list[int], heads: int) -> Iterator[list[int]]:
    """The documents of each bucket, largest first."""
    members: list[int] = []
    most_queries = most_keys = needed = 0
    for index in sorted(range(len(queries)), key=lambda index: -queries[index] * keys[index]):
        scores = heads * (len(members) + 1) * max(most_queries, queries[index]) * max(most_keys, keys[index])
        own = heads * queries[index] * keys[index]
        if members and (scores - needed - own > _CALL_IN_SCORES or scores > _MOST_SCORES):
            yield members
            members, most_queries, most_keys, needed = [], 0, 0, 0
        members.append(index)
        most_queries, most_keys = max(most_queries, queries[index]), max(most_keys, keys[index])
        needed += own
    yield members


def _padded(rows: list[Ints], columns: Ints) -> tuple[Ints, Bools]:
    """These columns of the rows, and which of the entries are not padding."""
    matrix = np.stack([row.take(columns, mode="clip") for row in rows])
    return matrix, columns < np.array([len(row) for row in rows])[:, None]

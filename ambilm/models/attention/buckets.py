"""Documents of similar length padded into one masked SDPA call, where a call each would leave a GPU idle."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ambilm.example import NEVER, Example, Ints
from ambilm.models.attention.sdpa import sdpa
from ambilm.models.upload import upload

_CALL_IN_SCORES = 2**22  # a bucket takes this much padding, which costs about what one more call would
_MOST_SCORES = 2**28  # in a call: it bounds a bias's memory, and the kernel's offsets have 32 bits
_ALIGNMENT = 16  # of a mask's rows, or torch would copy it in every layer
_KERNEL_ROWS = 64


@dataclass(frozen=True)
class Call:
    """Some queries of each of a bucket's documents. A short document repeats its last slot as padding."""

    queries: Ints
    """[documents, queries]: slots."""
    keys: Ints
    """[documents, keys]: slots."""
    horizon: Tensor
    """[documents, queries, 1]"""
    reveal: Tensor
    """[documents, 1, keys]. Nothing sees a padded key."""

    def visible(self) -> Tensor:
        return self.reveal <= self.horizon


class Buckets:
    """A batch's calls, which every layer shares. Each has at most about `rows` queries of a document."""

    def __init__(
        self, example: Example, documents: list[slice], heads: int, device: torch.device, rows: int = NEVER
    ) -> None:
        slots = [np.arange(each.start, each.stop) for each in documents]
        # In the order of their positions, a call's queries need few of relative attention's distances.
        queries = [own[example.positions[own].argsort(kind="stable")] for own in slots]
        keys = [own[example.reveal[own] <= example.horizon[own].max()] for own in slots]
        self.calls: list[Call] = []
        self._bucket_of: list[int] = []
        key_blocks, real = [], []
        for members in _group([len(each) for each in queries], [len(each) for each in keys], heads):
            q, real_q = _padded([queries[index] for index in members], 1)
            k, real_k = _padded([keys[index] for index in members], _ALIGNMENT)
            reveal = upload(np.where(real_k, example.reveal[k], np.iinfo(np.int64).max)[:, None], device)
            parts = max(round(q.shape[1] / rows), math.ceil(heads * k.size * q.shape[1] / _MOST_SCORES))
            step = _KERNEL_ROWS * math.ceil(q.shape[1] / parts / _KERNEL_ROWS)
            for start in range(0, q.shape[1], step):
                part = q[:, start : start + step]
                self.calls.append(Call(part, k, upload(example.horizon[part][:, :, None], device), reveal))
                self._bucket_of.append(len(key_blocks))
                real.append(real_q[:, start : start + step].ravel())
            key_blocks.append(k)

        query_order = np.concatenate([call.queries.ravel() for call in self.calls])
        places = np.flatnonzero(np.concatenate(real))
        self._queries = upload(query_order, device), [call.queries.shape for call in self.calls]
        self._keys = upload(np.concatenate(key_blocks, None), device), [k.shape for k in key_blocks]
        self._back = upload(places[query_order[places].argsort()], device)
        self.masks: Callable[[torch.dtype], list[Tensor]] = functools.cache(
            functools.partial(_additive_masks, self.calls)
        )

    def queries(self, x: Tensor) -> list[Tensor]:
        """[slots, heads, width] -> for each call, [documents, heads, queries, width]."""
        return _spread(x, *self._queries)

    def keys(self, x: Tensor) -> list[Tensor]:
        """[slots, heads, width] -> for each call, [documents, heads, keys, width]."""
        blocks = _spread(x, *self._keys)
        return [blocks[bucket] for bucket in self._bucket_of]

    def join(self, results: list[Tensor]) -> Tensor:
        """The inverse of `queries`."""
        return torch.cat([x.transpose(1, 2).flatten(0, 1) for x in results]).index_select(0, self._back)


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


def _padded(rows: list[Ints], multiple: int) -> tuple[Ints, np.ndarray]:
    """The rows as a matrix, and which of its entries are not padding."""
    columns = np.arange(multiple * math.ceil(max(map(len, rows)) / multiple))
    matrix = np.stack([row.take(columns, mode="clip") for row in rows])
    return matrix, columns < np.array([len(row) for row in rows])[:, None]


def _spread(x: Tensor, slots: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    blocks = x.index_select(0, slots).split([math.prod(shape) for shape in shapes])
    return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, shapes, strict=True)]


def _additive_masks(calls: list[Call], dtype: torch.dtype) -> list[Tensor]:
    """SDPA would convert a boolean mask, and keep the result, in every layer."""
    zero = calls[0].reveal.new_zeros((), dtype=dtype)
    return [zero.where(call.visible(), -torch.inf)[:, None] for call in calls]

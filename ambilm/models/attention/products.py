"""Attention as bf16 matrix products over tiles, for CPUs on which torch's SDPA kernel is far slower.

A CPU's bf16 product sums in fp32 but returns bf16, which would round a score of 20 by up to 0.06. So each
query's greatest score is subtracted inside the product, through two more channels, and the scores that
matter come out near zero, where bf16 is precise. No scores are kept: the backward pass makes them again.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ambilm.example import Bools, Example, Ints

_TILE = 128
_STEP = 32  # oneDNN generates a kernel for every shape, so all sizes are multiples of this
_SCORES = 2**21  # the most at once, over as many heads as fit, so that they stay in the cache


@dataclass(frozen=True)
class _Tile:
    """The scores of some `rows` against the `columns` that any of them uses."""

    rows: slice
    columns: slice
    partial: slice
    """The part of `columns` that some row must not use."""
    mask: Tensor
    """[rows, partial columns]: 0, or minus infinity."""

    def scores(self, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
        """[heads, rows, width] and [heads, columns, width] -> [heads, rows, columns]."""
        scores = _product(rows, columns, scale)
        scores[:, :, self.partial].add_(self.mask)
        return scores


class TiledDocument:
    """A document's tiles, which every layer shares. Pairs that are hidden get none."""

    def __init__(self, example: Example, slots: slice, window: int | None = None) -> None:
        padding = (0, (slots.start - slots.stop) % _STEP)
        reveal = np.pad(example.reveal[slots], padding, constant_values=np.iinfo(np.int64).max)
        horizon = np.pad(example.horizon[slots], padding, "edge")
        self.slots, self.padded = slots, len(reveal)
        tiles: Callable[[Ints, Ints], list[_Tile]] = _tiles
        if window is not None:
            tiles = functools.partial(
                _tiles_within, window, np.pad(example.positions[slots], padding, "edge")
            )
        self.by_query = tiles(horizon, reveal)
        self.by_key = tiles(-reveal, -horizon)
        """For the backward pass, which then sums only the queries' gradient across tiles."""

    def load(self, x: Tensor, heads: slice, extra: Tensor | float | None = None) -> Tensor:
        """Its part of [slots, heads, width] as [heads, padded, width], and two channels for any `extra`."""
        part = x[self.slots, heads].transpose(0, 1)
        count, length, width = part.shape
        loaded = x.new_empty(count, self.padded, width if extra is None else width + 2)
        loaded[:, :length, :width] = part
        loaded[:, length:] = 0
        if extra is not None:
            loaded[:, :, width:] = extra
        return loaded

    def store(self, x: Tensor, heads: slice, loaded: Tensor) -> None:
        x[self.slots, heads] = loaded[:, : self.slots.stop - self.slots.start].transpose(0, 1)


def attend_by_product(query: Tensor, key: Tensor, value: Tensor, documents: list[TiledDocument]) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    result: Tensor = _Attention.apply(query, key, value, documents)  # type: ignore[no-untyped-call]
    return result


class _Attention(torch.autograd.Function):
    """oneDNN takes contiguous matrices, and torch would copy a transposed slice the slow way."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, documents: list[TiledDocument]
    ) -> Tensor:
        output, statistics = query.new_empty(query.shape), []
        keys, values = _repeated(key, query), _repeated(value, query)
        scale = query.shape[2] ** -0.5 / math.log(2)  # for powers of 2
        for document, heads in _pieces(documents, query.shape[1]):
            q, k = document.load(query, heads, 0), document.load(keys, heads, -1)
            v = document.load(values, heads)
            weighted, total = torch.empty(v.shape), torch.empty(*v.shape[:2], 1)
            for tile in document.by_query:
                rows, columns = q[:, tile.rows], k[:, tile.columns].contiguous()
                rows[:, :, -1:] = _greatest(tile.scores(rows, columns, 1.0))
                weights = tile.scores(rows, columns, scale).exp2_()
                total[:, tile.rows] = weights.sum(2, keepdim=True, dtype=torch.float32)
                weighted[:, tile.rows] = weights @ v[:, tile.columns]
            document.store(output, heads, weighted.div_(total).to(output.dtype))
            statistics += [q[:, :, -2:].clone(), total]
        ctx.save_for_backward(query, key, value, output, *statistics)
        ctx.documents, ctx.scale = documents, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *saved = ctx.saved_tensors
        keys, values, statistics = _repeated(key, query), _repeated(value, query), iter(saved)
        gradients = [query.new_empty(query.shape) for _ in range(3)]
        for document, heads in _pieces(ctx.documents, query.shape[1]):
            shift, total = next(statistics), next(statistics)
            # The weights stay unnormalised, so the division by their total moves to the upstream gradient.
            g = document.load(upstream, heads).float().div_(total).to(query.dtype)
            # Softmax's gradient subtracts this from g·v. It goes into that product as two bf16 numbers.
            mean = document.load(output, heads).float().mul_(g).sum(2, keepdim=True)
            g_and_mean = torch.cat([g, coarse := mean.to(g.dtype), (mean - coarse).to(g.dtype)], 2)
            q = document.load(query, heads)
            q_and_shift = torch.cat([q, shift], 2)
            k, v = document.load(keys, heads, -1), document.load(values, heads, -1)
            d_q, d_k, d_v = torch.zeros(q.shape), torch.zeros_like(q), torch.zeros_like(q)
            for tile in document.by_key:
                rows, columns = tile.rows, tile.columns
                weights = tile.scores(k[:, rows], q_and_shift[:, columns], ctx.scale).exp2_()
                d_v[:, rows] = weights @ g[:, columns]
                d_scores = _product(v[:, rows], g_and_mean[:, columns], q.shape[2] ** -0.5).mul_(weights)
                d_k[:, rows] = d_scores @ q[:, columns]
                d_q[:, columns].add_(d_scores.mT @ k[:, rows, :-2])
            for gradient, part in zip(gradients, (d_q.to(q.dtype), d_k, d_v), strict=True):
                document.store(gradient, heads, part)
        if key.shape != query.shape:
            gradients[1:] = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in gradients[1:])
        return *gradients, None


def _tiles(rows: Ints, columns: Ints) -> list[_Tile]:
    """Each row and column has a rank, and a row uses the columns whose rank is at most its own."""
    spans: list[tuple[slice, slice, slice]] = []
    for start in range(0, len(rows), _TILE):
        stop = min(start + _TILE, len(rows))
        used = _span(columns <= rows[start:stop].max())
        partial = _span(columns[used] > rows[start:stop].min())
        alike = spans and spans[-1][1:] == (used, partial)
        if alike and (stop - spans[-1][0].start) * len(columns) <= _SCORES:
            start = spans.pop()[0].start  # larger products are faster
        spans.append((slice(start, stop), used, partial))
    return [
        _Tile(own, used, partial, _additive(columns[used][partial] <= rows[own, None]))
        for own, used, partial in spans
        if used.stop
    ]


def _tiles_within(window: int, positions: Ints, rows: Ints, columns: Ints) -> list[_Tile]:
    """As `_tiles`, where a row also uses no column that is more than `window` positions away."""
    tiles = []
    for own in (slice(start, min(start + _TILE, len(rows))) for start in range(0, len(rows), _TILE)):
        visible = (columns <= rows[own, None]) & (np.abs(positions - positions[own, None]) <= window)
        if (used := _span(visible.any(0))).stop:
            hidden = _span(~visible[:, used].all(0))
            tiles.append(_Tile(own, used, hidden, _additive(visible[:, used][:, hidden])))
    return tiles


def _span(chosen: Bools) -> slice:
    starts = np.flatnonzero(chosen.reshape(-1, _STEP).any(1)) * _STEP
    return slice(int(starts[0]), int(starts[-1]) + _STEP) if len(starts) else slice(0, 0)


def _additive(visible: Bools) -> Tensor:
    return torch.zeros((), dtype=torch.bfloat16).where(torch.from_numpy(visible), -torch.inf)


def _pieces(documents: list[TiledDocument], heads: int) -> Iterator[tuple[TiledDocument, slice]]:
    for document in documents:
        rows = max(tile.rows.stop - tile.rows.start for tile in document.by_query)
        step = math.ceil(heads / math.ceil(heads * rows * document.padded / _SCORES))
        yield from ((document, slice(first, first + step)) for first in range(0, heads, step))


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    return x if x.shape == query.shape else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _product(rows: Tensor, columns: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded."""
    return torch.baddbmm(rows.new_empty(()), rows.contiguous(), columns.contiguous().mT, beta=0, alpha=scale)


def _greatest(scores: Tensor) -> Tensor:
    """Each row's maximum. Positive floats are ordered as their bits are, and integers compare far faster."""
    greatest = scores.view(torch.int16).amax(2, keepdim=True).view(scores.dtype)
    return scores.amax(2, keepdim=True) if greatest.signbit().any() else greatest

"""The visibility rule as a FlexAttention block mask: one GPU kernel for a micro-batch of mixed patterns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ambilm.example import NEVER, Bools, Example, Ints
from ambilm.models.fast.comparison import assert_slots_close
from ambilm.models.fast.regions import Region
from ambilm.models.fast.upload import upload

BLOCK = 128


def mask_tensors(example: Example, device: torch.device, window: int | None = None) -> list[Tensor]:
    """Return the arguments of `block_mask` for an example whose length divides by `BLOCK`."""
    document = np.cumsum(np.diff(example.document, prepend=example.document[0]) != 0)
    partial, full = _visible_blocks(example, document, window)
    arrays = [*_listed(partial), *_listed(full), *_listed(partial.T), *_listed(full.T)]
    arrays += [document, example.reveal, example.horizon]
    if window is not None:  # as tensors, so that no window is compiled in
        arrays += [example.positions, example.positions - window, example.positions + window]
    tensors = [upload(np.ascontiguousarray(array, np.int32), device) for array in arrays]
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
    return tensors


def block_mask(*tensors: Tensor) -> BlockMask:
    """Put `mask_tensors` together: eight tables of blocks, and then the ranks that decide single pairs."""
    tables: list[Any] = [table[None, None] for table in tensors[:8]]  # all rows and heads share them
    owner, reveal, horizon, *window = tensors[8:]

    def sees(_row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = (owner[i] == owner[j]) & (reveal[j] <= horizon[i])
        if window:
            positions, first, last = window
            visible = visible & (positions[j] >= first[i]) & (positions[j] <= last[i])
        return visible

    slots = owner.shape[0]
    return BlockMask((slots, slots), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc]


def attend_by_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Sequence[Tensor],
    plain: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Attend under `mask_tensors`. All three inputs and the result are [slots, heads, head width].

    `plain` is the kernel's reference and fallback. Uncompiled, FlexAttention would keep every pair's score.
    """
    # A slice of the projection has a stride that the compiler treats as unknown. It then cannot prove loads
    # aligned, and pipelines none of them.
    inputs = query.contiguous(), key.contiguous(), value.contiguous(), *mask
    return _KERNEL.call(inputs, lambda q, k, v, *_: plain(q, k, v))


def _visible_blocks(example: Example, document: Ints, window: int | None) -> tuple[Bools, Bools]:
    """Return which pairs of blocks are partly visible and which fully, as [query blocks, key blocks].

    That takes only each block's least and greatest rank, and never the [slots, slots] mask.
    """
    # Ordered by (document, rank), a key is visible when it is no later than the query and in its document.
    blocks = document.reshape(-1, BLOCK)
    keys = (document * 4 * NEVER + example.reveal).reshape(-1, BLOCK)
    queries = (document * 4 * NEVER + example.horizon).reshape(-1, BLOCK)
    some = (keys.min(1) <= queries.max(1)[:, None]) & (blocks.max(1) >= blocks.min(1)[:, None])
    every = (keys.max(1) <= queries.min(1)[:, None]) & (blocks.min(1) >= blocks.max(1)[:, None])
    if window is not None:
        at = (document * 4 * NEVER + example.positions).reshape(-1, BLOCK)
        low, high = at.min(1), at.max(1)
        some &= (low <= high[:, None] + window) & (high >= low[:, None] - window)
        every &= (high <= low[:, None] + window) & (low >= high[:, None] - window)
    return some & ~every, every


def _listed(chosen: Bools) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return for each row the number of chosen columns, and a row that starts with their indices."""
    rows, columns = np.divmod(np.flatnonzero(chosen), len(chosen))
    counts = np.bincount(rows, minlength=len(chosen))
    places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    indices = np.zeros(chosen.shape, np.int32)
    indices[rows, places] = columns
    return counts, indices


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *mask: Tensor) -> Tensor:
    # With the transposes inside the graph, the backward kernel reads the gradient as it arrives, slots first.
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    grouped = q.shape[1] != k.shape[1]
    options: Any = {"IS_DIVISIBLE": True}  # which the compiler cannot tell of a length that varies
    result = flex_attention(q, k, v, block_mask=block_mask(*mask), enable_gqa=grouped, kernel_options=options)
    return result.squeeze(0).transpose(0, 1)  # indexing would copy the gradient


_KERNEL = Region(_flex_attention, varying=3, comparison=assert_slots_close)

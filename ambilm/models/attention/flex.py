"""The visibility rule as a FlexAttention block mask: one GPU kernel for a micro-batch of mixed patterns."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ambilm.example import NEVER, Bools, Example
from ambilm.models.fast.upload import upload

BLOCK = 128


def block_mask(example: Example, device: torch.device, window: int | None = None) -> BlockMask:
    """Sort the pairs of blocks into hidden, partly visible and fully visible. The length divides by `BLOCK`.

    That takes only each block's least and greatest rank, on the host, and never the [slots, slots] mask.
    """
    document = np.cumsum(np.diff(example.document, prepend=example.document[0]) != 0)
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

    def on_device(values: Any) -> Tensor:
        return upload(values.astype(np.int32), device)

    def listed(chosen: Bools) -> tuple[Tensor, Tensor]:
        """As `BlockMask` wants it: for each query block, the number of key blocks, and their indices."""
        return on_device(chosen.sum(1))[None, None], on_device(np.argsort(~chosen, 1, "stable"))[None, None]

    owner, reveal, horizon = on_device(document), on_device(example.reveal), on_device(example.horizon)

    def sees(_row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (owner[i] == owner[j]) & (reveal[j] <= horizon[i])

    rule = sees
    if window is not None:  # as tensors, so that no window is compiled in
        positions, first, last = (on_device(example.positions + shift) for shift in (0, -window, window))

        def rule(_row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return sees(_row, _head, i, j) & (positions[j] >= first[i]) & (positions[j] <= last[i])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=rule)


def attend_by_block(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    # A slice of the projection has a stride that the compiler treats as unknown. It then cannot prove loads
    # aligned, and pipelines none of them.
    q, k, v = (x.contiguous().transpose(0, 1)[None] for x in (query, key, value))
    grouped = q.shape[1] != k.shape[1]
    whole_blocks = {"IS_DIVISIBLE": True}  # which the compiler cannot tell of a length that varies
    result: Tensor = _compiled()(q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options=whole_blocks)
    return result.squeeze(0).transpose(0, 1)  # indexing would copy the gradient


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Each head count, precision and gradient mode is a compilation. Past the limit, and without `fullgraph`,
    # torch would quietly build the scores of the whole micro-batch.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)

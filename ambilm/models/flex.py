"""The visibility rule as a FlexAttention block mask: one GPU kernel for a micro-batch of mixed patterns."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ambilm.example import NEVER, Bools, Example

BLOCK = 128


def block_mask(example: Example, device: torch.device) -> BlockMask:
    """Classify pairs of blocks by their extremes, on the host. The length is a multiple of `BLOCK`."""
    document = np.cumsum(np.diff(example.document, prepend=example.document[0]) != 0)
    # Ordered by (document, rank), a key is visible when it is no later than the query and in its document.
    blocks = document.reshape(-1, BLOCK)
    keys = (document * 4 * NEVER + example.reveal).reshape(-1, BLOCK)
    queries = (document * 4 * NEVER + example.horizon).reshape(-1, BLOCK)
    some = (keys.min(1) <= queries.max(1)[:, None]) & (blocks.max(1) >= blocks.min(1)[:, None])
    every = (keys.max(1) <= queries.min(1)[:, None]) & (blocks.min(1) >= blocks.max(1)[:, None])

    def on_device(values: Any) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(device, non_blocking=True)

    def listed(chosen: Bools) -> tuple[Tensor, Tensor]:
        return on_device(chosen.sum(1))[None, None], on_device(np.argsort(~chosen, 1, "stable"))[None, None]

    owner, reveal, horizon = on_device(document), on_device(example.reveal), on_device(example.horizon)

    def sees(_row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (owner[i] == owner[j]) & (reveal[j] <= horizon[i])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)


def attend_by_block(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    result: Tensor = _compiled()(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])
    return result[0].transpose(0, 1)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)

"""The visibility rule as a FlexAttention block mask: one GPU kernel for a micro-batch of mixed patterns."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from ambilm.example import NEVER, Bools, Example, pack, prefix_reveal
from ambilm.models.config import ModelConfig
from ambilm.models.upload import upload

BLOCK = 128


def block_mask(example: Example, device: torch.device) -> BlockMask:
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

    def on_device(values: Any) -> Tensor:
        return upload(values.astype(np.int32), device)

    def listed(chosen: Bools) -> tuple[Tensor, Tensor]:
        """As `BlockMask` wants it: for each query block, the number of key blocks, and their indices."""
        return on_device(chosen.sum(1))[None, None], on_device(np.argsort(~chosen, 1, "stable"))[None, None]

    owner, reveal, horizon = on_device(document), on_device(example.reveal), on_device(example.horizon)

    def sees(_row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (owner[i] == owner[j]) & (reveal[j] <= horizon[i])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)


def attend_by_block(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    grouped = q.shape[1] != k.shape[1]
    whole_blocks = {"IS_DIVISIBLE": True}  # which the compiler cannot tell of a length that varies
    result: Tensor = _compiled()(q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options=whole_blocks)
    return result[0].transpose(0, 1)


def suits(config: ModelConfig, device: torch.device) -> bool:
    """Whether to try FlexAttention, which has no CPU backward, dropout, tiny heads or XLNet's terms."""
    plain = not config.attention_dropout_rate and config.head_width >= 16 and config.positions != "relative"
    return device.type == "cuda" and plain and os.environ.get("AMBILM_FLEX_ATTENTION") != "0"


def compare_with_dense(head_width: int, device: torch.device) -> None:
    reveals = (prefix_reveal(2 * BLOCK + 9, BLOCK + 5), np.arange(BLOCK - 9))
    example = pack([Example.of(np.zeros(len(reveal)), reveal=reveal) for reveal in reveals])
    noise = torch.randn(4, len(example), 2, head_width, generator=torch.Generator().manual_seed(0))
    *inputs, upstream = (each.requires_grad_() for each in noise.to(device, torch.bfloat16).unbind())
    found = attend_by_block(inputs[0], inputs[1], inputs[2], block_mask(example, device))
    q, k, v = (x.float().transpose(0, 1) for x in inputs)
    visible = torch.from_numpy(example.visible()).to(device)
    expected = scaled_dot_product_attention(q, k, v, visible).transpose(0, 1).to(found.dtype)
    ours, dense = ((result, *torch.autograd.grad(result, inputs, upstream)) for result in (found, expected))
    torch.testing.assert_close(ours, dense, atol=0.05, rtol=0.05)


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Each head count, precision and gradient mode is a compilation. Past the limit, and without `fullgraph`,
    # torch would quietly build the scores of the whole micro-batch.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)

"""Stand-ins for the fused attention kernels, which the meta device lacks: same memory, and priced in time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask

from ambilm.example import Example
from ambilm.models.attention import core, flex, sdpa
from rehearsal import prices
from rehearsal.timeline import timeline


def install() -> None:
    suits = flex.suits
    flex.suits = lambda config, _: suits(config, torch.device("cuda"))
    flex.block_mask = _counted_block_mask
    core.attend_by_block = _flex
    sdpa.scaled_dot_product_attention = functional.scaled_dot_product_attention = _sdpa


class _Kernel(torch.autograd.Function):
    """Inputs and result are [batch, heads, slots, head width]. It keeps them all for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seconds: float, host: float
    ) -> Tensor:
        result = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)
        ctx.save_for_backward(query, key, value, bias, result)
        ctx.seconds, ctx.host = seconds, host
        timeline.run("attention", seconds + prices.KERNEL_FLOOR, 1, host)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        seconds = prices.ATTENTION_BACKWARD * ctx.seconds + 3 * prices.KERNEL_FLOOR
        timeline.run("attention", seconds, 3, 1.5 * ctx.host)
        inputs = zip(ctx.saved_tensors[:4], ctx.needs_input_grad, strict=False)
        return *(x.new_empty(x.shape) if needed else None for x, needed in inputs), None, None


_block_mask = flex.block_mask


def _counted_block_mask(example: Example, device: torch.device) -> BlockMask:
    """A mask on the meta device has no values, so count its visible blocks on the host."""
    mask, on_host = _block_mask(example, device), _block_mask(example, torch.device("cpu"))
    vars(mask)["visible_blocks"] = int(on_host.to_dense().sum())
    return mask


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    width = 1 << (q.shape[3] - 1).bit_length()  # the kernel pads heads to a power of two
    flops = 4 * vars(mask)["visible_blocks"] * flex.BLOCK**2 * width * q.shape[1]
    seconds = flops / (prices.FLEX_FLOPS_NARROW if width <= 64 else prices.FLEX_FLOPS_WIDE)
    result: Tensor = _Kernel.apply(q, k, v, None, seconds, prices.FLEX_LAUNCH)
    return result[0].transpose(0, 1)


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    enable_gqa: bool = False,
) -> Tensor:
    queries, keys = (64 * math.ceil(x.shape[2] / 64) for x in (q, k))  # whole tiles
    flops = 4 * q.shape[0] * q.shape[1] * queries * keys * q.shape[3]
    if mask is not None and mask.requires_grad and k.shape[2] % 8:  # torch aligns a bias's rows
        mask = functional.pad(mask, (0, -k.shape[2] % 8))
    rate = prices.SDPA_FLOPS if mask is None else prices.MASKED_SDPA_FLOPS
    seconds = flops / rate / (prices.CAUSAL_SAVING if causal else 1)
    result: Tensor = _Kernel.apply(q, k, v, mask, seconds, prices.SDPA_LAUNCH)
    return result

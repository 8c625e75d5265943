"""Stand-ins for the fused attention kernels, which the meta device lacks: same memory, and priced in time."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ambilm.example import Example
from ambilm.models.attention import flex, sdpa, varlen
from ambilm.models.fast.upload import upload
from rehearsal import prices
from rehearsal.timeline import timeline


def install() -> None:
    flex.mask_tensors, flex.attend_by_block = _counted_mask, _flex
    sdpa.scaled_dot_product_attention = _sdpa
    varlen.upload, varlen.flash = _remembering_upload, _flash


class _Kernel(torch.autograd.Function):
    """Inputs and result are [batch, heads, slots, head width]. It keeps them all for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seconds: float
    ) -> Tensor:
        result = _by_slot(query)
        ctx.save_for_backward(query, key, value, bias, result)
        ctx.seconds = seconds
        timeline.run("attention", seconds + prices.KERNEL_FLOOR)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        seconds = prices.ATTENTION_BACKWARD * ctx.seconds + 3 * prices.KERNEL_FLOOR
        timeline.run("attention", seconds, 3)
        *inputs, bias, _ = ctx.saved_tensors
        return (
            *map(_by_slot, inputs),
            bias.new_empty(bias.shape) if ctx.needs_input_grad[3] else None,
            None,
        )


def _by_slot(like: Tensor) -> Tensor:
    """The kernels lay out results and gradients as [batch, slots, heads, head width]."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


_mask_tensors = flex.mask_tensors


def _counted_mask(example: Example, device: torch.device, window: int | None = None) -> list[Tensor]:
    """A mask on the meta device has no values, so count its visible blocks on the host."""
    mask = _mask_tensors(example, device, window)
    on_host = flex.block_mask(*_mask_tensors(example, torch.device("cpu"), window))
    vars(mask[0])["visible_blocks"] = int(on_host.to_dense().sum())
    return mask


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], _plain: Any) -> Tensor:
    q, k, v = (x.contiguous().transpose(0, 1)[None] for x in (query, key, value))
    width = 1 << (q.shape[3] - 1).bit_length()  # the kernel pads heads to a power of two
    flops = 4 * vars(mask[0])["visible_blocks"] * flex.BLOCK**2 * width * q.shape[1]
    seconds = flops / (prices.FLEX_FLOPS_NARROW if width <= 64 else prices.FLEX_FLOPS_WIDE)
    result: Tensor = _Kernel.apply(q, k, v, None, seconds)
    return result.squeeze(0).transpose(0, 1)


def _remembering_upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = upload(values, device)
    vars(tensor)["on_host"] = values
    return tensor


def _flash(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    """SDPA's own kernel, so each document has the price of an SDPA call, less the launch."""
    *edges, _, _, _, causal = arguments
    queries, keys = (64 * np.ceil(np.diff(vars(each)["on_host"]) / 64) for each in edges)
    # Under a causal mask, only the last square of a document's scores is partly skipped.
    pairs = queries * (keys - queries + queries / prices.CAUSAL_SAVING) if causal else queries * keys
    width = 32 * math.ceil(query.shape[2] / 32)  # the sizes that the kernel is built for
    seconds = 4 * float(pairs.sum()) * query.shape[1] * width / prices.SDPA_FLOPS
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    result: Tensor = _Kernel.apply(q, k, v, None, seconds)
    return result.squeeze(0).transpose(0, 1)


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
    result: Tensor = _Kernel.apply(q, k, v, mask, seconds)
    return result

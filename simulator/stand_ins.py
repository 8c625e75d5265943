"""The operators that only CUDA has, or that it computes in more precision, written from their definitions.

Each takes its operator's arguments as CPU tensors. It returns the operator's leading results, with None for
those that only the real backward kernel would read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Attention:
    """Attention on [..., heads, slots, width], in fp32."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    dropout: float
    seed: int
    diagonal: int | None
    """Under a causal mask, query i sees the keys up to i + `diagonal`."""
    bias: Tensor | None = None

    def forward(self) -> Tensor:
        weights, kept = self._weights()
        return (weights * kept) @ self._for_each_head(self.value)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients of the queries, the keys, the values and the bias."""
        weights, kept = self._weights()
        upstream = upstream.float()
        d_weights = (upstream @ self._for_each_head(self.value).mT) * kept
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        d_query = d_scores @ self._for_each_head(self.key) * self._factor
        d_key = d_scores.mT @ self.query.float() * self._factor
        d_value = (weights * kept).mT @ upstream
        d_key, d_value = (x.unflatten(-3, (self.key.shape[-3], -1)).sum(-3) for x in (d_key, d_value))
        return d_query, d_key, d_value, d_scores

    @property
    def _factor(self) -> float:
        return self.scale or self.query.shape[-1] ** -0.5

    def _for_each_head(self, grouped: Tensor) -> Tensor:
        return grouped.float().repeat_interleave(self.query.shape[-3] // grouped.shape[-3], -3)

    def _weights(self) -> tuple[Tensor, Tensor | float]:
        """Return the softmax of the scores, and what dropout multiplies it by."""
        scores = self.query.float() @ self._for_each_head(self.key).mT * self._factor
        if self.bias is not None:
            scores = scores + self.bias.float()
        if self.diagonal is not None:
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(self.diagonal + 1)
            scores = scores.masked_fill(hidden, -torch.inf)
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
        if not self.dropout:
            return weights, 1.0
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(self.seed))
        return weights, (draws >= self.dropout) / (1 - self.dropout)


def _new_seed() -> Tensor:
    """Draw dropout's seed. It reaches the backward pass in the place of the kernel's own generator state."""
    return torch.randint(2**31, ())


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    seed = _new_seed()
    attention = _Attention(query, key, value, scale, dropout, int(seed), 0 if causal else None)
    return attention.forward(), None, None, None, None, None, seed


def _flash_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    dropout, causal, seed, _offset = rest[-4:]
    attention = _Attention(query, key, value, scale, dropout, int(seed.flatten()[0]), 0 if causal else None)
    return attention.backward(upstream)[:3]


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    seed = _new_seed()
    attention = _Attention(query, key, value, scale, dropout, int(seed), 0 if causal else None, bias)
    return attention.forward(), None, seed


def _efficient_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _result: Tensor,
    _logsumexp: Tensor,
    seed: Tensor,
    _offset: Tensor,
    dropout: float,
    _wanted: list[bool],
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    diagonal = 0 if causal else None
    return _Attention(query, key, value, scale, dropout, int(seed), diagonal, bias).backward(upstream)


def _spans(
    whole: _Attention, query_edges: Tensor, key_edges: Tensor, most_queries: int, most_keys: int
) -> Iterator[tuple[slice, _Attention]]:
    """Cut [slots, heads, width] into sequences. Their causal masks are aligned at the bottom right."""
    for queries, keys in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        rows, columns = slice(*queries), slice(*keys)
        query, key, value = whole.query[rows], whole.key[columns], whole.value[columns]
        if len(query) > most_queries or len(key) > most_keys:
            raise ValueError("a sequence is longer than flash attention was told")
        span = replace(
            whole,
            query=query.transpose(0, 1),
            key=key.transpose(0, 1),
            value=value.transpose(0, 1),
            seed=whole.seed + rows.start,
            diagonal=None if whole.diagonal is None else len(key) - len(query),
        )
        yield rows, span


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor | None, ...]:
    *lengths, dropout, causal, _debug = rest
    seed = _new_seed()
    whole = _Attention(query, key, value, scale, dropout, int(seed), 0 if causal else None)
    results = [span.forward() for _, span in _spans(whole, *lengths)]
    return torch.cat(results, 1).transpose(0, 1), None, seed


def _varlen_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
    scale: float | None = None,
    **_: Any,
) -> list[Tensor]:
    _result, _logsumexp, *lengths, dropout, causal, seed, _offset = rest
    whole = _Attention(query, key, value, scale, dropout, int(seed.flatten()[0]), 0 if causal else None)
    parts = [span.backward(upstream[rows].transpose(0, 1))[:3] for rows, span in _spans(whole, *lengths)]
    return [torch.cat(gradients, 1).transpose(0, 1) for gradients in zip(*parts, strict=True)]


def _in_fp32(op: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU computes these in fp32 whatever their inputs are, and rounds only their results."""

    def run(*args: Any, out: Tensor | None = None, out_dtype: Any = None, **kwargs: Any) -> Any:
        wide = [x.float() if isinstance(x, Tensor) else x for x in args if not isinstance(x, torch.dtype)]
        result = op(*wide, **kwargs)
        return result if out is None else out.copy_(result)

    return run


def _rms_norm(states: Tensor, _shape: list[int], gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    factor = (states.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return states * factor * gain, factor


def _rms_norm_backward(
    upstream: Tensor, states: Tensor, _shape: list[int], factor: Tensor, gain: Tensor, _wanted: list[bool]
) -> tuple[Tensor, Tensor]:
    normed, d_normed = states * factor, upstream.float() * gain
    d_states = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * factor
    return d_states, (upstream * normed).flatten(0, -2).sum(0)


def _embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A GPU also returns each index's bag and each bag's size, which a CPU leaves to its backward pass."""
    sums = torch.ops.aten._embedding_bag(table, indices, offsets, *rest)[0]
    sizes = offsets.diff(append=offsets.new_tensor([len(indices)]))
    return sums, torch.repeat_interleave(sizes), sizes


STAND_INS: dict[str, Callable[..., Any]] = {
    "mm": _in_fp32(torch.mm),
    "addmm": _in_fp32(torch.addmm),
    "bmm": _in_fp32(torch.bmm),
    "native_layer_norm": _in_fp32(torch.native_layer_norm),
    "native_layer_norm_backward": _in_fp32(torch.ops.aten.native_layer_norm_backward),
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_flash_attention_forward": _varlen,
    "_flash_attention_backward": _varlen_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}

"""The visibility rule as a few attention calls: one per document, by the fastest kernel that fits it."""

import itertools
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ambilm.example import NEVER, Example, Ints
from ambilm.models.fast.upload import upload


class Pattern(Enum):
    """A document's attention mask. Only `DENSE` needs it as a tensor, which rules out the fastest kernels."""

    FULL = auto()  # bidirectional
    PREFIX = auto()  # causal, after a prefix that sees itself; a prefix of one is plainly causal
    REVERSED = auto()  # causal from right to left
    DENSE = auto()


@dataclass(frozen=True)
class Segment:
    """`count` adjacent documents of one length and pattern."""

    pattern: Pattern
    length: int
    count: int = 1
    prefix: int = 1
    mask: Tensor | None = None
    """For `DENSE`: [length, keys], True where a query sees a key. Later keys are seen by nothing."""


def split_documents(example: Example) -> list[slice]:
    """Each document's slots."""
    starts = np.append(0, np.flatnonzero(np.diff(example.document)) + 1)
    if len(np.unique(example.document[starts])) < len(starts):
        raise ValueError("the slots of a document must be adjacent")
    if (np.minimum.reduceat(example.horizon, starts) < np.minimum.reduceat(example.reveal, starts)).any():
        raise ValueError("every slot must see at least one slot of its document")
    return list(itertools.starmap(slice, itertools.pairwise([*starts.tolist(), len(example)])))


def split_segments(
    example: Example, device: torch.device, dense: bool = False, window: int | None = None
) -> list[Segment]:
    """One segment per attention call. `dense` gives every document an explicit mask."""
    segments: list[Segment] = []
    for slots in split_documents(example):
        reveal, horizon = example.reveal[slots], example.horizon[slots]
        if window is not None and np.ptp(example.positions[slots]) > window:
            segment, at = _dense(reveal, horizon, device), upload(example.positions[slots], device)
            assert segment.mask is not None
            segment.mask.logical_and_(near(at[:, None], at[: segment.mask.shape[1]], window))
        else:
            segment = (None if dense else _recognise(reveal, horizon)) or _dense(reveal, horizon, device)
        _append(segments, segment)
    return segments


def near(a: Tensor, b: Tensor, window: int) -> Tensor:
    """Whether two positions are at most `window` apart. Their difference would take eight bytes a pair."""
    return (b >= a - window) & (b <= a + window)


def unmasked_segments(example: Example, documents: list[slice]) -> list[Segment] | None:
    """The same, or None if a document needs a mask."""
    segments: list[Segment] = []
    for slots in documents:
        if (segment := _recognise(example.reveal[slots], example.horizon[slots])) is None:
            return None
        _append(segments, segment)
    return segments


def _append(segments: list[Segment], segment: Segment) -> None:
    if segments and segment.mask is None and replace(segments[-1], count=1, mask=None) == segment:
        segment = replace(segment, count=segments.pop().count + 1)
    segments.append(segment)


def _recognise(reveal: Ints, horizon: Ints) -> Segment | None:
    """The segment of one document, if its pattern needs no mask tensor."""
    length, steps = len(reveal), np.diff(reveal)
    if reveal.max() <= horizon.min():
        return Segment(Pattern.FULL, length)
    if (steps >= 0).all():
        seen = np.searchsorted(reveal, horizon, "right")
        if np.array_equal(seen, np.maximum(np.arange(1, length + 1), seen[0])):
            return Segment(Pattern.PREFIX, length, prefix=int(seen[0]))
    if (steps < 0).all() and np.array_equal(reveal, horizon):
        return Segment(Pattern.REVERSED, length)
    return None


def _dense(reveal: Ints, horizon: Ints, device: torch.device) -> Segment:
    keys = np.flatnonzero(reveal != NEVER)[-1] + 1
    mask = upload(reveal[:keys], device) <= upload(horizon, device)[:, None]
    return Segment(Pattern.DENSE, len(reveal), mask=mask)


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool = False
) -> Tensor:
    """torch's SDPA on [documents, heads, length, head width], kept off its two slow GPU kernels."""
    group = query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu and (mask is not None or query.dtype == torch.float32):
        # Only flash attention takes grouped heads, and it takes neither. SDPA would keep all the scores.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    # An H100 prefers cuDNN's kernel, which builds a plan for every new shape, and most documents are one.
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return scaled_dot_product_attention(query, key, value, mask, dropout, causal, enable_gqa=group > 1)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: list[Segment], dropout: float
) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    if len(segments) == 1:
        return _attend(query, key, value, segments[0], dropout)
    sizes = [segment.length * segment.count for segment in segments]
    pieces = zip(query.split(sizes), key.split(sizes), value.split(sizes), segments, strict=True)
    return torch.cat([_attend(*piece, dropout) for piece in pieces])


def _attend(query: Tensor, key: Tensor, value: Tensor, segment: Segment, dropout: float) -> Tensor:
    q, k, v = (x.unflatten(0, (segment.count, -1)).transpose(1, 2) for x in (query, key, value))

    def call(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        return sdpa(q, k, v, segment.mask, dropout, causal).transpose(1, 2)  # [count, length, heads, width]

    if segment.mask is not None:
        keys = segment.mask.shape[1]
        result = call(q, k[:, :, :keys], v[:, :, :keys])
    elif segment.pattern is Pattern.REVERSED:
        result = call(q.flip(2), k.flip(2), v.flip(2), causal=True).flip(1)
    else:
        result = call(q, k, v, causal=segment.pattern is Pattern.PREFIX)
    if (p := segment.prefix) > 1:
        # `is_causal` aligns top-left, so the causal call above had to cover the prefix's queries too.
        result = torch.cat([call(q[:, :, :p], k[:, :, :p], v[:, :, :p]), result[:, p:]], 1)
    return result.flatten(0, 1)

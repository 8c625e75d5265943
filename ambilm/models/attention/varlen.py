"""Flash attention over documents of different lengths: one GPU kernel a pattern, with dropout and no padding.

torch's public `varlen_attn` has no dropout, so this calls the private operator behind it and behind SDPA.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ambilm.example import Ints
from ambilm.models.attention.sdpa import Pattern, Segment
from ambilm.models.fast.upload import upload


@dataclass(frozen=True)
class _Spans:
    """Stretches of slots, which the kernel wants end to end."""

    slots: Tensor | None
    """None if they are all the slots."""
    edges: Tensor
    longest: int

    def pick(self, x: Tensor) -> Tensor:
        return x if self.slots is None else x.index_select(0, self.slots)


class Varlen:
    """At most two calls. The bidirectional one has every prefix, and the causal one all that follows.

    The kernel aligns a causal mask at the bottom right, so those queries see their prefix too.
    """

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        counts = [segment.count for segment in segments]
        lengths = np.repeat([segment.length for segment in segments], counts)
        prefixes = np.repeat([_bidirectional_part(segment) for segment in segments], counts)
        stops = lengths.cumsum()
        starts, middles = stops - lengths, stops - lengths + prefixes
        order: list[Ints] = []

        def spans(first: Ints, last: Ints, queries: bool) -> _Spans:
            edges = np.append(0, (last - first).cumsum())
            slots = np.arange(edges[-1]) + (first - edges[:-1]).repeat(last - first)
            if queries:
                order.append(slots)
            # Told that no span is longer than 1, the kernel would take a route that is meant for decoding.
            longest = max(int((last - first).max()), 2)
            index = upload(slots, device) if len(slots) < stops[-1] else None
            return _Spans(index, upload(edges.astype(np.int32), device), longest)

        self.calls = [
            (spans(first[used], last[used], True), spans(starts[used], last[used], False), causal)
            for first, last, causal in ((starts, middles, False), (middles, stops, True))
            if (used := first < last).any()
        ]
        self.back = upload(np.concatenate(order).argsort(), device) if len(order) > 1 else None


def fits(segments: list[Segment]) -> bool:
    return all(segment.pattern in (Pattern.FULL, Pattern.PREFIX) for segment in segments)


def attend_by_span(query: Tensor, key: Tensor, value: Tensor, varlen: Varlen, dropout: float) -> Tensor:
    """All three inputs and the result are [slots, heads, head width]."""
    results = [
        flash(
            q.pick(query), k.pick(key), k.pick(value), q.edges, k.edges, q.longest, k.longest, dropout, causal
        )
        for q, k, causal in varlen.calls
    ]
    return results[0] if varlen.back is None else torch.cat(results).index_select(0, varlen.back)


def flash(*arguments: Tensor | float) -> Tensor:
    result: Tensor = torch.ops.aten._flash_attention_forward(*arguments, return_debug_mask=False)[0]
    return result


def _bidirectional_part(segment: Segment) -> int:
    """A single slot is causal too, which usually saves a call."""
    length = segment.length if segment.pattern is Pattern.FULL else segment.prefix
    return length if length > 1 else 0

"""Chooses a micro-batch's attention kernel, and holds the masks and indices that all its layers share."""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ambilm.example import Example
from ambilm.models.attention import flex, relative_buckets, varlen
from ambilm.models.attention.buckets import Buckets, attend_by_bucket, seen_slots
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.products import TiledDocument, attend_by_product
from ambilm.models.attention.relative import Tiling, attend_by_tile
from ambilm.models.attention.relative_buckets import RelativeBuckets, attend_by_relative_bucket
from ambilm.models.attention.sdpa import (
    Pattern,
    Segment,
    attend_by_segment,
    split_documents,
    split_segments,
    unmasked_segments,
)
from ambilm.models.fast.paths import PLAIN, FastPath, FastPaths
from ambilm.models.fast.upload import upload


class AttentionPlan:
    """`heads` is this rank's number. With a KV cache, the example is appended to it and no fast path runs."""

    def __init__(
        self,
        example: Example,
        heads: int,
        device: torch.device,
        fast: FastPaths,
        cache: KVCache | None = None,
    ) -> None:
        self._example, self._heads, self._device = example, heads, device
        self._fast = fast if cache is None else PLAIN
        self._documents = split_documents(example) if cache is None else []
        self._cache_mask = None if cache is None else upload(cache.admit(example), device)
        self._keys = example if cache is None else cache
        self.reach = int(np.ptp(self._keys.positions))
        """Relative attention's table of distances must run from `-reach` to `reach`."""
        self._window: int | None = None
        self._narrowed: dict[int, AttentionPlan] = {}

    def within(self, window: int | None) -> "AttentionPlan":
        """The plan of layers in which a slot also sees no further than `window` positions."""
        if window is None or window >= self.reach:
            return self
        if window not in self._narrowed:
            plan = self._narrowed[window] = copy.copy(self)
            for name, member in vars(AttentionPlan).items():
                if isinstance(member, cached_property):
                    vars(plan).pop(name, None)
            plan._window, plan._narrowed = window, {}
            if self._cache_mask is not None:
                near = np.abs(self._example.positions[:, None] - self._keys.positions) <= window
                plan._cache_mask = self._cache_mask & upload(near, self._device)
        return self._narrowed[window]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """All three inputs and the result are [slots, heads, head width]."""
        fast = self._fast
        if FastPath.TILED_ATTENTION in fast and query.dtype == torch.bfloat16 and not dropout:
            return attend_by_product(query, key, value, self._tiled)
        if fast and not self._uniform:
            if FastPath.FLEX_ATTENTION in fast and not dropout:
                return flex.attend_by_block(query, key, value, self._blocks, self._attend_plainly)
            if FastPath.VARLEN_ATTENTION in fast and self._varlen:
                return varlen.attend_by_span(query, key, value, self._varlen, dropout)
            if FastPath.BATCHED_ATTENTION in fast:
                return attend_by_bucket(query, key, value, self._buckets, dropout)
        return self._attend_plainly(query, key, value, dropout)

    def prepare(self) -> None:
        """Make FlexAttention's tables now, and not when the first layer asks for them."""
        if FastPath.FLEX_ATTENTION in self._fast and not self._uniform:
            _ = self._blocks

    def attend_relative(
        self,
        queries: tuple[Tensor, Tensor, Tensor],
        key: Tensor,
        value: Tensor,
        distances: Tensor,
        dropout: float,
    ) -> Tensor:
        """The tensors are those of `attend_by_tile`."""
        if FastPath.BATCHED_ATTENTION in self._fast and self._relative_buckets:
            return attend_by_relative_bucket(queries, key, value, distances, self._relative_buckets, dropout)
        return attend_by_tile(queries, key, value, distances, self._tiling, dropout)

    def _attend_plainly(self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
        return attend_by_segment(query, key, value, self._segments, dropout)

    def _split(self, dense: bool) -> list[Segment]:
        if self._cache_mask is not None:
            return [Segment(Pattern.DENSE, len(self._example), mask=self._cache_mask)]
        return split_segments(self._example, self._device, dense, self._window)

    @cached_property
    def _segments(self) -> list[Segment]:
        return self._split(dense=False)

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling(self._split(dense=True), self._example, self._keys, self._heads, self.reach)

    @cached_property
    def _unmasked(self) -> list[Segment] | None:
        return None if self._window else unmasked_segments(self._example, self._documents)

    @cached_property
    def _uniform(self) -> bool:
        """Whether the documents are alike, so that one call of SDPA's fastest kernel takes them all."""
        lengths = {slots.stop - slots.start for slots in self._documents}
        return len(lengths) == 1 and len(self._unmasked or ()) == 1

    @cached_property
    def _blocks(self) -> list[Tensor]:
        return flex.mask_tensors(self._example, self._device, self._window)

    @cached_property
    def _varlen(self) -> varlen.Varlen | None:
        segments = self._unmasked
        return varlen.Varlen(segments, self._device) if segments and varlen.fits(segments) else None

    @cached_property
    def _buckets(self) -> Buckets:
        queries = [np.arange(slots.start, slots.stop) for slots in self._documents]
        keys = [seen_slots(self._example, slots) for slots in self._documents]
        return Buckets(self._example, queries, keys, self._heads, self._device, window=self._window)

    @cached_property
    def _relative_buckets(self) -> RelativeBuckets | None:
        if not relative_buckets.fits(self._example, self._documents):
            return None
        return RelativeBuckets(self._example, self._documents, self._heads, self._device, self.reach)

    @cached_property
    def _tiled(self) -> list[TiledDocument]:
        return [TiledDocument(self._example, slots, self._window) for slots in self._documents]

"""An `Example` made ready for one forward pass: tensors on the device, and a plan for attention."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ambilm.errors import UserError
from ambilm.example import MEMORY, UNUSED, Example, Ints, Targets, head_of, join_targets, pack
from ambilm.models.attention import flex
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.attention.positions import sinusoid
from ambilm.models.config import ModelSpec
from ambilm.models.fast.elementwise import SLOT_BLOCK
from ambilm.models.fast.paths import PLAIN, FastPath, FastPaths
from ambilm.models.fast.upload import upload
from ambilm.models.flops import slots_read
from ambilm.models.heads.base import HeadTargets, make_head
from ambilm.models.placement import Placement

# The last layer skips the slots that no head reads, unless they read more than this share. Then picking
# the slots out would cost more than it saves.
_NARROW_BELOW = 0.9


class Batch:
    """A micro-batch as one flat sequence of slots. `tokens`, `positions` and `types` are [slots].

    `seed` decides every dropout mask. Making a batch calls no collective, so another thread may do it.
    """

    def __init__(
        self,
        example: Example,
        spec: ModelSpec,
        placement: Placement,
        device: torch.device,
        *,
        seed: tuple[int, ...] = (0,),
        recalled: Mapping[int, Tensor] | None = None,
        cache: KVCache | None = None,
        fast: FastPaths = PLAIN,
    ) -> None:
        _check_ranges(example, spec)
        self.device, self.cache, self._seed, self._tensor_rank = device, cache, seed, placement.tensor_rank
        self.fast, self._config = fast, spec.config
        self._waves: dict[float, Tensor] = {}
        slot_block = SLOT_BLOCK if FastPath.COMPILED_LAYERS in fast else 1
        blocks = cache is None and FastPath.FLEX_ATTENTION in fast
        multiple = (flex.BLOCK if blocks else slot_block) * (
            placement.tensor_size if placement.sequence else 1
        )
        least = 2 * flex.BLOCK if blocks else 1  # a single block would be compiled separately
        if padding := multiple * math.ceil(max(len(example), least) / multiple) - len(example):
            # A document of its own, which nothing sees. It takes the pattern that needs no further kernel.
            reveal, relative = None if example.reveal.any() else 0, spec.config.positions == "relative"
            filler = Example.of(np.zeros(padding), reveal=reveal, positions=None if relative else 0)
            example = pack([example, filler])

        tokens = (
            spec.imported.with_own_start(example.tokens, example.positions)
            if spec.imported
            else example.tokens
        )
        self.tokens, self.positions, self.types = map(self._put, (tokens, example.positions, example.types))
        self.attention = AttentionPlan(
            example, spec.config.heads // placement.tensor_size, device, fast, cache
        )

        self.memory_slots = self._put(np.flatnonzero(example.tokens == MEMORY))
        self.keep = self._put(example.keep)
        self.recalled = recalled or {}
        """XLNet's memory coming in: layer -> [`MEMORY` slots, width]."""
        self.kept: dict[int, Tensor] = {}
        """XLNet's memory going out, which the forward pass fills in: layer -> [`keep` slots, width]."""

        self.logits: dict[str, Tensor] | None = None
        """Set it to {} for a forward pass that puts each head's logits here, and takes no loss."""

        read = slots_read(example)
        if 0 not in read[:1]:  # there must be at least one: Megatron cannot reshape no slots
            read = np.append(0, read)
        read = np.pad(read, (0, -len(read) % slot_block), "edge")
        narrow = len(read) < _NARROW_BELOW * len(example) and not placement.sequence
        self.read = self._put(read) if narrow else None
        """The only slots that the last layer has to finish, or None for all."""
        self._targets = example.targets
        self.weights = {term: self._put(targets.weight) for term, targets in example.targets.items()}
        self.heads = {head: self._head_targets(head, read if narrow else None) for head in spec.heads}

    def scale_terms(self, scales: Mapping[str, float]) -> None:
        """Multiply each term's weighted losses by its scale, in the total that is differentiated."""
        for head, targets in self.heads.items():
            terms = self._terms(head)
            parts = [each.weight.astype(np.float64) * scales[term] for term, each in terms.items()]
            if parts:
                self.heads[head] = replace(targets, scale=self._put(np.concatenate(parts).astype(np.float32)))

    def rotary_waves(self, base: float, dtype: torch.dtype) -> Tensor:
        """Return the rotary sines and cosines, [slots, head width], which all layers of one base share."""
        if base not in self._waves:
            waves = sinusoid(self.positions, self._config.head_width, base, self._config.rotary_scaling)
            self._waves[base] = waves.to(dtype)
        return self._waves[base]

    def by_term(self, by_head: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Divide each head's per-target results among its terms."""
        result: dict[str, Tensor] = {}
        for head, values in by_head.items():
            if terms := self._terms(head):
                result |= zip(terms, values.split([len(targets) for targets in terms.values()]), strict=True)
        return result

    def reseed(self, *site: int, divided: bool) -> None:
        """Make the next dropout masks a pure function of the batch's seed and of `site`.

        So no generator state needs saving, for recomputation or in a checkpoint. Tensor ranks draw the
        same masks, unless the activations are `divided` among them.
        """
        entropy = (*self._seed, *site, self._tensor_rank + 1 if divided else 0)
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))

    def _terms(self, head: str) -> dict[str, Targets]:
        return {term: targets for term, targets in self._targets.items() if head_of(term) == head}

    def _head_targets(self, head: str, read: Ints | None) -> HeadTargets:
        """If the last layer returns only the slots in `read`, `at` is renumbered to index those."""
        terms = self._terms(head)
        joined = join_targets([(each, 0) for each in terms.values() or [Targets.of([], [])]])
        at = (
            joined.at
            if read is None
            else np.where(joined.at == UNUSED, UNUSED, np.searchsorted(read, joined.at))
        )
        return HeadTargets(*map(self._put, (at, joined.label, joined.offset, joined.weight)))

    def _put(self, values: Any) -> Tensor:
        return upload(values, self.device)


def _check_ranges(example: Example, spec: ModelSpec) -> None:
    """A vocabulary-parallel lookup would turn an id out of range into zeros, silently."""
    if example.tokens.max(initial=0) >= spec.vocab_size:
        raise UserError(
            f"Token {example.tokens.max()} is outside the model's vocabulary of {spec.vocab_size}."
        )
    if spec.config.positions == "learned" and example.positions.max(initial=0) >= spec.max_positions:
        raise UserError(f"The model reads at most {spec.max_positions} positions, and this text is longer.")
    for term, targets in example.targets.items():
        head = spec.heads.get(head_of(term))
        if head is None:
            raise UserError(f"The model has no '{head_of(term)}' head.")
        if make_head(head).predicts_tokens and targets.label.max(initial=0) >= spec.output_size:
            raise UserError(f"The model does not predict token {targets.label.max()}.")

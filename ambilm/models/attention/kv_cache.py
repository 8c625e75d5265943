"""The keys and values of slots already run, for generation."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ambilm.example import Bools, Example, Ints


def _no_slots() -> Ints:
    return np.zeros(0, np.int64)


@dataclass
class KVCache:
    """Each example run with a cache is appended to it, and sees the earlier slots by the usual rule.

    Document ids are matched as they are, so each continuation of a batch or a beam keeps its own.
    """

    document: Ints = field(default_factory=_no_slots)
    reveal: Ints = field(default_factory=_no_slots)
    positions: Ints = field(default_factory=_no_slots)
    types: Ints = field(default_factory=_no_slots)
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.document)

    def admit(self, example: Example) -> Bools:
        """Append the example's slots, and return their attention mask: [new slots, all slots]."""
        self.document = np.concatenate([self.document, example.document])
        self.reveal = np.concatenate([self.reveal, example.reveal])
        self.positions = np.concatenate([self.positions, example.positions])
        self.types = np.concatenate([self.types, example.types])
        together: Bools = self.document == example.document[:, None]
        return together & (self.reveal <= example.horizon[:, None])

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append a layer's keys and values, [new slots, heads, head width], and return all that it has."""
        if layer in self.layers:
            key, value = torch.cat([self.layers[layer][0], key]), torch.cat([self.layers[layer][1], value])
        self.layers[layer] = key, value
        return key, value

    def select(self, slots: Ints, document: ArrayLike | None = None) -> "KVCache":
        """A cache of these slots, which may repeat, under new document ids if given."""
        ids = self.document[slots] if document is None else np.full(len(slots), document, np.int64)
        index = torch.from_numpy(slots)
        layers = {layer: (key[index], value[index]) for layer, (key, value) in self.layers.items()}
        return KVCache(ids, self.reveal[slots], self.positions[slots], self.types[slots], layers)

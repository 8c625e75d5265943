"""Whole, layout-free parameters: drawn from a seed, or taken from another model."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ambilm.errors import UserError
from ambilm.models.config import ModelSpec
from ambilm.models.parameters import parameter_specs
from ambilm.models.parametrisation import initial_draw

Weights = Mapping[str, Tensor]
"""Named as in `parameter_specs`. Usually lazy, so that no process holds more than one tensor of it."""

_GROWING_TABLES = ("words.weight", "output.weight", "positions.weight", "types.weight", "decoder.bias")


class LazyWeights(Mapping[str, Tensor]):
    """Calls `fetch(name)` at every lookup, and keeps nothing."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        self._names, self._fetch = dict.fromkeys(names), fetch

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def initial_weights(spec: ModelSpec, seed: int, start: Weights | None = None) -> Weights:
    """The tensors of the starting model `start`, if any, and the rest drawn from `seed`.

    Each tensor has a generator of its own, so it depends on neither the layout nor the other tensors.
    """
    specs = parameter_specs(spec)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        if not (drawn := initial_draw(name, specs, spec.config)):
            return torch.zeros(shape)
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if drawn.distribution == "uniform":
            return torch.from_numpy(rng.random(shape, np.float32)).sub_(0.5).mul_(math.sqrt(12) * drawn.std)
        return torch.from_numpy(rng.standard_normal(shape, np.float32)).mul_(drawn.std)

    return fitted_weights(spec, start or {}, draw)


def fitted_weights(
    spec: ModelSpec, start: Weights, fill: Callable[[str, tuple[int, ...]], Tensor]
) -> Weights:
    """Another model's tensors in this one's shapes.

    `fill` gives those that it lacks, and the rows that a table has gained for a mask token or segment types.
    """
    specs = parameter_specs(spec)

    def fetch(name: str) -> Tensor:
        shape = specs[name].shape
        if name not in start:
            return fill(name, shape)
        given = start[name].float()
        if given.shape == shape:
            return given
        if not name.endswith(_GROWING_TABLES) or given.shape[1:] != shape[1:]:
            raise UserError(f"{name} is {tuple(given.shape)} in the starting model, but {shape} in this one.")
        return torch.cat([given[: shape[0]], fill(name, shape)[len(given) :]])

    return LazyWeights(specs, fetch)


def with_unremarkable_rows(weights: Weights, spec: ModelSpec, origin: ModelSpec) -> Weights:
    """The ids that `spec` predicts and its `origin` did not start near the mean logit of the others.

    Their small random rows would give logits near 0, which beside GPT-2's of -100 take all the probability.
    """
    if (known := origin.output_size) >= spec.output_size:
        return weights
    output = "output.weight" if "output.weight" in weights else "words.weight"

    def fetch(name: str) -> Tensor:
        tensor = weights[name]
        if name != output and not name.endswith("decoder.bias"):
            return tensor
        return torch.cat([tensor[:known], tensor[known:] + tensor[:known].mean(0)])

    return LazyWeights(weights, fetch)

"""Dividing work among ranks and forward passes, so that neither can change a result."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ambilm.distributed.world import World
from ambilm.example import Ints

T = TypeVar("T")
R = TypeVar("R")


def batches(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Runs of items whose sizes fit `budget`. One that exceeds it goes alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and used + size(item) > budget:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def map_across_ranks(world: World, items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]) -> list[R]:
    """One result for each item, in order, on every rank. No item is repeated to even out the shares."""
    shares = world.on_each_rank(lambda: work(items[world.rank :: world.size]))
    return [shares[index % world.size][index // world.size] for index in range(len(items))]


def generator_for(tokens: Ints, seed: int) -> np.random.Generator:
    """Draws that depend on a text, and not on where or when it is run."""
    return np.random.default_rng([seed, zlib.crc32(tokens.astype("<i8").tobytes())])

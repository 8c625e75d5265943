"""Dividing work among ranks and forward passes, so that neither can change a result."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ambilm.errors import AmbilmError
from ambilm.example import Ints

if TYPE_CHECKING:
    from ambilm.distributed.world import World

T = TypeVar("T")
R = TypeVar("R")


def batches(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to at most `budget`. A larger item gets a batch to itself."""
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


def map_across_ranks(
    world: "World", items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]
) -> list[R]:
    """Each rank does `work` on its share of `items`, and all get one result for each item, in order."""
    shares = world.on_each_rank(lambda: work(items[world.rank :: world.size]))
    return [shares[index % world.size][index // world.size] for index in range(len(items))]


def require_same_prompts(world: "World", prompts: Iterable[object]) -> None:
    """Ranks divide the prompts by index, so if their lists differed, scores would meet the wrong labels."""
    checksum = 0
    for prompt in prompts:
        checksum = zlib.crc32(ascii(prompt).encode(), checksum)
    if len(set(world.gather(checksum))) > 1:
        cause = "as after an unseeded shuffle or a loop over a set"
        raise AmbilmError(f"The ranks made different prompts, {cause}. Evaluate on one process.")


def rng_for(tokens: Ints, seed: int) -> np.random.Generator:
    """A generator seeded by the text, so that its draws depend on neither the rank nor the batch."""
    return np.random.default_rng([seed, zlib.crc32(tokens.astype("<i8").tobytes())])

"""Making a step's micro-batches and counting their FLOPs, ahead of need and off the training thread."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ambilm.example import Example, pack
from ambilm.models.batch import Batch
from ambilm.models.config import ModelSpec
from ambilm.models.fast.paths import FastPaths
from ambilm.models.flops import training_flops
from ambilm.models.placement import Placement

Seed = tuple[int, int]
"""The run's seed and the number of steps done, which decide dropout's masks."""


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    rows: dict[int, Example]
    """The rows that were packed into it, by their index in the global batch."""
    tokens: int
    flops: int


class Batcher:
    """A batcher cuts a rank's rows, which start at `first_lane`, into micro-batches of `size` rows."""

    def __init__(
        self,
        spec: ModelSpec,
        placement: Placement,
        device: torch.device,
        fast: FastPaths,
        first_lane: int,
        size: int,
    ) -> None:
        self._spec, self._placement, self._device, self._fast = spec, placement, device, fast
        self._first_lane, self._size = first_lane, size
        self._started: dict[tuple[int, Seed], tuple[Sequence[Example], Future[list[MicroBatch]]]] = {}
        self._thread = ThreadPoolExecutor(1, "batches", initializer=self._enter_device)

    def start(self, rows: Sequence[Example], count: int, seed: Seed) -> None:
        """Begin the work of `take` in the thread."""
        # The entry holds the rows, so no other list can get their id.
        self._started[id(rows), seed] = rows, self._thread.submit(self._make, rows, count, seed)

    def take(self, rows: Sequence[Example], count: int, seed: Seed) -> list[MicroBatch]:
        """Return the micro-batches of these rows, and make them now if none were started.

        There are exactly `count`, the last ones maybe empty, since every replica must join every collective.
        """
        started = self._started.pop((id(rows), seed), None)
        return started[1].result() if started else self._make(rows, count, seed)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._started.clear()

    def _enter_device(self) -> None:
        """A new thread starts on GPU 0, and pinning memory would give every rank a context there."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _make(self, rows: Sequence[Example], count: int, seed: Seed) -> list[MicroBatch]:
        spec, micro_batches = self._spec, []
        for start in range(0, count * self._size, self._size):
            part, lane = rows[start : start + self._size], self._first_lane + start
            example = pack(part)
            batch = Batch(example, spec, self._placement, self._device, fast=self._fast, seed=(*seed, lane))
            for window in {spec.config.window_of(layer) for layer in range(spec.config.layers)}:
                batch.attention.within(window).prepare()
            flops = training_flops(spec, example)
            micro_batches.append(MicroBatch(batch, dict(enumerate(part, lane)), example.inputs, flops))
        return micro_batches

"""Three clocks that advance in the recorded order: the host, the compute stream and the collectives' stream.

There is one `timeline` in a process. A stand-in for a kernel charges it, inside `timeline.unpriced()`.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rehearsal import prices


class Timeline:
    def __init__(self) -> None:
        self.host = self.compute = self.network = 0.0
        self.totals: defaultdict[str, float] = defaultdict(float)
        """Seconds of the compute stream by kind, waiting included, so that they add up to `compute`."""
        self.counts: defaultdict[str, float] = defaultdict(float)
        self.pricing = True
        self.launch_seconds = prices.LAUNCH
        """The host's time for each launch, which includes the Python that leads up to it."""

    def kernel(self, kind: str, moved: int, launches: int = 1, flops: float = 0) -> None:
        """Kernels that read and write `moved` bytes in all. A product takes the longer of its two limits."""
        work = max(moved / prices.MEMORY_BANDWIDTH, flops / prices.PRODUCT_FLOPS)
        self.run(kind, launches * prices.KERNEL_FLOOR + work, launches)

    def run(self, kind: str, seconds: float, launches: int = 1) -> None:
        """Queue work on the compute stream."""
        self._launch(launches)
        self._stall("idle", self.host)
        self.compute += seconds
        self.totals[kind] += seconds
        self.host = max(self.host, self.compute - prices.HOST_LEAD)

    def collective(self, seconds: float) -> float:
        """Start after all the work queued so far, and return when it ends. Only `wait` holds compute up."""
        self._launch(1)
        self.network = max(self.network, self.compute, self.host) + seconds
        self.counts["collective_s"] += seconds
        return self.network

    def wait(self, end: float) -> None:
        """Later kernels start after a collective has ended. The host goes on."""
        self._stall("idle", min(self.host, end))
        self._stall("communication", end)

    def synchronise(self) -> None:
        """The host reads a value from the device."""
        self._stall("idle", self.host)
        self.host = self.compute
        self.counts["host_syncs"] += 1

    @contextmanager
    def unpriced(self) -> Iterator[None]:
        """Operations in here take memory as usual, but no time: the caller charges for them."""
        before, self.pricing = self.pricing, False
        try:
            yield
        finally:
            self.pricing = before

    def _launch(self, launches: int) -> None:
        self.host += self.launch_seconds * launches
        self.counts["host_s"] += self.launch_seconds * launches
        self.counts["launches"] += launches

    def _stall(self, kind: str, until: float) -> None:
        if until > self.compute:
            self.totals[kind] += until - self.compute
            self.compute = until


timeline = Timeline()

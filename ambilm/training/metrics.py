"""The counters and speeds in a line of `metrics.jsonl`."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from ambilm.distributed.world import World
from ambilm.runs.checkpoints import Counters
from ambilm.training.engine.engine import StepResult
from ambilm.training.peaks import peak_tflops

T = TypeVar("T")


class Meter:
    """Keeps the run's counters, and times the steps between two logged lines."""

    def __init__(self, world: World, counters: Counters) -> None:
        self._world, self.counters = world, counters.model_copy()
        self._card = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else None
        self._peak_tflops = peak_tflops(self._card) if self._card else None
        self.restart_clock()

    def explain_missing_mfu(self, log: Callable[[str], None]) -> None:
        """Tell `log` if the device is a GPU whose peak is not known."""
        if self._card is not None and self._peak_tflops is None:
            log(f'The GPU "{self._card}" has no known peak, so the metrics have flops_per_s but no mfu.')

    def restart_clock(self) -> None:
        """Speeds cover the time since the last line, less any validation and saving after it."""
        self._since, self._before = time.perf_counter(), (self.counters.tokens, self.counters.flops)
        self._steps, self._waited = 0, 0.0

    def waiting_for(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass the batches on, adding the time spent waiting for each to `data_wait`."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def count(self, outcome: StepResult, skipped: bool) -> None:
        self.counters.tokens += outcome.tokens
        self.counters.flops += outcome.flops
        self.counters.skipped += skipped
        self.counters.skipped_in_a_row = self.counters.skipped_in_a_row + 1 if skipped else 0
        self._steps += 1

    def line(self, step: int, outcome: StepResult, grad_norm: float, lr: float) -> dict[str, Any]:
        seconds, device = time.perf_counter() - self._since, self._world.device
        line = {
            "step": step,
            **loss_fields("loss", outcome),
            "grad_norm": _finite(grad_norm),
            "lr": lr,
            "tokens": self.counters.tokens,
            "flops": self.counters.flops,
            "skipped": self.counters.skipped,
            "tokens_per_s": (self.counters.tokens - self._before[0]) / seconds,
            "flops_per_s": (self.counters.flops - self._before[1]) / seconds,
            "seconds_per_step": seconds / self._steps,
            "data_wait": self._waited / seconds,
            "peak_memory": _peak_memory(device),
            "time": time.time(),
        }
        if self._peak_tflops:
            line["mfu"] = line["flops_per_s"] / (self._peak_tflops * 1e12 * self._world.size)
        self.restart_clock()
        return line


def loss_fields(name: str, outcome: StepResult) -> dict[str, Any]:
    """The total, and each term apart unless the token head is all there is."""
    terms = (
        {} if outcome.terms.keys() == {"token"} and outcome.terms["token"] == outcome.loss else outcome.terms
    )
    return {name: _finite(outcome.loss)} | {f"{name}/{term}": _finite(loss) for term, loss in terms.items()}


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where `ru_maxrss` includes the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

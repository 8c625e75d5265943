"""The fast paths, and the rule that one runs only after it has matched the plain path on every rank."""

from collections.abc import Callable, Mapping
from enum import Enum

import torch

from ambilm.io.progress import say


class FastPath(Enum):
    """The values are what the log calls them."""

    FLEX_ATTENTION = "FlexAttention"
    VARLEN_ATTENTION = "variable-length flash attention"
    BATCHED_ATTENTION = "attention batched across documents"
    TILED_ATTENTION = "attention as tiled products"
    COMPILED_LAYERS = "compiled layers"
    COMPILED_LOSS = "compiled loss"
    DIRECT_ACCUMULATION = "weight gradients added straight into fp32"
    OVERLAPPED_REDUCTION = "reduction during the backward pass"
    BACKGROUND_CHECKPOINTS = "checkpoints written in the background"


FastPaths = frozenset[FastPath]
PLAIN: FastPaths = frozenset()

Probe = Callable[[], None]
"""Runs a fast path and the plain one on the same inputs, and raises if it fails or they differ.

It may fail half way on one rank alone, so it must call no collective after anything that can.
"""
Gather = Callable[[str | None], list[str | None]]


def verified(probes: Mapping[FastPath, Probe], gather: Gather = lambda x: [x], rank: int = 0) -> FastPaths:
    """The paths whose probe passes on every rank. All ranks must call this with the same paths."""
    passed = set()
    for path, probe in probes.items():
        failures = [(index, reason) for index, reason in enumerate(gather(_failure(probe))) if reason]
        if not failures:
            passed.add(path)
        elif rank == 0:
            index, reason = failures[0]
            say(f"warning: going on without {path.value}, which failed its check on rank {index}: {reason}")
    return frozenset(passed)


def describe(paths: FastPaths) -> str:
    return ", ".join(path.value for path in FastPath if path in paths) or "none"


def first_line(error: Exception) -> str:
    """Return the start of an error's message. A compiler's can run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _failure(probe: Probe) -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            probe()
    except Exception as error:  # a compiler can fail in any way, and none of them may end the run
        return first_line(error)
    return None

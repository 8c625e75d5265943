"""Small functions that `torch.compile` turns into one or two kernels each, for any number of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from ambilm.io.progress import say

P = ParamSpec("P")
R = TypeVar("R")

PROBE_ROWS = {"cpu": 256, "cuda": 8192}
"""Inductor tunes a kernel for the first length that it sees, so a probe's must be like training's."""
INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True}
"""Picking a reduction's kernel by timing would make the ranks, and a resumed run, round differently."""


def compile_region(function: Callable[P, R]) -> Callable[P, R]:
    # Each precision, width and gradient mode is a compilation, and torch's own limit is eight.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False, fullgraph=True, options=dict(INDUCTOR_OPTIONS))


class Region(Generic[P, R]):
    """`function`, compiled. Its first `varying` arguments are [rows, ...] or None, and only `rows` may vary.

    A region calls no collective and draws no random numbers, so `function` can always stand in for it.
    """

    def __init__(self, function: Callable[P, R], varying: int) -> None:
        self.function, self._varying = function, varying
        self.proven = False
        """Whether it has passed a probe. Until then, a compiler's failure is raised."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensors = [each for each in args[: self._varying] if isinstance(each, Tensor)]
        if len(tensors[0]) < 2:  # torch would compile again for each of these two lengths
            return self.function(*args, **kwargs)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return self._compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if not self.proven:
                raise
            # Inductor builds a few variants by length, so a compiler can still fail long after start-up.
            say(f"warning: {self.function.__name__} runs uncompiled from here on: {error!r:.200}")
            self._compiled = self.function
            return self.function(*args, **kwargs)

    def choose(self, compiled: bool) -> Callable[P, R]:
        return self if compiled else self.function

    @functools.cached_property
    def _compiled(self) -> Callable[P, R]:
        return compile_region(self.function)

    def compare(self: "Region[..., Any]", *args: Any) -> None:
        """Raise unless the compiled outputs and gradients are those of `function` run in fp32."""
        self.proven = False
        exact = [_in_fp32(each) for each in args]
        expected = _as_tuple(self.function(*exact))
        with torch.no_grad():  # as in validation, and in the first pass of a recomputed layer
            fresh = [
                each.detach() if type(each) is Tensor else each for each in args
            ]  # weights stay as they are
            assert_close(_as_tuple(self(*fresh)), expected)
        found = _as_tuple(self(*args))
        assert_close(found, expected)
        upstream = [noise(each.shape, each.device, each.dtype, seed=1).detach() for each in found]
        gradients = (
            torch.autograd.grad(outputs, list(filter(_needs_grad, inputs)), upstream)
            for outputs, inputs in ((found, args), (expected, exact))
        )
        assert_close(*gradients)
        self.proven = True


def noise(shape: Sequence[int], device: torch.device, dtype: torch.dtype, seed: int) -> Tensor:
    """Normal numbers that need a gradient, drawn without touching the global generator."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(*shape, generator=generator, device=device, dtype=dtype, requires_grad=True)


def assert_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Each element must be within a few roundings of its own size plus its tensor's typical size."""
    for ours, exact in zip(found, expected, strict=True):
        tolerance = 1e-4 if ours.dtype == torch.float32 else 2e-2
        exact = exact.detach().float()
        typical = float(exact.square().mean().sqrt())
        torch.testing.assert_close(ours.detach().float(), exact, rtol=tolerance, atol=tolerance * typical)


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _in_fp32(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().float().requires_grad_(value.requires_grad)
    return value


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(each for each in (result if isinstance(result, tuple) else (result,)) if each is not None)

"""Comparing a fast function's outputs and gradients with those of a plain one in fp32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Comparison = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""A comparison takes what was found and what was expected, and raises if they are too far apart."""


def compare_call(
    fast: Callable[..., Any], plain: Callable[..., Any], inputs: Sequence[Any], comparison: Comparison
) -> None:
    """Raise unless the two agree on these inputs. The inputs' own gradients and hooks are left alone."""
    ours = [_without_history(each) for each in inputs]
    exact = [_in_fp32(each) for each in inputs]
    found, expected = _tensors(fast(*ours)), _tensors(plain(*exact))
    comparison(found, expected)
    if any(each.requires_grad for each in found):
        upstream = [noise(each.shape, each.device, each.dtype, seed=1) for each in found]
        comparison(_gradients(found, ours, upstream), _gradients(expected, exact, upstream))


def noise(shape: Sequence[int], device: torch.device, dtype: torch.dtype, seed: int) -> Tensor:
    """Draw normal numbers without touching the global generator."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, device=device, dtype=dtype)


def assert_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Each element must be within a few roundings of its own size plus its tensor's typical size."""
    for ours, exact in zip(found, expected, strict=True):
        tolerance = 1e-4 if ours.dtype == torch.float32 else 2e-2
        exact = exact.detach().float()
        typical = float(exact.square().mean().sqrt())
        torch.testing.assert_close(ours.detach().float(), exact, rtol=tolerance, atol=tolerance * typical)


def assert_slots_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Each slot's error must be a small share of its own size plus the average slot's.

    This suits attention, whose kernels round each weight to bf16, so that single elements may be far off.
    """
    for ours, exact in zip(found, expected, strict=True):
        sizes = exact.detach().flatten(1).norm(dim=1)
        errors = (ours - exact).detach().flatten(1).norm(dim=1)
        worst = float((errors / (sizes + sizes.mean())).max())
        if not worst < 0.04:
            raise ArithmeticError(f"it differs from the dense rule by {worst:.0%}")


def _without_history(value: Any) -> Any:
    """Return the same memory as a new leaf, with none of the original's graph or hooks."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return value
    return value.detach().requires_grad_()


def _in_fp32(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().float().requires_grad_(value.requires_grad)
    return value


def _tensors(result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    return [each for each in results if each is not None]


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Any], upstream: Sequence[Tensor]) -> list[Tensor]:
    differentiable = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    return list(torch.autograd.grad(outputs, differentiable, upstream))

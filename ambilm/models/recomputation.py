"""Results that are made again in the backward pass, since they cost little time and much memory."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def recomputable(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a function that keeps its own input anyway. Only on a CPU, where one more pass is nearly free."""

    def apply(x: Tensor) -> Tensor:
        result = function(x)
        if x.is_cpu and x.requires_grad:
            vars(result)["repeat_call"] = functools.partial(function, x.detach())
        return result

    return apply


def selective_recomputation() -> saved_tensors_hooks:
    """In this context, autograd keeps the call of a `recomputable` function in place of its result."""
    return saved_tensors_hooks(_pack, lambda make: make())


def _pack(x: Tensor) -> Callable[[], Tensor]:
    # A result would hold on to its own graph. A weight must stay itself, since ZeRO 3 swaps its data.
    kept = x if x.is_leaf else x.detach()
    make: Callable[[], Tensor] = vars(x).get("repeat_call", lambda: kept)
    return make

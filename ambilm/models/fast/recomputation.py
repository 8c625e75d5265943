"""Selective activation recomputation: keep an activation's input for the backward pass, not its output."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ambilm.models.config import RECOMPUTED_ACTIVATIONS


def recomputable(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The activation `function`. Where it is to be recomputed, its output carries a call that does so."""

    def apply(x: Tensor, *others: object) -> Tensor:
        result = function(x, *others)
        if x.requires_grad and name in RECOMPUTED_ACTIVATIONS.get(x.device.type, ()):
            vars(result)["recompute"] = functools.partial(function, x.detach(), *others)
        return result

    return apply


def selective_recomputation(device: torch.device) -> AbstractContextManager[None]:
    """In this context, autograd saves that call in place of the output."""
    if device.type not in RECOMPUTED_ACTIVATIONS:
        return nullcontext()
    return saved_tensors_hooks(_pack, lambda make: make())


def _pack(x: Tensor) -> Callable[[], Tensor]:
    # Without `detach`, a saved output and its graph would keep each other alive. A weight is saved as it
    # is, since ZeRO 3 swaps its data between the two passes.
    kept = x if x.is_leaf else x.detach()
    make: Callable[[], Tensor] = vars(x).get("recompute", lambda: kept)
    return make

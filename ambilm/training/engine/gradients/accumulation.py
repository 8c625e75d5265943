"""Adding each micro-batch's gradients to their fp32 sums as they appear, so that no bf16 ones are kept.

A parameter's sum is its `main_grad`, which is Megatron's name. `Listener` lets the reduction follow along.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ambilm.models.fast.fp32_sums import add_gradient, add_weight_gradient
from ambilm.models.megatron import fuse_gradient_accumulation

Listener = Callable[[Tensor], None]
"""Called with a parameter's `main_grad` once a micro-batch's gradient has been added to it."""


def accumulate_in_fp32(model: nn.Module, direct: bool, listener: Listener) -> None:
    """With `direct`, Megatron's linear layers never make a bf16 gradient. The other parameters' is brief."""
    parameter: Any
    for parameter in model.parameters():
        parameter.main_grad.listener = listener
        parameter.register_post_accumulate_grad_hook(_absorb)
    if direct:
        fuse_gradient_accumulation(model, _add_and_tell)


def _absorb(parameter: Any) -> None:
    if parameter.grad is not None:
        add_gradient(parameter.grad, parameter.main_grad)
        parameter.grad = None
        parameter.main_grad.listener(parameter.main_grad)


def _add_and_tell(inputs: Tensor, output_grad: Tensor, total: Any) -> None:
    add_weight_gradient(inputs, output_grad, total)
    total.listener(total)

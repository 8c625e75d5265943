"""Adding each micro-batch's gradients to their fp32 sums as they appear, so that no bf16 ones are kept.

A parameter's sum is its `main_grad`, which is Megatron's name. `Listener` lets the reduction follow along.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ambilm.models.fast.job import Job
from ambilm.models.megatron import fuse_gradient_accumulation
from ambilm.models.parameters import layer_parameter_specs

Listener = Callable[[Tensor], None]
"""Called with a parameter's `main_grad` once a micro-batch's gradient has been added to it."""

# Elements added at once. A GPU casts them as it goes; a CPU makes an fp32 copy, which should fit its cache.
_PIECE = {"cpu": 2**17, "cuda": 2**62}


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
        size = _PIECE[parameter.device.type]
        totals, gradients = (x.flatten().split(size) for x in (parameter.main_grad, parameter.grad))
        for total, gradient in zip(totals, gradients, strict=True):
            total.add_(gradient)
        parameter.grad = None
        parameter.main_grad.listener(parameter.main_grad)


def _add_and_tell(inputs: Tensor, output_grad: Tensor, total: Any) -> None:
    add_weight_gradient(inputs, output_grad, total)
    total.listener(total)


def add_weight_gradient(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    """fp32 [out, in] += the product of bf16 [slots, out] and [slots, in], which is never rounded to bf16."""
    if total.device.type == "cpu":  # which has no such product: these are the same numbers, more slowly
        total.addmm_(output_grad.T.float(), inputs.float())
    else:
        torch.addmm(total, output_grad.T, inputs, out_dtype=torch.float32, out=total)


def compare_with_fp32_product(job: Job) -> None:
    """For the shape of each linear layer. The tolerance is far below one rounding to bf16."""
    generator = torch.Generator().manual_seed(0)
    for name, spec in layer_parameter_specs(job.spec.config).items():
        if "linear_" in name and name.endswith("weight"):
            shape = spec.local_shape(job.tensor_size)
            output_grad, inputs = (
                torch.randn(256, width, generator=generator).to(job.device, job.dtype) for width in shape
            )
            total = torch.ones(shape, device=job.device)
            add_weight_gradient(inputs, output_grad, total)
            error = total.sub_(output_grad.T.float() @ inputs.float()).sub_(1).abs_().max().item()
            if not error < 2e-3:
                raise ArithmeticError(f"the gradient of {name} is off by {error:.2g}")

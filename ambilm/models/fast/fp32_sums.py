"""Adding bf16 gradients to an fp32 sum. A bf16 sum has 8 bits, and would lose every small term."""

import torch
from torch import Tensor

from ambilm.models.fast.job import Job
from ambilm.models.parameters import layer_parameter_specs

_CPU_PIECE = 2**17  # elements added at once: a CPU makes an fp32 copy of them, which should fit its cache


def add_gradient(gradient: Tensor, total: Tensor) -> None:
    """The plain way: fp32 `total` += bf16 `gradient`."""
    if not total.is_cpu:  # a GPU casts the elements as it goes
        total.add_(gradient)
        return
    pieces = total.view(-1).split(_CPU_PIECE)
    for piece, term in zip(pieces, gradient.flatten().split(_CPU_PIECE), strict=True):
        piece.add_(term)


def add_weight_gradient(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    """fp32 [out, in] += the product of bf16 [slots, out] and [slots, in], which is never rounded to bf16."""
    if total.is_cpu:  # which has no such product: these are the same numbers, more slowly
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

"""The projection onto the vocabulary and its cross entropy, fused, chunked and vocabulary-parallel."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from ambilm.models.batch import HeadTargets
from ambilm.models.placement import Placement

_LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}


class LMHead(nn.Module):
    """Shares `weight`, this rank's rows of the padded vocabulary. Only the first `size` words compete."""

    def __init__(self, weight: nn.Parameter, size: int, bias: bool, placement: Placement) -> None:
        super().__init__()
        self.weight = weight
        self.bias = nn.Parameter(torch.empty(len(weight))) if bias else None
        self.placement = placement
        self.first_word = placement.tensor_rank * len(weight)
        self.words = min(max(size - self.first_word, 0), len(weight))

    def forward(self, states: Tensor, targets: HeadTargets) -> tuple[Tensor, Tensor]:
        """The scaled total, to differentiate, and each target's own loss."""
        result: tuple[Tensor, Tensor] = _CrossEntropy.apply(  # type: ignore[no-untyped-call]
            states, self.weight, self.bias, targets, self, torch.is_grad_enabled()
        )
        return result

    def logits(self, states: Tensor) -> Tensor:
        assert self.placement.tensor_size == 1, "only a whole model gives logits"
        return linear(states, self.weight, self.bias)[:, : self.words].float()

    def combine(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.placement.tensor_size > 1 and values.numel():
            dist.all_reduce(values, op, self.placement.tensor_group)
        return values


def _chunk_size(targets: int, words: int, device: torch.device) -> int:
    """Equal chunks, since even a small one costs three passes over the weight. GPUs like multiples of 8."""
    chunks = max(math.ceil(targets * words / _LOGITS_PER_CHUNK[device.type]), 1)
    return 8 * max(math.ceil(targets / chunks / 8), 1)


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: HeadTargets,
        lm_head: LMHead,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        rows, size = len(weight), _chunk_size(len(states), len(weight), states.device)
        local = targets.label - lm_head.first_word
        mine, local = (local >= 0) & (local < rows), local.clamp(0, rows - 1)[:, None]
        losses = states.new_empty(len(states), dtype=torch.float32)
        buffer = states.new_empty(min(size, len(states)), rows)
        if differentiate:
            states_grad, weight_grad = torch.empty_like(states), torch.empty_like(weight)
            bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

        for start in range(0, max(len(states), 1), size):
            chunk = slice(start, start + size)
            logits = torch.mm(states[chunk], weight.T, out=buffer[: len(states[chunk])]).float()
            if bias is not None:
                logits += bias
            logits[:, lm_head.words :] = -torch.inf
            logits -= lm_head.combine(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
            chosen = torch.where(mine[chunk], logits.gather(1, local[chunk])[:, 0], 0.0)
            total, chosen = lm_head.combine(torch.stack([logits.exp_().sum(1), chosen]))
            losses[chunk] = total.log() - chosen
            if differentiate:  # scale × (softmax - one-hot)
                scale = targets.scale[chunk]
                logits *= (scale / total)[:, None]
                logits.scatter_add_(1, local[chunk], (-scale * mine[chunk])[:, None])
                if bias_grad is not None:
                    bias_grad += logits.sum(0)
                logits = logits.to(states.dtype)
                torch.mm(logits, weight, out=states_grad[chunk])
                weight_grad.addmm_(logits.T, states[chunk], beta=1 if start else 0)

        if differentiate:
            ctx.grads = lm_head.combine(states_grad), weight_grad, bias_grad
        ctx.mark_non_differentiable(losses)
        return losses @ targets.scale, losses

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(output_grads[0]) for grad in ctx.grads]
        del ctx.grads  # so that autograd can take the buffers over without a copy
        return *grads, None, None, None

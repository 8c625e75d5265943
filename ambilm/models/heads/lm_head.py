"""The projection onto the vocabulary and its cross entropy, fused, chunked and vocabulary-parallel."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from ambilm.models.config import LOGITS_PER_CHUNK
from ambilm.models.fast.fp32_sums import add_gradient, add_weight_gradient
from ambilm.models.fast.paths import FastPath, FastPaths
from ambilm.models.fast.softmax import Shard, compiled_cross_entropy, plain_cross_entropy
from ambilm.models.heads.base import HeadTargets
from ambilm.models.placement import Placement


class LMHead(nn.Module):
    """`weight`, [rows, width], is this rank's shard of the padded vocabulary, and is shared with its owner.

    Only ids below `size` are in the softmax. The rest are padding, or tokens added to an imported model.
    """

    def __init__(
        self, weight: nn.Parameter, size: int, bias: bool, placement: Placement, fast: FastPaths
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = nn.Parameter(torch.empty(len(weight))) if bias else None
        self.placement = placement
        self.cross_entropy = compiled_cross_entropy if FastPath.COMPILED_LOSS in fast else plain_cross_entropy
        self.direct = FastPath.DIRECT_ACCUMULATION in fast
        self.first_id = placement.tensor_rank * len(weight)
        self.valid_rows = min(max(size - self.first_id, 0), len(weight))

    def forward(self, states: Tensor, targets: HeadTargets) -> tuple[Tensor, Tensor]:
        """[targets, width] -> the scaled total loss, to differentiate, and each target's own, [targets]."""
        result: tuple[Tensor, Tensor] = _CrossEntropy.apply(  # type: ignore[no-untyped-call]
            states, self.weight, self.bias, targets, self, torch.is_grad_enabled()
        )
        return result

    def logits(self, states: Tensor) -> Tensor:
        """[targets, width] -> [targets, size] in fp32."""
        assert self.placement.tensor_size == 1, "only a whole model gives logits"
        return linear(states, self.weight, self.bias)[:, : self.valid_rows].float()

    def all_reduce(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, over the tensor-parallel ranks."""
        if self.placement.tensor_size > 1 and values.numel():
            dist.all_reduce(values, op, self.placement.tensor_group)
        return values


def _chunk_size(targets: int, rows: int, device: torch.device) -> int:
    """Targets per chunk, a multiple of 8 for GPUs. Equal, since even a small one reads the weight thrice."""
    chunks = max(math.ceil(targets * rows / LOGITS_PER_CHUNK[device.type]), 1)
    return 8 * max(math.ceil(targets / chunks / 8), 1)


class _WeightGradient:
    """The gradient of the weight, [rows, width]. Several chunks' are summed in fp32, and rounded once."""

    def __init__(self, weight: Tensor, chunked: bool, direct: bool) -> None:
        self._result, self._direct, self._started = torch.empty_like(weight), direct, False
        in_bf16 = weight.dtype == torch.bfloat16
        self._total = torch.zeros_like(weight, dtype=torch.float32) if chunked and in_bf16 else None

    def add(self, states: Tensor, logits_grad: Tensor) -> None:
        """One chunk's [targets, width] and [targets, rows]."""
        if self._total is None:
            self._result.addmm_(logits_grad.T, states, beta=int(self._started))
        elif self._direct:
            add_weight_gradient(states, logits_grad, self._total)
        else:
            add_gradient(torch.mm(logits_grad.T, states, out=self._result), self._total)
        self._started = True

    def result(self) -> Tensor:
        return self._result if self._total is None else self._result.copy_(self._total)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in `forward`, a chunk of targets at a time, while that chunk's logits exist.

    So the logits, [targets, vocabulary], are neither kept nor computed twice. `backward` only scales.
    """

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
        label, whole = targets.label - lm_head.first_id, lm_head.placement.tensor_size == 1
        shard = Shard(bias, lm_head.valid_rows, rows, states.device, lm_head.all_reduce, whole)
        losses = states.new_empty(len(states), dtype=torch.float32)
        buffer = states.new_empty(min(size, len(states)), rows)
        if differentiate:
            states_grad, weight_grad = (
                torch.empty_like(states),
                _WeightGradient(weight, len(states) > size, lm_head.direct),
            )
            bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

        for start in range(0, max(len(states), 1), size):
            chunk = slice(start, start + size)
            own_states = states[chunk]
            logits = torch.mm(own_states, weight.T, out=buffer[: len(own_states)])
            scale = targets.scale[chunk] if differentiate else None
            losses[chunk], logits_grad, chunk_bias_grad = lm_head.cross_entropy(
                logits, label[chunk], scale, shard
            )
            if logits_grad is not None:
                torch.mm(logits_grad, weight, out=states_grad[chunk])
                weight_grad.add(own_states, logits_grad)
                if bias_grad is not None and chunk_bias_grad is not None:
                    bias_grad += chunk_bias_grad
            del logits_grad  # before the next chunk's is made

        if differentiate:
            ctx.grads = lm_head.all_reduce(states_grad), weight_grad.result(), bias_grad
        ctx.mark_non_differentiable(losses)
        return losses @ targets.scale, losses

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(output_grads[0]) for grad in ctx.grads]
        del ctx.grads  # so that autograd can take the buffers over without a copy
        return *grads, None, None, None

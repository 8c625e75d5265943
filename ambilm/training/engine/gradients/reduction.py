"""ZeRO 1's collectives, hidden behind computation. DeepSpeed's bf16 optimizer runs them after it.

In the last micro-batch's backward pass, each bucket of gradients is reduce-scattered as soon as it is
complete. Each replica then clips and updates only its own share of each bucket. The new weights are
all-gathered during the next forward pass, in which each layer waits for its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.distributed.mesh import DeviceMesh
from ambilm.models.transformer import Transformer
from ambilm.training.engine.gradients.buckets import Bucket
from ambilm.training.engine.optimizer import comes_last


class OverlappedReduction:
    """The `buckets` of layers' matrices come last, in the order of the layers.

    `is_last` tells whether the micro-batch that is running is the step's last.
    """

    def __init__(
        self, model: Transformer, buckets: Sequence[Bucket], mesh: DeviceMesh, is_last: Callable[[], bool]
    ) -> None:
        self._buckets, self._mesh, self._is_last = buckets, mesh, is_last
        self._bucket_of = {id(p.main_grad): i for i, bucket in enumerate(buckets) for p in bucket.parameters}
        # By bucket: the ids of the sums that the last micro-batch has been added to.
        self._complete: list[set[int]] = [set() for _ in buckets]
        self._reductions: list[Any] = []  # in flight, from the last bucket backwards
        self._gathers: dict[int, Any] = {}  # in flight, by bucket
        # A weight that every tensor rank holds whole counts once in the norm.
        self._counted = [
            piece
            for bucket in buckets
            for parameter, piece in bucket.own_gradients()
            if parameter.tensor_model_parallel or mesh.placement.tensor_rank == 0
        ]
        needed: dict[torch.nn.Module, int] = {}  # the last bucket that a module reads
        parameter: Any
        for name, parameter in model.named_parameters():
            reader = model.layers[name.split(".")[1]] if comes_last(model, name) else model
            needed[reader] = max(needed.get(reader, 0), self._bucket_of[id(parameter.main_grad)])
        for reader, last in needed.items():
            reader.register_forward_pre_hook(lambda *_, last=last: self.wait_for_weights(last))

    def added(self, total: Tensor) -> None:
        """The accumulation's listener."""
        if self._is_last():
            index = self._bucket_of[id(total)]
            if index >= len(self._buckets) - len(self._reductions):
                raise RuntimeError("a gradient arrived after the reduction of its bucket had begun")
            self._complete[index].add(id(total))
            if self._is_complete(index):
                self._start_reductions(self._is_complete)

    def after_backward(self) -> None:
        if self._is_last():
            self._start_reductions(lambda _: True)

    @torch.no_grad()
    def update(self, optimizer: torch.optim.Optimizer, clip: float) -> float:
        """Returns the norm of the replicas' mean gradient. If that is not finite, nothing is updated."""
        for work in self._reductions:
            work.wait()
        self._reductions.clear()
        for complete in self._complete:
            complete.clear()
        replicas = self._mesh.replicas
        shares = [bucket.own(bucket.gradients) for bucket in self._buckets]
        squares = torch.nn.utils.get_total_norm(self._counted).to(shares[0].device).square()
        dist.all_reduce(squares, group=self._mesh.stage)
        norm = math.sqrt(squares.item()) / replicas.size()
        if not math.isfinite(norm):
            return math.inf
        scale = min(clip / (norm + 1e-6), 1.0) if clip else 1.0
        torch._foreach_mul_(shares, scale / replicas.size())
        for bucket, share in zip(self._buckets, shares, strict=True):
            bucket.master.grad = share
        optimizer.step()
        for index, bucket in enumerate(self._buckets):
            mine = bucket.own(bucket.weights).copy_(bucket.master)
            self._gathers[index] = dist.all_gather_into_tensor(bucket.weights, mine, replicas, async_op=True)
        return norm

    def wait_for_weights(self, last: float = math.inf) -> None:
        """Those of the buckets up to `last`. On a GPU the stream waits, and the host goes on."""
        for index in [index for index in self._gathers if index <= last]:
            self._gathers.pop(index).wait()

    def _is_complete(self, index: int) -> bool:
        return len(self._complete[index]) == len(self._buckets[index].parameters)

    def _start_reductions(self, is_ready: Callable[[int], bool]) -> None:
        """No bucket overtakes another, so all ranks keep one order whatever their rows have used."""
        for index in reversed(range(len(self._buckets) - len(self._reductions))):
            if not is_ready(index):
                return
            bucket = self._buckets[index]
            mine, group = bucket.own(bucket.gradients), self._mesh.replicas
            work = dist.reduce_scatter_tensor(mine, bucket.gradients, group=group, async_op=True)
            self._reductions.append(work)


def compare_with_all_reduce(replicas: dist.ProcessGroup, device: torch.device) -> None:
    """The two collectives, in place and unwaited, on whole numbers, whose sum is exact in any order.

    Only the comparison can fail on one rank alone, and it follows the last collective.
    """
    gradients = (torch.arange(replicas.size() * 2**12, device=device) % 251 + replicas.rank()).float()
    expected, weights = gradients.clone(), torch.zeros_like(gradients, dtype=torch.bfloat16)
    dist.all_reduce(expected, group=replicas)
    share, mine = (x.chunk(replicas.size())[replicas.rank()] for x in (gradients, weights))
    dist.reduce_scatter_tensor(share, gradients, group=replicas, async_op=True).wait()
    dist.all_gather_into_tensor(weights, mine.copy_(share), replicas, async_op=True).wait()
    own = expected.chunk(replicas.size())[replicas.rank()]
    if not (share.equal(own) and weights.equal(expected.bfloat16())):
        raise ArithmeticError("a reduce-scatter and an all-gather differ from an all-reduce")

"""Which part of a model this process holds, and how a whole tensor relates to its part."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.models.shapes import ParameterSpec


@dataclass(frozen=True)
class Placement:
    """This process's tensor-parallel group and pipeline stage."""

    tensor_group: dist.ProcessGroup
    stage: int = 0
    stages: int = 1
    sequence: bool = False
    """Sequence parallelism: whether hidden states are divided by slot among the tensor ranks."""

    @classmethod
    def whole(cls) -> Self:
        """All of the model in this process, whatever other ranks hold."""
        return cls(_group_of_one())

    @property
    def tensor_rank(self) -> int:
        return self.tensor_group.rank()

    @property
    def tensor_size(self) -> int:
        return self.tensor_group.size()

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    def shard(self, whole: Tensor, spec: ParameterSpec) -> Tensor:
        """This rank's part of a parameter. Padding rows are zero."""
        return shard_of(whole, spec, self.tensor_rank, self.tensor_size)

    def unshard(self, part: Tensor, spec: ParameterSpec) -> Tensor:
        """The whole parameter, on every tensor rank. All of them must call this."""
        shards = [part]
        if spec.split is not None and self.tensor_size > 1:
            shards = [torch.empty_like(part) for _ in range(self.tensor_size)]
            dist.all_gather(shards, part.contiguous(), group=self.tensor_group)
        return join_shards(shards, spec)


def shard_of(whole: Tensor, spec: ParameterSpec, rank: int, ranks: int) -> Tensor:
    """The part of a parameter that one of the tensor-parallel `ranks` holds."""
    if spec.split is None:
        return whole
    shape = spec.local_shape(ranks)
    if spec.vocabulary:
        rows = whole[rank * shape[0] :][: shape[0]]
        return torch.cat([rows, rows.new_zeros(shape[0] - len(rows), *shape[1:])])
    blocks: Tensor = whole.unflatten(spec.split, (spec.parts, ranks, -1))
    return blocks.select(spec.split + 1, rank).reshape(shape)


def join_shards(shards: Sequence[Tensor], spec: ParameterSpec) -> Tensor:
    """The inverse of `shard_of`, from every rank's part."""
    whole = shards[0]
    if spec.split is not None and len(shards) > 1:
        blocks = [each.unflatten(spec.split, (spec.parts, -1)) for each in shards]
        whole = torch.stack(blocks, spec.split + 1).flatten(spec.split, spec.split + 2)
    return whole[: spec.shape[0]]


def backend() -> str:
    """Host tensors always travel over gloo, so agreeing on a small value never waits for the GPU."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


@functools.cache
def _group_of_one() -> dist.ProcessGroup:
    if not dist.is_initialized():  # Megatron drops the groups it is given unless there is a default one
        dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
    return dist.ProcessGroup(dist.HashStore(), 0, 1)  # needs no backend, since it never communicates

"""The device mesh: a process group along each axis of the parallel layout.

Ranks are numbered [pipeline stage, data-parallel replica, tensor rank], so tensor ranks share a node.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.world import GROUP_TIMEOUT
from ambilm.models.megatron import parallel_state
from ambilm.models.placement import Placement


@dataclass(frozen=True)
class DeviceMesh:
    placement: Placement
    replicas: dist.ProcessGroup
    """The ranks that hold the same part of the model and read different rows."""
    stage: dist.ProcessGroup
    """All the ranks of this pipeline stage."""

    def lanes(self, global_batch: int) -> range:
        """The indices of this replica's rows in the global batch. Replicas' shares may differ by one."""
        rank, size = self.replicas.rank(), self.replicas.size()
        return range(global_batch * rank // size, global_batch * (rank + 1) // size)

    # The mesh serves as DeepSpeed's `mpu` (model-parallel unit): Megatron's `parallel_state`, plus these two.

    def get_model_parallel_world_size(self) -> int:
        return self.placement.tensor_size * self.placement.stages

    def get_model_parallel_rank(self) -> int:
        return self.placement.stage * self.placement.tensor_size + self.placement.tensor_rank

    def __getattr__(self, name: str) -> Any:
        return getattr(parallel_state, name)


def make_mesh(parallel: ParallelConfig) -> DeviceMesh:
    _make_groups(parallel.tensor, parallel.pipeline)
    placement = Placement(
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel.pipeline,
        parallel.sequence,
    )
    return DeviceMesh(
        placement,
        parallel_state.get_data_parallel_group(),
        parallel_state.get_tensor_and_data_parallel_group(),
    )


@functools.lru_cache(maxsize=1)
def _make_groups(tensor: int, pipeline: int) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        distributed_timeout_minutes=int(GROUP_TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,
    )

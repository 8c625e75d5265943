"""Putting a model under a DeepSpeed engine, with or without its pipeline."""

import contextlib
import functools
import io
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.mesh import DeviceMesh
from ambilm.models.heads.base import predicts_tokens
from ambilm.models.transformer import Transformer
from ambilm.optimizers.config import OptimizerConfig
from ambilm.training.engine.gradients.setup import has_fp32_sums, manage_gradients
from ambilm.training.engine.optimizer import build_optimizer
from ambilm.training.engine.whole_matrices import WholeMatrices
from ambilm.training.engine.zero import deepspeed, patch_zero_memory, take_one_norm

# Elements per collective. DeepSpeed's default would hold gigabytes for the smallest model.
_BUCKET = {"cpu": 2**22, "cuda": 2**25}
_BUCKETS_PER_MODEL = 16


class Stage(nn.Module):
    """The module that DeepSpeed calls once per micro-batch: one pipeline stage, or the whole model.

    Every stage loads the data for itself, so only hidden states, [slots, 1, width], pass through DeepSpeed.
    """

    def __init__(self, model: Transformer, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, hidden: Tensor) -> Tensor:
        return self.run(hidden)


def init_deepspeed(
    stage: Stage,
    mesh: DeviceMesh,
    parallel: ParallelConfig,
    optimizer: OptimizerConfig,
    micro_batches: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """Allocate the model's weights, as zeros, and return the DeepSpeed engine that trains it."""
    settings = _settings(parallel, optimizer, micro_batches, device, dtype)
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed prints its decisions
        deepspeed.init_distributed(dist_init_required=False)
        if parallel.zero == 3:
            partition = functools.partial(
                deepspeed.zero.Init,
                data_parallel_group=mesh.replicas,
                dtype=dtype,
                mem_efficient_linear=False,
            )
            stage.model.allocate(device, dtype, partition)
        else:
            stage.model.allocate(device, dtype)
        pipelined = parallel.pipeline > 1
        engine, *_ = deepspeed.initialize(
            model=_pipeline(stage, mesh) if pipelined else stage,
            mpu=None if pipelined else mesh,
            optimizer=build_optimizer(stage.model, optimizer, _group_size(stage.model, parallel, dtype)),
            config=settings,
            dist_init_required=False,
        )
    patch_zero_memory(engine.optimizer)
    if pipelined:
        take_one_norm(engine.optimizer)
    if optimizer.needs_whole_matrices:
        engine.optimizer.optimizer.whole_matrices = WholeMatrices(engine.optimizer, stage.model, mesh, dtype)
    if has_fp32_sums(parallel, dtype):
        manage_gradients(engine, stage.model, mesh)
    return engine


def _group_size(model: Transformer, parallel: ParallelConfig, dtype: torch.dtype) -> float:
    """The most elements in one of the optimizer's parameter groups."""
    least = _BUCKET[model.device.type]
    if has_fp32_sums(parallel, dtype):  # each group is reduced by one collective, and costs a few launches
        return max(least, sum(map(Tensor.numel, model.parameters())) / _BUCKETS_PER_MODEL)
    # In fp32, DeepSpeed copies a whole group's gradients into one tensor for the update, so small groups
    # save memory.
    small = dtype == torch.float32 and parallel.zero < 3 and not parallel.offload
    return least if small else math.inf


def _settings(
    parallel: ParallelConfig,
    optimizer: OptimizerConfig,
    micro_batches: int,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """DeepSpeed's JSON config."""
    zero: dict[str, Any] = {
        "stage": parallel.zero,
        # Stage 1 reduces once a step, and in a pipeline not before the tied gradients are summed.
        "overlap_comm": device.type == "cuda" and parallel.zero > 1,
        "reduce_bucket_size": _BUCKET[device.type],
        # Stage 1 holds all gradients anyway, so one buffer for them would only be a second copy.
        "contiguous_gradients": parallel.zero > 1 or parallel.offload,
        "memory_efficient_linear": False,  # it would replace torch's `linear` for the whole process
    }
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only its own counters use this
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": optimizer.clip,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own host optimizers need a compiler
        "zero_allow_untested_optimizer": True,  # its list is short, and `build_optimizer` has tested ours
        # Partitioning what travels between stages is wrong once sequence parallelism has divided it.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device at every micro-batch
    }


def _pipeline(stage: Stage, mesh: DeviceMesh) -> nn.Module:
    """A `PipelineModule` of two layers per stage: an identity, and then the stage itself.

    On the first and the last stage, the identity is a `TiedLayerSpec` that holds the token embedding. That
    makes DeepSpeed sum the gradients of the two copies, which keeps them equal.
    """
    model, stages = stage.model, mesh.placement.stages
    identities: list[Any] = [lambda hidden: hidden] * stages
    if predicts_tokens(model.spec) and model.spec.config.tied_output:
        tied = deepspeed.pipe.TiedLayerSpec("embedding", _TiedWeight, model.words, forward_fn=lambda _, x: x)
        identities[0] = identities[-1] = tied
    topology = deepspeed.runtime.pipe.topology.PipeModelDataParallelTopology(
        num_pp=stages, num_mp=mesh.placement.tensor_size, num_dp=mesh.replicas.size()
    )
    with torch.no_grad():  # or its broadcast of the tied weight enters the graph, and every backward warns
        pipeline: nn.Module = deepspeed.PipelineModule(
            [entry for identity in identities for entry in (identity, stage)],
            topology=topology,
            partition_method="uniform",
            dynamic_shape=True,
        )
    return pipeline


class _TiedWeight(nn.Module):
    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.weight = embedding.weight

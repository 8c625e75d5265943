"""Which of the gradients' fast paths suit a job, and fitting them to a DeepSpeed engine."""

from functools import partial
from typing import Any

import torch

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.mesh import DeviceMesh
from ambilm.models.fast.fp32_sums import compare_with_fp32_product
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import FastPath, Probe
from ambilm.models.transformer import Transformer
from ambilm.training.engine.gradients.accumulation import accumulate_in_fp32
from ambilm.training.engine.gradients.buckets import expose_buckets, replace_reduction
from ambilm.training.engine.gradients.reduction import OverlappedReduction, compare_with_all_reduce


def has_fp32_sums(parallel: ParallelConfig, dtype: torch.dtype) -> bool:
    """Whether each rank sums all its gradients in a buffer of their own, under DeepSpeed's bf16 optimizer."""
    return dtype == torch.bfloat16 and parallel.zero == 1 and not parallel.offload


def gradient_probes(job: Job, parallel: ParallelConfig, mesh: DeviceMesh) -> dict[FastPath, Probe]:
    probes: dict[FastPath, Probe] = {}
    if job.tuned_for_gpu and has_fp32_sums(parallel, job.dtype):
        probes[FastPath.DIRECT_ACCUMULATION] = partial(compare_with_fp32_product, job)
        # A pipeline must sum the tied embedding's gradients over its stages first. A lone replica gains too:
        # DeepSpeed's own update launches several kernels for each parameter while the device waits.
        if parallel.pipeline == 1:
            compare = partial(compare_with_all_reduce, mesh.replicas, job.device)
            probes[FastPath.OVERLAPPED_REDUCTION] = compare
    return probes


def manage_gradients(engine: Any, model: Transformer, mesh: DeviceMesh) -> None:
    """For an engine that `has_fp32_sums`."""
    buckets, direct = expose_buckets(engine), FastPath.DIRECT_ACCUMULATION in model.fast
    if FastPath.OVERLAPPED_REDUCTION in model.fast:
        reduction = OverlappedReduction(model, buckets, mesh, engine.is_gradient_accumulation_boundary)
        replace_reduction(engine, reduction.after_backward, reduction.update, reduction.wait_for_weights)
        accumulate_in_fp32(model, direct, reduction.added)
    else:
        accumulate_in_fp32(model, direct, lambda _: None)

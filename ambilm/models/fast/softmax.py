"""Cross entropy and its gradient for one chunk of logits, plain and compiled.

The logits, [targets, rows], are those of this rank's shard of the vocabulary, without the bias.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.models.config import LOGITS_PER_CHUNK
from ambilm.models.fast.job import Job
from ambilm.models.fast.regions import PROBE_ROWS, Region, assert_close, noise
from ambilm.models.shapes import padded_vocabulary

# Finite, so that a shard of nothing but padding has a finite maximum.
_NEVER_PREDICTED = -1e30


@dataclass(frozen=True)
class Shard:
    """This rank's part of the softmax."""

    bias: Tensor | None
    valid_rows: int
    """Later rows are padding."""
    all_reduce: Callable[[Tensor, Any], Tensor]


ChunkResult = tuple[Tensor, Tensor | None, Tensor | None]
"""The losses, [targets]. Given a `scale`, also the gradients of the scaled sum: the logits', the bias's."""


def plain_cross_entropy(logits: Tensor, label: Tensor, scale: Tensor | None, shard: Shard) -> ChunkResult:
    """`label`, [targets], counts from the shard's first row, so it is out of range if another holds it."""
    dtype, logits = logits.dtype, logits.float()
    in_shard, label = _located(label, logits.shape[1])
    if shard.bias is not None:
        logits += shard.bias
    logits[:, shard.valid_rows :] = -torch.inf
    logits -= shard.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
    label_logit = torch.where(in_shard, logits.gather(1, label)[:, 0], 0.0)
    total, label_logit = shard.all_reduce(torch.stack([logits.exp_().sum(1), label_logit]), dist.ReduceOp.SUM)
    losses = total.log() - label_logit
    if scale is None:
        return losses, None, None
    logits *= (scale / total)[:, None]  # scale × (softmax - one-hot)
    logits.scatter_add_(1, label, (-scale * in_shard)[:, None])
    return losses, logits.to(dtype), None if shard.bias is None else logits.sum(0)


def compiled_cross_entropy(logits: Tensor, label: Tensor, scale: Tensor | None, shard: Shard) -> ChunkResult:
    """The same, with no fp32 copy of the logits: one region reads them, and another writes their gradient."""
    offsets = logits.new_zeros(logits.shape[1], dtype=torch.float32)
    if shard.bias is not None:
        offsets += shard.bias.detach()
    offsets[shard.valid_rows :] = _NEVER_PREDICTED
    in_shard, row = _located(label, len(offsets))
    label_logit = logits.gather(1, row)[:, 0] + offsets[row[:, 0]]
    own_peak, total = _statistics(logits, offsets)
    peak = shard.all_reduce(own_peak.clone(), dist.ReduceOp.MAX)
    sums = torch.stack([total * (own_peak - peak).exp(), (label_logit - peak) * in_shard])
    total, label_logit = shard.all_reduce(sums, dist.ReduceOp.SUM)
    losses = total.log() - label_logit
    if scale is None:
        return losses, None, None
    return losses, *_gradients(logits, label, scale, peak, scale / total, offsets, shard.bias is not None)


def _located(label: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Whether this shard holds each label, [targets], and its row or else the first, [targets, 1]."""
    in_shard = (label >= 0) & (label < rows)
    return in_shard, label.where(in_shard, 0)[:, None]


def _softmax_statistics(logits: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, the peak logit and the sum of exp(logit - peak). A GPU finds both in one pass."""
    scores = logits + offsets
    peak = scores.amax(1, keepdim=True)
    return peak[:, 0], (scores - peak).exp().sum(1, keepdim=True)[:, 0]


def _softmax_gradients(
    logits: Tensor, label: Tensor, scale: Tensor, peak: Tensor, factor: Tensor, offsets: Tensor, biased: bool
) -> tuple[Tensor, Tensor | None]:
    """scale × (softmax - one-hot), where `factor` is the scale over the sum of exponentials."""
    is_label = torch.arange(len(offsets), device=logits.device) == label[:, None]
    gradient = (logits + offsets - peak[:, None]).exp() * factor[:, None] - is_label * scale[:, None]
    return gradient.to(logits.dtype), gradient.sum(0) if biased else None


_statistics = Region(_softmax_statistics, varying=1)
_gradients = Region(_softmax_gradients, varying=5)


def compare_with_plain(job: Job) -> None:
    """On a shard of the job's width, with some padding, and some labels that belong to other shards."""
    rows = padded_vocabulary(job.spec.vocab_size, job.tensor_size) // job.tensor_size
    targets = min(PROBE_ROWS[job.device.type], LOGITS_PER_CHUNK[job.device.type] // rows // 2)
    with torch.no_grad():
        logits = 3 * noise((targets, rows), job.device, job.dtype, seed=0)
        label = torch.arange(targets, device=job.device) * 37 % (rows - 3)
        label[::5] += rows
        scale = noise((targets,), job.device, torch.float32, seed=1).abs()
        bias = noise((rows,), job.device, job.dtype, seed=2) if job.spec.config.output_bias else None
        shard = Shard(bias, rows - 3, lambda values, _: values)
        found = compiled_cross_entropy(logits, label, scale, shard)
        expected = plain_cross_entropy(logits, label, scale, shard)
    assert_close(*([each for each in result if each is not None] for result in (found, expected)))
    _statistics.proven = _gradients.proven = True

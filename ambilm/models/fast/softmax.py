"""Cross entropy and its gradient for one chunk of logits, plain and compiled.

The logits, [targets, rows], are those of this rank's shard of the vocabulary, without the bias.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.models.config import LOGITS_PER_CHUNK
from ambilm.models.fast.comparison import assert_close, noise
from ambilm.models.fast.job import Job
from ambilm.models.fast.regions import PROBE_ROWS, Region, without_fallback
from ambilm.models.shapes import padded_vocabulary

# Finite, so that a shard of nothing but padding has a finite maximum.
_NEVER_PREDICTED = -1e30


@dataclass(frozen=True)
class Shard:
    """This rank's part of the softmax."""

    bias: Tensor | None
    valid_rows: int
    """Later rows are padding."""
    rows: int
    device: torch.device
    all_reduce: Callable[[Tensor, Any], Tensor]
    whole: bool
    """Whether no other rank has a part."""

    @cached_property
    def offsets(self) -> Tensor:
        """Return what is added to the logits, [rows] in fp32: the bias, and a floor for the padding."""
        offsets = torch.zeros(self.rows, dtype=torch.float32, device=self.device)
        if self.bias is not None:
            offsets += self.bias.detach()
        offsets[self.valid_rows :].fill_(_NEVER_PREDICTED)
        return offsets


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
    peak, total, label_logit = _statistics(logits, label, shard.offsets)
    if not shard.whole:
        in_shard, _ = _located(label, shard.rows)
        own_peak, peak = peak, shard.all_reduce(peak.clone(), dist.ReduceOp.MAX)
        sums = torch.stack([total * (own_peak - peak).exp(), (label_logit + (own_peak - peak)) * in_shard])
        total, label_logit = shard.all_reduce(sums, dist.ReduceOp.SUM)
    losses = total.log() - label_logit
    if scale is None:
        return losses, None, None
    return losses, *_gradients(logits, label, scale, peak, total, shard.offsets, shard.bias is not None)


def _located(label: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Whether this shard holds each label, [targets], and its row or else the first, [targets, 1]."""
    in_shard = (label >= 0) & (label < rows)
    return in_shard, label.where(in_shard, 0)[:, None]


def _softmax_statistics(logits: Tensor, label: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each target the peak logit, the sum of exp(logit - peak), and its label's logit - peak.

    A GPU finds the first two in one pass. The third means nothing for a label of another shard.
    """
    scores = logits + offsets
    peak = scores.amax(1, keepdim=True)
    total = (scores - peak).exp().sum(1, keepdim=True)
    _, row = _located(label, len(offsets))
    return peak[:, 0], total[:, 0], (logits.gather(1, row) + offsets[row] - peak)[:, 0]


def _softmax_gradients(
    logits: Tensor, label: Tensor, scale: Tensor, peak: Tensor, total: Tensor, offsets: Tensor, biased: bool
) -> tuple[Tensor, Tensor | None]:
    """Return scale × (softmax - one-hot), and its sum over the targets if there is a bias."""
    is_label = torch.arange(len(offsets), device=logits.device) == label[:, None]
    factor = scale / total
    gradient = (logits + offsets - peak[:, None]).exp() * factor[:, None] - is_label * scale[:, None]
    return gradient.to(logits.dtype), gradient.sum(0) if biased else None


_statistics = Region(_softmax_statistics, varying=2)
_gradients = Region(_softmax_gradients, varying=5)


def compare_with_plain(job: Job) -> None:
    """On a shard of the job's width, with some padding, and some labels that belong to other shards."""
    rows = padded_vocabulary(job.spec.vocab_size, job.tensor_size) // job.tensor_size
    targets = min(PROBE_ROWS[job.device.type], LOGITS_PER_CHUNK[job.device.type] // rows // 2)
    with torch.no_grad(), without_fallback():
        logits = 3 * noise((targets, rows), job.device, job.dtype, seed=0)
        label = torch.arange(targets, device=job.device) * 37 % (rows - 3)
        label[::5] += rows
        scale = noise((targets,), job.device, torch.float32, seed=1).abs()
        bias = noise((rows,), job.device, job.dtype, seed=2) if job.spec.config.output_bias else None
        shard = Shard(bias, rows - 3, rows, job.device, lambda values, _: values, whole=False)
        found = compiled_cross_entropy(logits, label, scale, shard)
        expected = plain_cross_entropy(logits, label, scale, shard)
    assert_close(*([each for each in result if each is not None] for result in (found, expected)))

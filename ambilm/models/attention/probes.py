"""Which of attention's fast paths suit a job, each with its check against the dense rule."""

import os
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ambilm.example import NEVER, Example, pack, prefix_reveal
from ambilm.models.attention.flex import BLOCK
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.fast.comparison import assert_slots_close
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import FastPath, Probe
from ambilm.models.fast.regions import without_fallback


def attention_probes(job: Job) -> dict[FastPath, Probe]:
    return {path: partial(compare_with_dense, job, path) for path in _suitable(job)}


def _suitable(job: Job) -> list[FastPath]:
    config, on_cpu, bf16 = job.spec.config, job.device.type == "cpu", job.dtype == torch.bfloat16
    dropout = job.training and config.attention_dropout_rate > 0
    # For other head widths a GPU's SDPA has no fused kernel that takes a mask, and would keep all the scores.
    batched = [FastPath.BATCHED_ATTENTION] if job.tuned_for_gpu and config.head_width % 8 == 0 else []
    if config.positions == "relative":
        return batched
    if on_cpu:
        tiled = job.setting is True or (job.setting == "auto" and _sdpa_is_slow_in_bf16())
        return [FastPath.TILED_ATTENTION] if tiled and bf16 and not dropout else batched
    flex_allowed = job.tuned_for_gpu and os.environ.get("AMBILM_FLEX_ATTENTION") != "0"
    if flex_allowed and not dropout and config.head_width >= 16:
        return [FastPath.FLEX_ATTENTION]
    return [FastPath.VARLEN_ATTENTION, *batched] if batched and bf16 and config.head_width <= 256 else batched


def _sdpa_is_slow_in_bf16() -> bool:
    """torch's CPU kernel is tuned for bf16 only on AMX."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))


def compare_with_dense(job: Job, path: FastPath) -> None:
    """Run the path as this job's layers will: with their heads, strides, precision and gradient modes."""
    with without_fallback():
        _compare(job, path, window=None)
        if job.spec.config.window and path is not FastPath.VARLEN_ATTENTION:  # which takes no windows
            _compare(job, path, window=BLOCK // 3)


def _compare(job: Job, path: FastPath, window: int | None) -> None:
    config = job.spec.config
    heads, groups = config.heads // job.tensor_size, config.kv_groups // job.tensor_size
    example = _example(3 * BLOCK, any_pattern=path is not FastPath.VARLEN_ATTENTION)
    plan = AttentionPlan(example, heads, job.device, frozenset({path})).within(window)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(job.device, job.dtype).requires_grad_()

    slots, width, share = len(example), config.head_width, heads // groups
    inputs = [noise(slots, groups, (share + 2) * width)]  # as Megatron's projection interleaves them
    if config.positions == "relative":
        distances = noise(2 * plan.reach + 1, heads, width, scale=width**-0.5)
        inputs += [noise(slots, heads, width), noise(slots, heads, 1), distances]

    def split(projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = projected.split([share * width, width, width], 2)
        return query.reshape(slots, heads, width), key, value

    def attend(dropout: float) -> Tensor:
        query, key, value = split(inputs[0])
        if len(inputs) > 1:
            return plan.attend_relative((query, inputs[1], inputs[2]), key, value, inputs[3], dropout)
        return plan.attend(query, key, value, dropout)

    exact = [x.detach().float().requires_grad_() for x in inputs]
    expected = _dense(example, window, *split(exact[0]), *exact[1:])
    with torch.no_grad():  # as in evaluation, and in the first pass of a recomputed layer
        assert_slots_close([attend(0.0)], [expected])
    if not job.training:
        return
    found, upstream = attend(0.0), noise(slots, heads, width).detach()
    gradients = torch.autograd.grad(found, inputs, upstream)
    assert_slots_close(
        [found, *gradients], [expected, *torch.autograd.grad(expected, exact, upstream.float())]
    )
    if config.attention_dropout_rate:
        # The result is linear in the values, so these two sums agree if both passes drop the same weights.
        found = attend(0.5)
        d_value = split(torch.autograd.grad(found, inputs[0], found.detach())[0])[2]
        total = found.float().square().sum()
        assert_slots_close([(d_value.float() * split(exact[0])[2]).sum().view(1, 1)], [total.view(1, 1)])
        if not total > 1.3 * expected.square().sum():  # at this rate it nearly doubles
            raise ArithmeticError("it drops no attention weights")


def _example(slots: int, any_pattern: bool) -> Example:
    """Blocks that are hidden, partly visible and fully visible, and documents that need padding."""
    order = np.random.default_rng(0).integers(5, size=40)
    ranks = [(np.zeros(21),) * 2, (np.arange(1),) * 2, (np.arange(37),) * 2]
    if any_pattern:  # XLNet's two streams
        ranks.append((np.r_[order, NEVER, NEVER], np.r_[order, 0, 2]))
    ranks.insert(0, (prefix_reveal(slots - sum(len(each) for each, _ in ranks), BLOCK + 5),) * 2)
    return pack(
        [
            Example.of(
                np.zeros(len(reveal)), reveal=reveal, horizon=horizon, types=np.arange(len(reveal)) // 9 % 3
            )
            for reveal, horizon in ranks
        ]
    )


def _dense(
    example: Example, window: int | None, query: Tensor, key: Tensor, value: Tensor, *relative: Tensor
) -> Tensor:
    """The definition, with the scores of every pair of slots."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    visible, positions, types = (
        torch.from_numpy(each).to(query.device)
        for each in (example.visible(), example.positions, example.types)
    )
    if window is not None:
        visible = visible & ((positions[:, None] - positions).abs() <= window)
    scores = torch.einsum("ihd,jhd->hij", query, key) * query.shape[2] ** -0.5
    if relative:
        position_query, segment_score, distances = relative
        rows = (positions[:, None] - positions + len(distances) // 2).expand_as(scores)
        scores = scores + torch.einsum("ihd,rhd->hir", position_query, distances).gather(2, rows)
        scores = scores + segment_score.transpose(0, 1) * (types[:, None] != types)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)

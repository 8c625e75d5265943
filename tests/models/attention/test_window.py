"""A sliding window on every attention path, against the definition."""

import numpy as np
import pytest
import torch

import ambilm
from ambilm.example import Example, Targets, pack, prefix_reveal
from ambilm.models.attention import flex
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.fast.paths import FastPath
from ambilm.models.flops import near_pairs
from tests.models.attention.kernels import block_mask
from tests.models.samples import WINDOWED
from tests.runs.stored import checkpoint

CPU = torch.device("cpu")


def batch(moved=True):
    """Causal, bidirectional, prefix and short documents, and one whose masks have moved to its end."""
    order = np.r_[np.delete(np.arange(300), [5, 170]), 5, 170] if moved else np.arange(300)
    return pack(
        [
            Example.of(np.zeros(290)),
            Example.of(np.zeros(400), reveal=0),
            Example.of(np.zeros(3)),
            Example.of(np.zeros(300), reveal=prefix_reveal(300, 140), positions=order),
            Example.of(np.zeros(31), reveal=0),
        ]
    )


def visible(example, window):
    return example.visible() & (np.abs(example.positions[:, None] - example.positions) <= window)


@pytest.mark.parametrize("window", [7, 150])
@pytest.mark.parametrize("path", [None, FastPath.BATCHED_ATTENTION, FastPath.TILED_ATTENTION])
def test_outputs_and_gradients(path, window):
    example, dtype = batch(), torch.bfloat16 if path is FastPath.TILED_ATTENTION else torch.float32
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(len(example), n, 16, generator=generator).to(dtype) for n in (4, 2, 2, 4)
    )
    ours, exact = ([x.to(kind).detach().requires_grad_() for x in inputs] for kind in (dtype, torch.float64))
    key, value = (x.repeat_interleave(2, 1) for x in exact[1:])
    scores = torch.einsum("ihd,jhd->hij", exact[0], key) / 4
    weights = scores.masked_fill(~torch.tensor(visible(example, window)), -torch.inf).softmax(2)
    expected = torch.einsum("hij,jhd->ihd", weights, value)

    plan = AttentionPlan(example, 4, CPU, frozenset({path} - {None}))
    unlimited = plan.attend(*inputs, 0.0)  # so that the plan has cached what a window must not reuse
    found = plan.within(window).attend(*ours, 0.0)
    assert plan.attend(*inputs, 0.0).equal(unlimited)
    gradients = (
        torch.autograd.grad(found, ours, upstream),
        torch.autograd.grad(expected, exact, upstream.double()),
    )
    for a, b in zip((found, *gradients[0]), (expected, *gradients[1]), strict=True):
        assert (a - b).norm() < (0.02 if dtype == torch.bfloat16 else 1e-5) * b.norm()


@pytest.mark.parametrize("window", [7, 150, 300])
def test_flex_attention_skips_the_blocks_beyond_it(window):
    example = batch()
    mask, expected, slots = (
        block_mask(example, CPU, window),
        visible(example, window),
        torch.arange(1024),
    )
    assert np.array_equal(mask.mask_mod(0, 0, slots[:, None], slots), expected)
    tiles = expected.reshape(8, flex.BLOCK, 8, flex.BLOCK)
    listed = mask.to_dense()[0, 0].bool().numpy()
    assert (listed >= tiles.any((1, 3))).all()
    for row in range(8):
        assert (
            tiles[row]
            .all((0, 2))[mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].numpy()]
            .all()
        )
    assert window > 7 or listed.sum() < block_mask(example, CPU).to_dense().sum()


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("window", [1, 150, 1000])
def test_flops_count_only_the_pairs_within_it(window, moved):
    assert near_pairs(batch(moved), window) == visible(batch(moved), window).sum()


def test_the_cache_forgets_what_lies_beyond_it(tmp_path):
    model, tokens = ambilm.load(checkpoint(tmp_path, "nxtuni", WINDOWED)).transformer, np.arange(10, 30)
    whole = model.logits(Example.of(tokens, {"token": Targets.of(np.arange(20), tokens)}))["token"]
    cache = KVCache()
    for at, token in enumerate(tokens):
        step = Example.of([token], {"token": Targets.of([0], [0])}, reveal=at, positions=at)
        torch.testing.assert_close(model.logits(step, cache)["token"][0], whole[at], atol=1e-4, rtol=0)

"""Every fast path against the dense rule."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ambilm.example import NEVER, Example, pack, prefix_reveal
from ambilm.models.attention import flex
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.attention.sdpa import Pattern, attend_by_segment, split_segments
from ambilm.models.fast.paths import FastPath
from ambilm.models.fast.regions import without_fallback
from ambilm.models.flops import visible_pairs
from tests.models.attention.kernels import block_mask

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def documents(rng, longest=40):
    def of(reveal, horizon=None):
        return Example.of(np.zeros(len(reveal)), reveal=reveal, horizon=horizon)

    n = int(rng.integers(4, longest))
    order = np.r_[0, rng.integers(0, 5, n - 1)]
    return {
        "causal": of(np.arange(n)),
        "reversed": of(np.arange(n)[::-1]),
        "full": of(np.zeros(n)),
        "prefix": of(prefix_reveal(n, int(rng.integers(2, n)))),
        "two prefixes": of(np.r_[0, 0, 1, 2, 2, 3]),
        "permuted": of(np.r_[order, NEVER, NEVER], np.r_[order, 0, 2]),
        "looks ahead": of(np.arange(n), np.arange(n) + 2),
        "single": of([0]),
    }


def mixed_batch(seed, count=8, longest=40):
    rng = np.random.default_rng(seed)
    chosen = [list(documents(rng, longest).values())[rng.integers(8)] for _ in range(count)]
    return pack([document for document in chosen for _ in range(rng.integers(1, 3))])


def inputs(example, groups=4):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(len(example), n, 16, generator=generator).to(DEVICE) for n in (4, groups, groups)]


def dense(query, key, value, example):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = torch.einsum("ihd,jhd->hij", query, key) / 4
    hidden = ~torch.tensor(example.visible(), device=DEVICE)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def assert_like_dense(attend, example, groups, gradients=True):
    tensors = [x.requires_grad_(gradients) for x in inputs(example, groups)]
    found, expected = attend(*tensors), dense(*tensors, example)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    if gradients:
        upstream = torch.randn_like(expected)
        pairs = (torch.autograd.grad(output, tensors, upstream) for output in (found, expected))
        torch.testing.assert_close(*pairs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("groups", [4, 2])
def test_segments_equal_the_dense_rule(seed, groups):
    example = mixed_batch(seed)
    segments = split_segments(example, DEVICE)
    assert_like_dense(lambda q, k, v: attend_by_segment(q, k, v, segments, 0.0), example, groups)
    assert visible_pairs(example) == example.visible().sum()


def test_common_patterns_need_no_mask_and_equal_documents_share_a_call():
    made = documents(np.random.default_rng(0))
    names = ["causal", "causal", "full", "prefix", "reversed", "permuted"]
    found = [(s.pattern, s.count) for s in split_segments(pack([made[name] for name in names]), DEVICE)]
    assert found == [
        (Pattern.PREFIX, 2),
        (Pattern.FULL, 1),
        (Pattern.PREFIX, 1),
        (Pattern.REVERSED, 1),
        (Pattern.DENSE, 1),
    ]


def test_a_query_that_sees_nothing_and_a_scattered_document_are_refused():
    with pytest.raises(ValueError, match="must see"):
        split_segments(Example.of([5, 6], reveal=[1, 2], horizon=[0, 2]), DEVICE)
    with pytest.raises(ValueError, match="adjacent"):
        split_segments(replace(Example.of([5, 6, 7]), document=np.array([0, 1, 0])), DEVICE)


def padded(example):
    return pack([example, Example.of(np.zeros(-len(example) % flex.BLOCK), reveal=0)])


@pytest.mark.parametrize("seed", range(5))
def test_block_lists_are_right_and_skip_what_they_can(seed):
    """The kernel takes every pair of a full block, asks `mask_mod` in a partial one, and skips the rest."""
    example = padded(mixed_batch(seed, count=4, longest=500))
    mask, visible = block_mask(example, torch.device("cpu")), example.visible()
    slots = torch.arange(len(example))
    assert np.array_equal(mask.mask_mod(0, 0, slots[:, None], slots), visible)

    blocks = len(example) // flex.BLOCK
    tiles = visible.reshape(blocks, flex.BLOCK, blocks, flex.BLOCK)
    owners = example.document.reshape(blocks, flex.BLOCK)
    for row in range(blocks):
        partial = set(mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist())
        full = set(mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist())
        assert full == set(np.flatnonzero(tiles[row].all((0, 2))))
        assert partial >= set(np.flatnonzero(tiles[row].any((0, 2)))) - full
        assert all(set(owners[row]) & set(owners[column]) for column in partial)


def test_ordinary_patterns_list_no_block_in_vain():
    rng = np.random.default_rng(0)
    example = padded(pack([documents(rng, 500)[name] for name in ("causal", "prefix", "full") * 3]))
    blocks = len(example) // flex.BLOCK
    needed = example.visible().reshape(blocks, flex.BLOCK, blocks, flex.BLOCK).any((1, 3))
    assert np.array_equal(block_mask(example, torch.device("cpu")).to_dense()[0, 0], needed)


@pytest.mark.parametrize("groups", [pytest.param(2, marks=[] if DEVICE.type == "cuda" else pytest.mark.slow)])
def test_the_compiled_block_kernel_equals_the_dense_rule(groups):
    """On a CPU it needs a C++ compiler, and has no backward pass."""
    example = padded(mixed_batch(0, count=4, longest=300))
    plan = AttentionPlan(example, 4, DEVICE, frozenset({FastPath.FLEX_ATTENTION}))
    with without_fallback():  # or a kernel that fails would leave the work to the plain path
        assert_like_dense(lambda *qkv: plan.attend(*qkv, 0.0), example, groups, DEVICE.type == "cuda")

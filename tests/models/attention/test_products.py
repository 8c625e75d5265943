"""Attention as tiled bf16 products, against the dense rule in fp64."""

import numpy as np
import pytest
import torch

from ambilm.example import Example, pack
from ambilm.models.attention import products
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.fast.paths import PLAIN, FastPath
from tests.models.attention.test_attention import DEVICE, dense, documents
from tests.models.test_costs import Results

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the reference would be on the GPU")
TILED = frozenset({FastPath.TILED_ATTENTION})


def noise(slots, groups, size=1.0):
    generator = torch.Generator().manual_seed(0)
    shapes = ((4, size), (groups, size), (groups, 1), (4, 1))
    return [(s * torch.randn(slots, n, 16, generator=generator)).bfloat16() for n, s in shapes]


def results(attend, *tensors):
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, tensors[3])]


def by(example, fast):
    return lambda *qkv: AttentionPlan(example, 4, DEVICE, fast).attend(*qkv, 0.0)


def assert_about_as_exact_as_sdpa(example, tensors):
    exact = results(lambda *qkv: dense(*qkv, example), *(x.double() for x in tensors))
    tiled, sdpa = (results(by(example, fast), *tensors) for fast in (TILED, PLAIN))
    for ours, theirs, expected in zip(tiled, sdpa, exact, strict=True):
        assert (ours - expected).norm() < 2 * (theirs - expected).norm()


@pytest.mark.parametrize("size", [0.3, 1, 4], ids=["flat", "ordinary", "scores up to 60"])
@pytest.mark.parametrize(("groups", "scores"), [(4, 2**21), (2, 2**16)])
def test_every_pattern_is_about_as_exact_as_sdpa(monkeypatch, size, groups, scores):
    monkeypatch.setattr(products, "_SCORES", scores)
    made = documents(np.random.default_rng(0), longest=400)
    assert len(made["causal"]) > 2 * products._TILE
    for name in ("causal", "reversed", "full", "prefix", "permuted", "looks ahead"):
        example = pack([made["single"], made[name], made["two prefixes"]])
        assert_about_as_exact_as_sdpa(example, noise(len(example), groups, size))


def test_scores_that_are_all_far_below_zero():
    query, key, *rest = noise(70, 4)
    assert_about_as_exact_as_sdpa(Example.of(np.zeros(70)), [query + 8, key - 8, *rest])


def test_a_hidden_key_changes_no_bit():
    example, (query, key, value, _) = Example.of(np.zeros(200)), noise(200, 4)
    before = by(example, TILED)(query, key, value)
    key[150:], value[150:] = 100 * query[:50], 1e4
    assert by(example, TILED)(query, key, value)[:150].equal(before[:150])


def test_hidden_tiles_are_skipped_and_no_scores_are_kept():
    example = Example.of(np.zeros(1024))
    document = products.TiledDocument(example, slice(0, 1024))
    for tiles in (document.by_query, document.by_key):
        areas = [(t.rows.stop - t.rows.start) * (t.columns.stop - t.columns.start) for t in tiles]
        assert sum(areas) == 36 * 128**2
    inputs = [x.requires_grad_() for x in noise(1024, 4)[:3]]
    with Results() as made:
        output = products.attend_by_product(*inputs, [document])
    assert sum(made.alive()) < 5 * output.numel()

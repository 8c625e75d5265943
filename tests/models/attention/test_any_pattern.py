"""Each attention path that runs on a CPU follows the dense rule on any batch, in outputs and gradients."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ambilm.example import NEVER, Example, pack, prefix_reveal
from ambilm.models.attention import buckets, products
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.fast.paths import PLAIN, FastPath

CPU = torch.device("cpu")
HEADS, WIDTH = 4, 8
BATCHED = frozenset({FastPath.BATCHED_ATTENTION})
TILED = frozenset({FastPath.TILED_ATTENTION})
half_as_many = settings(max_examples=settings().max_examples // 2)


@st.composite
def documents(draw):
    """One document, whose pattern may or may not have a kernel of its own. Each slot sees something."""
    n = draw(st.integers(1, 12) | st.sampled_from([33, 127, 128, 129, 150]))  # A tile has 128 slots.
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    pattern = draw(st.sampled_from(["prefix", "full", "causal", "reversed", "ranks", "any"]))
    horizon = None
    if pattern == "prefix":
        reveal = prefix_reveal(n, draw(st.integers(0, n)))
    elif pattern == "full":
        reveal = np.zeros(n, int)
    elif pattern in ("causal", "reversed"):
        reveal = np.arange(n) if pattern == "causal" else np.arange(n)[::-1]
    else:
        reveal = rng.integers(-1, draw(st.integers(0, n)), n, endpoint=True)
    if pattern == "any":  # A slot may see ahead, or not see itself, or be seen by none.
        anchor = rng.integers(n)
        horizon = reveal[anchor] + rng.integers(0, 4, n)
        reveal[(rng.random(n) < 0.3) & (np.arange(n) != anchor)] = NEVER
    positions = draw(st.sampled_from([np.arange(n), rng.permutation(n), rng.integers(0, n, n)]))
    return Example.of(
        np.zeros(n), reveal=reveal, horizon=horizon, positions=positions, types=rng.integers(0, 3, n)
    )


@st.composite
def batches(draw):
    """Up to four documents. Each may come twice, since equal documents share a call."""
    distinct = draw(st.lists(documents(), min_size=1, max_size=4))
    return pack([document for document in distinct for _ in range(draw(st.integers(1, 2)))])


def noise(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def results(attend, inputs, upstream):
    """The output, and the gradient of each input, in fp64."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = attend(*leaves)
    gradients = torch.autograd.grad(output, leaves, upstream.to(output.dtype), materialize_grads=True)
    return [each.detach().double() for each in (output, *gradients)]


def dense(query, key, value, visible, bias=0):
    key, value = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("ihd,jhd->hij", query, key) / WIDTH**0.5 + bias
    weights = scores.masked_fill(~torch.tensor(visible), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, value)


def rule(example, window=None):
    """Which slot sees which, from the definition."""
    i, j = np.ogrid[: len(example), : len(example)]
    visible = (example.document[i] == example.document[j]) & (example.reveal[j] <= example.horizon[i])
    return (
        visible if window is None else visible & (abs(example.positions[i] - example.positions[j]) <= window)
    )


@pytest.mark.parametrize("path", ["plain", "batched", "tiled", "cached"])
@half_as_many
@given(batches(), st.sampled_from([1, 2, 4]), st.none() | st.integers(1, 40), st.booleans())
def test_absolute_attention(path, example, groups, window, in_pieces):
    if not rule(example, window).any(1).all():
        window = None
    dtype = torch.bfloat16 if path == "tiled" else torch.float64
    *inputs, upstream = noise(
        *[(len(example), n, WIDTH) for n in (HEADS, groups, groups, HEADS)], dtype=dtype
    )
    exact = [each.double() for each in inputs]
    expected = results(lambda *qkv: dense(*qkv, rule(example, window)), exact, upstream)

    fast = {"batched": BATCHED, "tiled": TILED}.get(path, PLAIN)
    with (
        mock.patch.object(buckets, "_MOST_SCORES", 20_000 if in_pieces else buckets._MOST_SCORES),
        mock.patch.object(products, "_SCORES", 2**15 if in_pieces else products._SCORES),
    ):
        plan = AttentionPlan(example, HEADS, CPU, fast, KVCache() if path == "cached" else None)
        found = results(lambda *qkv: plan.within(window).attend(*qkv, 0.0), inputs, upstream)
    # bf16 keeps 8 bits. One slot that is wrongly seen or hidden in a short document moves a result by tenths.
    tolerance = {"atol": 0.05, "rtol": 0.03} if path == "tiled" else {"atol": 1e-10, "rtol": 1e-10}
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("fast", [PLAIN, BATCHED], ids=["plain", "batched"])
@half_as_many
@given(batches())
def test_relative_attention(fast, example):
    plan, slots = AttentionPlan(example, HEADS, CPU, fast), (len(example), HEADS)
    wide, table = (*slots, WIDTH), (2 * plan.reach + 1, HEADS, WIDTH)
    *inputs, upstream = noise(wide, wide, (*slots, 1), wide, wide, table, wide)
    distance = torch.tensor(example.positions[:, None] - example.positions + plan.reach)
    apart = torch.tensor(example.types[:, None] != example.types)

    def by_definition(content_query, position_query, segment_score, key, value, distances):
        by_distance = torch.einsum("ihd,rhd->hir", position_query, distances)
        bias = by_distance.gather(2, distance.expand(HEADS, -1, -1)) + segment_score.transpose(0, 1) * apart
        return dense(content_query, key, value, rule(example), bias)

    found = results(lambda *tensors: plan.attend_relative(tensors[:3], *tensors[3:], 0.0), inputs, upstream)
    torch.testing.assert_close(found, results(by_definition, inputs, upstream), atol=1e-10, rtol=1e-10)

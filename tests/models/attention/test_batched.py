"""Attention batched across documents, against the dense rule and the plain path."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ambilm.example import MEMORY, pack
from ambilm.models.attention import buckets, plan, relative_buckets, varlen
from ambilm.models.attention.plan import AttentionPlan
from ambilm.models.batch import Batch
from ambilm.models.fast.paths import PLAIN, FastPath
from ambilm.objectives import Context, objective_from
from tests.models.attention import kernels
from tests.models.attention.test_attention import DEVICE, assert_like_dense, documents, mixed_batch
from tests.models.small import ARCHITECTURES, VOCABULARY, document_of, small_model, text

BATCHED = frozenset({FastPath.BATCHED_ATTENTION})
VARLEN = BATCHED | {FastPath.VARLEN_ATTENTION}
CPU = torch.device("cpu")


@pytest.fixture(params=["one bucket", "several buckets", "several calls a document"])
def sizes(request, monkeypatch):
    if request.param == "several buckets":
        monkeypatch.setattr(buckets, "_CALL_IN_SCORES", 1000)
    elif request.param != "one bucket":
        monkeypatch.setattr(buckets, "_MOST_SCORES", 1500)
        monkeypatch.setattr(relative_buckets, "KEYS_WITH_BIAS_KEPT", 16)


@pytest.fixture
def no_plain_path(monkeypatch):
    """Call it, and any later use of the plain path fails."""
    return lambda: [monkeypatch.delattr(plan, name) for name in ("attend_by_segment", "attend_by_tile")]


@pytest.mark.parametrize(("seed", "groups"), [(0, 4), (1, 2), (2, 1)])
def test_buckets_equal_the_dense_rule(sizes, no_plain_path, seed, groups):
    no_plain_path()
    example = pack([mixed_batch(seed), *documents(np.random.default_rng(seed)).values()])
    planned = AttentionPlan(example, 4, DEVICE, BATCHED)
    assert_like_dense(lambda *qkv: planned.attend(*qkv, 0.0), example, groups)


def unmasked(names):
    rng = np.random.default_rng(0)
    return pack([documents(rng)[name] for name in names * 2])


@pytest.mark.skipif(DEVICE != CPU, reason="the real kernel has no fp32, and its probe's test covers it")
@pytest.mark.parametrize(
    ("names", "calls"),
    [(["causal", "single"], 1), (["full"], 1), (["prefix"], 2), (["full", "causal", "prefix", "single"], 2)],
)
def test_variable_length_calls_equal_the_dense_rule(monkeypatch, names, calls):
    made = []
    monkeypatch.setattr(varlen, "flash", lambda *given: made.append(given) or kernels.flash(*given))
    example = unmasked(names)
    planned = AttentionPlan(example, 4, CPU, VARLEN)
    assert_like_dense(lambda *qkv: planned.attend(*qkv, 0.0), example, groups=2)
    assert len(made) == calls


def test_torch_has_the_variable_length_operator_and_its_gradient():
    example, meta = unmasked(["prefix", "causal"]), torch.device("meta")
    inputs = [torch.empty(len(example), n, 16, device=meta).bfloat16().requires_grad_() for n in (4, 2, 2)]
    result = AttentionPlan(example, 4, meta, frozenset({FastPath.VARLEN_ATTENTION})).attend(*inputs, 0.1)
    assert "FlashAttention" in result.grad_fn.next_functions[0][0].next_functions[0][0].name()
    assert [x.shape for x in torch.autograd.grad(result, inputs, result)] == [x.shape for x in inputs]


def test_a_pattern_that_flash_attention_lacks_goes_to_the_buckets(no_plain_path):
    no_plain_path()
    example = unmasked(["causal", "reversed"])
    planned = AttentionPlan(example, 4, DEVICE, VARLEN)
    assert_like_dense(lambda *qkv: planned.attend(*qkv, 0.0), example, groups=4)


def xlnet_rows():
    """Both streams, two segments, reversed positions and memory, beside ordinary documents."""
    rng, objective = np.random.default_rng(0), objective_from("xlnet")
    texts = [document_of(rng.integers(4, 101, size=n), id) for id, n in enumerate((55, 50, 9, 30, 52))]
    context = Context(VOCABULARY, texts, np.full(101, 1 / 101, np.float32), 0.5)
    rows = [objective.example(each, context, rng) for each in texts]
    rows[1] = replace(rows[1], positions=rows[1].positions.max() - rows[1].positions)
    recalling = text(20, targets=range(6, 20), reveal=np.r_[[-1] * 6, 0:14], types=np.arange(20) // 12)
    recalling.tokens[:6] = MEMORY
    return pack([*rows, recalling, text(1), text(17, reveal=0, types=np.arange(17) % 3)])


def losses_and_gradients(model, example, fast, seed=0):
    memory = torch.randn(3, 6, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    batch = Batch(
        example, model.spec, model.placement, CPU, recalled=dict(enumerate(memory)), fast=fast, seed=(seed,)
    )
    total, losses = model.train()(batch)
    return losses["token"], torch.autograd.grad(total, list(model.layers.parameters()))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_has_the_losses_and_gradients_of_the_plain_path(sizes, no_plain_path, architecture):
    model, example = small_model(architecture), xlnet_rows()
    expected = losses_and_gradients(model, example, PLAIN)
    no_plain_path()
    torch.testing.assert_close(losses_and_gradients(model, example, BATCHED), expected, atol=2e-4, rtol=1e-4)


def test_keys_that_share_a_position_take_the_plain_relative_path():
    model, example = small_model("xlnet"), pack([text(9, positions=np.arange(9) // 2), text(5)])
    found, expected = (losses_and_gradients(model, example, fast) for fast in (BATCHED, PLAIN))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["shared", "xlnet"])
def test_dropout_is_a_function_of_the_seed_in_both_passes(sizes, architecture):
    model, example = small_model(architecture, attention_dropout=0.3).double(), xlnet_rows()
    attention = model.layers["0"].self_attention.core_attention.train()

    def attend(*qkv, seed=0):
        return attention(*qkv, Batch(example, model.spec, model.placement, CPU, fast=BATCHED, seed=(seed,)))

    inputs = [torch.randn(len(example), 4, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert attend(*inputs).equal(attend(*inputs))
    assert not attend(*inputs).allclose(attend(*inputs, seed=1))


def test_many_documents_take_few_calls_and_little_padding():
    lengths = np.random.default_rng(0).exponential(300, 200).clip(5, 1024).astype(int)
    example = pack([text(length) for length in lengths])
    calls = AttentionPlan(example, 12, CPU, BATCHED)._buckets.calls
    assert len(calls) < 20
    assert sum(call.queries.size * call.keys.shape[1] for call in calls) < 1.25 * (lengths**2).sum()

"""Which fast paths a job is offered, what their probes catch, and that they check the job's own kernel."""

import functools

import pytest
import torch

from ambilm.example import pack
from ambilm.models.attention import buckets, flex, probes, relative_buckets, varlen
from ambilm.models.attention.probes import attention_probes, compare_with_dense
from ambilm.models.attention.sdpa import sdpa
from ambilm.models.batch import Batch
from ambilm.models.fast import regions
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import PLAIN, FastPath
from ambilm.models.placement import Placement
from ambilm.models.transformer import Transformer
from tests.models.attention import kernels
from tests.models.attention.test_attention import DEVICE
from tests.models.small import small_spec, text

FLEX, VARLEN = FastPath.FLEX_ATTENTION, FastPath.VARLEN_ATTENTION
BATCHED, TILED = FastPath.BATCHED_ATTENTION, FastPath.TILED_ATTENTION
COMPILED = frozenset({FastPath.COMPILED_LAYERS})
BF16, FP32 = torch.bfloat16, torch.float32


def job(architecture="shared", device="cpu", dtype=BF16, setting="auto", training=True, **model):
    spec = small_spec(architecture, **{"width": 64} | model)
    return Job(spec, torch.device(device), dtype, setting, training)


@pytest.mark.parametrize(
    ("given", "offered"),
    [
        ({"device": "cuda"}, [FLEX]),
        ({"device": "meta"}, [FLEX]),
        ({"device": "cuda", "dropout": 0.1}, [VARLEN, BATCHED]),
        ({"device": "cuda", "dropout": 0.1, "dtype": FP32}, [BATCHED]),
        ({"device": "cuda", "dropout": 0.1, "attention_dropout": 0}, [FLEX]),
        ({"device": "cuda", "dropout": 0.1, "training": False, "dtype": FP32}, [FLEX]),
        ({"device": "cuda", "architecture": "xlnet"}, [BATCHED]),
        ({"device": "cuda", "width": 48}, []),
        ({"device": "cuda", "setting": False}, []),
        ({}, [TILED]),
        ({"dropout": 0.1}, []),
        ({"dtype": FP32}, []),
        ({"setting": False}, []),
        ({"setting": True, "dropout": 0.1}, [BATCHED]),
    ],
    ids=str,
)
def test_what_is_offered(monkeypatch, given, offered):
    monkeypatch.setattr(probes, "_sdpa_is_slow_in_bf16", lambda: True)
    assert list(attention_probes(job(**given))) == offered


def test_the_variable_that_turns_off_flex_attention(monkeypatch):
    monkeypatch.setenv("AMBILM_FLEX_ATTENTION", "0")
    assert list(attention_probes(job(device="cuda"))) == [VARLEN, BATCHED]


@pytest.mark.parametrize(
    ("path", "given"),
    [
        (FLEX, {"architecture": "modern"}),
        (FLEX, {"dtype": FP32, "training": False}),
        (VARLEN, {"architecture": "modern", "dropout": 0.1}),
        (BATCHED, {"architecture": "modern", "dropout": 0.1}),
        (BATCHED, {"architecture": "xlnet", "dropout": 0.1}),
        (BATCHED, {"architecture": "xlnet", "width": 128, "heads": 1}),
        (TILED, {"width": 256, "heads": 2}),
    ],
    ids=str,
)
def test_a_sound_path_passes(monkeypatch, path, given):
    """With a GPU, on the real kernels."""
    if DEVICE.type == "cpu":
        kernels.in_place_of_flex_attention(monkeypatch.setattr)
        monkeypatch.setattr(varlen, "flash", kernels.flash)
    assert compare_with_dense(job(device="cpu" if path is TILED else DEVICE, **given), path) is None


def other_draws_going_backward(*arguments):
    first, second = sdpa(*arguments), sdpa(*arguments)
    return first.detach() + (second - second.detach())


@pytest.mark.parametrize(
    ("architecture", "kernel"),
    [
        ("shared", lambda q, k, v, mask, dropout: sdpa(q, k, v, None, dropout)),
        ("shared", lambda q, k, v, mask, dropout: sdpa(q, k, v, mask, 0.0)),
        ("shared", other_draws_going_backward),
        ("xlnet", lambda q, k, v, bias, dropout: sdpa(q, k, v, bias.detach() + 0 * bias.exp(), dropout)),
    ],
    ids=["no mask", "no dropout", "other draws going backward", "no gradient for the bias"],
)
def test_a_wrong_kernel_fails(monkeypatch, architecture, kernel):
    for module in (buckets, relative_buckets):
        monkeypatch.setattr(module, "sdpa", kernel)
    with pytest.raises(ArithmeticError, match=r"differs from the dense rule|drops no"):
        compare_with_dense(job(architecture, dropout=0.1), BATCHED)


def test_flash_attention_that_aligns_at_the_top_left_fails(monkeypatch):
    def top_left(query, key, value, query_edges, key_edges, *rest):
        pairs = zip(key_edges, query_edges.diff(), strict=False)
        first = torch.cat([start + torch.arange(count) for start, count in pairs])
        return kernels.flash(query, key[first], value[first], query_edges, query_edges, *rest)

    monkeypatch.setattr(varlen, "flash", top_left)
    with pytest.raises(ArithmeticError, match="differs from the dense rule"):
        compare_with_dense(job(dropout=0.1), VARLEN)


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that dynamo hands to the compiler, the strides of its queries, keys and values."""
    found = []

    def backend(graph, _):
        [call] = (node for node in graph.graph.nodes if "flex_attention" in str(node.target))
        found.append([x.meta["example_value"].stride() for x in call.args[:3]])
        return graph

    def compile_region(function):
        if function is not flex._KERNEL.function:
            return function
        return torch.compile(function, dynamic=False, fullgraph=True, backend=backend)

    monkeypatch.setattr(regions.Region, "_compiled", property(lambda region: compiled(region.function)))
    compiled = functools.cache(compile_region)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    yield found
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("architecture", "training", "layers"),
    [("shared", True, COMPILED), ("modern", True, COMPILED), ("shared", True, PLAIN), ("bert", False, PLAIN)],
)
def test_the_probe_compiles_flex_attention_for_every_later_length(graphs, architecture, training, layers):
    sizes = {"width": 96, "heads": 6, "kv_heads": 3 if architecture == "modern" else 6, "layers": 1}
    compare_with_dense(job(architecture, dtype=FP32, training=training, **sizes), FLEX)
    assert len(graphs) == 1 + training
    # Only with strides that it knows can the compiler prove loads aligned, and pipeline them.
    heads = (6, sizes["kv_heads"], sizes["kv_heads"])
    for strides in graphs:
        assert [tuple(map(str, each[1:])) for each in strides] == [("16", str(16 * n), "1") for n in heads]

    model = Transformer(small_spec(architecture, **sizes), Placement.whole(), fast=layers | {FLEX})
    model.allocate(torch.device("cpu"), FP32)
    model.train(training)
    for count in (1, 4, 7, 13):
        example = pack([text(60 - index) for index in range(count)])
        batch = Batch(example, model.spec, model.placement, model.device, fast=model.fast)
        for gradients in {False, training}:
            with torch.set_grad_enabled(gradients):
                model(batch)
        assert "_blocks" in vars(batch.attention)
    assert len(graphs) == 1 + training

"""The compiled layers and loss against the plain path. Only the slow tests need a compiler."""

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from ambilm.errors import AmbilmError
from ambilm.example import pack
from ambilm.models import embedding
from ambilm.models.attention import positions
from ambilm.models.batch import Batch
from ambilm.models.config import LOGITS_PER_CHUNK, Mup
from ambilm.models.fast import elementwise, regions, softmax
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import PLAIN, FastPath, verified
from ambilm.models.placement import Placement
from ambilm.models.transformer import Transformer, model_probes
from tests.models.small import ARCHITECTURES, random_weights, small_spec, text

CPU = torch.device("cpu")
COMPILED = frozenset({FastPath.COMPILED_LAYERS, FastPath.COMPILED_LOSS})


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    def forget():
        torch.compiler.reset()
        modules = elementwise, embedding, positions, softmax
        for region in (each for module in modules for each in vars(module).values()):
            if isinstance(region, regions.Region):
                vars(region).pop("_compiled", None)
                region.failure = None

    forget()
    yield
    forget()


def compile_with(monkeypatch, backend):
    """Trace and guard as always, but hand the graphs to `backend` in place of Inductor."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **others: real(f, backend=backend, **others))


def probed(spec, dtype=torch.float32):
    probes = model_probes(Job(spec, CPU, dtype, True, training=True))
    return verified({path: probes[path] for path in COMPILED})


def build(spec, fast, dtype=torch.float32):
    model, weights = Transformer(spec, Placement.whole(), fast=fast), random_weights(spec)
    model.allocate(CPU, dtype)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(model.placement.shard(weights[name], model.parameter_specs[name]))
    return model.train()


def outcome(model, lengths=(60, 47, 21)):
    """Each target's loss, and every gradient as one vector. Padding would shift dropout's draws."""
    example = pack([text(length, seed=length) for length in lengths])
    model.zero_grad()
    total, losses = model(Batch(example, model.spec, model.placement, CPU, seed=(5,), fast=model.fast))
    total.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return losses["token"], torch.cat(gradients).float()


def assert_like_plain(spec, dtype):
    assert probed(spec, dtype) == COMPILED
    exact = outcome(build(spec, PLAIN))
    errors = [
        [
            (ours - right).norm() / right.norm()
            for ours, right in zip(outcome(build(spec, fast, dtype)), exact, strict=True)
        ]
        for fast in (COMPILED, PLAIN)
    ]
    for compiled, plain in zip(*errors, strict=True):
        assert compiled <= 1.5 * plain + 1e-5  # in fp32 the plain error is zero


@pytest.mark.parametrize(("architecture", "dropout"), [("bert", 0.2), ("modern", 0.0)])
def test_the_traced_regions_give_the_plain_losses_and_gradients(architecture, dropout, monkeypatch):
    compile_with(monkeypatch, "eager")
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 128 * 24)
    assert_like_plain(small_spec(architecture, dropout=dropout), torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_compiled_regions_give_the_plain_losses_and_gradients(architecture, dtype, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 128 * 24)
    assert_like_plain(small_spec(architecture, dropout=0.2 * (architecture == "bert")), dtype)


@pytest.mark.parametrize(("architecture", "mup"), [("shared", None), ("shared", Mup()), ("modern", None)])
def test_the_probe_builds_every_kernel_that_training_and_validation_call(monkeypatch, architecture, mup):
    graphs = []
    compile_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs))
    spec = small_spec(architecture, activation="relu", dropout=0.1, mup=mup)
    model = build(spec, probed(spec))
    model.recompute = architecture == "modern"
    after_probe = len(graphs)
    for lengths in [(9,), (1,), (64, 64), (64, 64, 17), (2,), (40,) * 9]:
        outcome(model.train(), lengths)
        model.eval().losses(pack([text(length) for length in lengths]))
        model.losses(pack([text(length, targets=range(0, length, 2)) for length in lengths]))
    assert len(graphs) == after_probe > 0


def test_without_a_compiler_the_probes_say_so_and_nothing_is_compiled(monkeypatch, capsys):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    compile_with(monkeypatch, missing)
    assert probed(small_spec()) == PLAIN
    warnings = capsys.readouterr().err
    assert "without compiled layers" in warnings
    assert "without compiled loss" in warnings


@pytest.mark.parametrize("fault", ["outputs", "gradients"])
def test_a_kernel_that_is_a_little_wrong_is_not_used(fault, monkeypatch):
    def spoil(x):
        return x * 1.001 if fault == "outputs" else x.detach() + (x - x.detach()) * 1.001

    def backend(graph, _):
        return lambda *inputs: [spoil(each) if each.is_floating_point() else each for each in graph(*inputs)]

    compile_with(monkeypatch, backend)
    assert probed(small_spec()) == (PLAIN if fault == "outputs" else {FastPath.COMPILED_LOSS})


def test_a_compiler_that_fails_after_start_up_costs_only_speed(monkeypatch, capsys):
    disk = {"full": False}

    def backend(graph, _):
        if disk["full"]:
            raise OSError("No space left on device")
        return graph

    compile_with(monkeypatch, backend)
    region = regions.Region(torch.nn.functional.silu, varying=1)
    region(torch.randn(8, 4))
    disk["full"], other = True, torch.linspace(-2, 2, 15).view(3, 5)
    torch.testing.assert_close(region(other), other * other.sigmoid())
    assert "silu runs uncompiled" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["outputs", "gradients"])
def test_a_graph_that_is_compiled_after_start_up_is_checked_before_its_result_is_used(
    fault, monkeypatch, capsys
):
    def backend(graph, inputs):
        if inputs[-1].shape[1] == 4:
            return graph
        if fault == "outputs":
            return lambda *inputs: [each * 1.01 for each in graph(*inputs)]
        return lambda *inputs: [each.detach() + (each - each.detach()) * 1.01 for each in graph(*inputs)]

    compile_with(monkeypatch, backend)
    region = regions.Region(torch.nn.functional.silu, varying=1)
    for width in (4, 5):
        leaf = torch.linspace(-2, 2, 3 * width).view(3, width).requires_grad_()
        found, expected = region(leaf * 2), 2 * leaf * (2 * leaf).sigmoid()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaf) for each in (found, expected)))
        assert ("silu runs uncompiled" in capsys.readouterr().err) == (width == 5)
    with regions.without_fallback(), pytest.raises(AmbilmError, match="not close"):
        region(torch.randn(3, 5))  # torch still holds the faulty graph


def test_a_check_leaves_the_inputs_gradients_and_hooks_alone(monkeypatch):
    compile_with(monkeypatch, "eager")
    leaf, gain, hooked = torch.randn(6, 8, requires_grad=True), torch.nn.Parameter(torch.randn(8)), []
    gain.register_hook(hooked.append)
    residual = leaf.exp()
    branch = residual.sin()  # one input depends on the other, as in a layer
    regions.Region(lambda a, b, gain: (a + b) * gain, varying=2)(branch, residual, gain).sum().backward()
    torch.testing.assert_close(leaf.grad, (1 + residual.cos()) * residual * gain)
    assert len(hooked) == 1


@pytest.mark.parametrize("size", [8, 6])
@pytest.mark.parametrize("start", [0, 1, 4])
def test_a_kernel_is_never_given_a_parameter_off_a_16_byte_boundary(monkeypatch, start, size):
    given = []
    monkeypatch.setattr(regions, "compile_region", lambda f: lambda x, y: given.append(y) or f(x, y))
    bias = torch.nn.Parameter(torch.randn(16)[start : start + size])
    regions.Region(torch.add, varying=1)(torch.zeros(3, size), bias).sum().backward()
    assert given[0].data_ptr() % 16 == 0 and given[0].equal(bias)
    assert (given[0].data_ptr() == bias.data_ptr()) == (start != 1)
    assert bias.grad.tolist() == [3] * size

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from ambilm.errors import UserError
from ambilm.example import UNUSED, Example, Targets, pack, prefix_reveal
from ambilm.models.attention import relative
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.batch import Batch
from ambilm.models.config import LOGITS_PER_CHUNK, HeadConfig
from ambilm.models.fast.paths import PLAIN, FastPath
from ambilm.models.flops import training_flops
from ambilm.models.heads.lm_head import LMHead
from ambilm.models.megatron import TransformerLayer
from ambilm.models.parameters import count_parameters, parameter_specs
from ambilm.models.placement import Placement
from ambilm.models.transformer import Transformer
from ambilm.models.weights import initial_weights
from tests.models.small import ARCHITECTURES, random_weights, small_model, small_spec, text
from tests.reference import reference_logits

every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def total_loss(model, example):
    return model(Batch(example, model.spec, model.placement, model.device))[0]


@every_architecture
def test_the_parameter_specs_list_what_the_megatron_layers_hold(architecture):
    model = small_model(architecture)
    assert all(isinstance(layer, TransformerLayer) for layer in model.layers.values())
    found = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert found == {name: entry.local_shape(1) for name, entry in parameter_specs(model.spec).items()}


@pytest.mark.parametrize("targets", [None, [3, 11]], ids=["all slots", "last layer narrowed"])
def test_logits_equal_plain_torch(targets):
    model, example = small_model(segment_types=0), text(13, targets=targets, reveal=prefix_reveal(13, 5))
    expected = reference_logits(random_weights(model.spec), model.spec.config, example)
    torch.testing.assert_close(model.logits(example)["token"], expected[example.targets["token"].at[:, 0]])


@every_architecture
def test_a_document_gets_the_same_logits_whatever_it_is_packed_with(architecture):
    model, example = small_model(architecture), text(9, reveal=0)
    alone = model.logits(example)["token"]
    for seed in (1, 2):
        packed = model.logits(pack([text(7, seed), example, text(9, seed, reveal=0)]))["token"]
        torch.testing.assert_close(packed[7:16], alone, atol=1e-5, rtol=0)


@every_architecture
def test_the_cache_gives_the_logits_of_one_pass(architecture):
    model, whole, cache = small_model(architecture), text(9, reveal=prefix_reveal(9, 4)), KVCache()

    def piece(start, stop):
        at = np.arange(stop - start)
        places = {name: getattr(whole, name)[start:stop] for name in ("reveal", "positions")}
        return Example.of(whole.tokens[start:stop], {"token": Targets.of(at, at)}, **places)

    stepped = [model.logits(piece(start, stop), cache)["token"] for start, stop in ((0, 5), (5, 6), (6, 9))]
    torch.testing.assert_close(torch.cat(stepped), model.logits(whole)["token"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["token", "boundary"])
def test_the_fused_loss_equals_cross_entropy_in_value_and_gradient(head, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 128 * 8)
    model, rng = small_model("bert"), np.random.default_rng(0)
    at = rng.integers(20, size=(11, 1 if head == "token" else 2))
    targets = Targets.of(at, rng.integers(101, size=11), offset=np.arange(11), weight=rng.random(11))
    batch = Batch(replace(text(20), targets={head: targets}), model.spec, model.placement, model.device)
    states, ready = torch.randn(20, 32, requires_grad=True), batch.heads[head]

    total, losses = model.heads[head](states, ready)
    expected = functional.cross_entropy(
        model.heads[head].logits(states, ready), ready.label, reduction="none"
    )
    torch.testing.assert_close(losses, expected)
    inputs = [states, *model.heads[head].parameters()]
    pairs = (
        torch.autograd.grad(3 * loss, inputs) for loss in (total, expected @ torch.tensor(targets.weight))
    )
    torch.testing.assert_close(*pairs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fused", [set(), {"cpu"}], ids=["as on a CPU", "as on a GPU"])
def test_relative_attention_draws_the_same_dropout_going_backward(fused, monkeypatch):
    """Its scores are made again for the backward pass. Finite differences see only the forward one."""
    monkeypatch.setattr(relative, "_FUSES_A_BIAS", fused)
    monkeypatch.setitem(relative._SCORES_PER_TILE, "cpu", 60)
    model, example = (
        small_model("xlnet", dropout=0.3).double(),
        pack([text(5, types=[0, 0, 1, 1, 2]), text(3)]),
    )
    batch = Batch(example, model.spec, model.placement, model.device)
    attention = model.layers["0"].self_attention.core_attention.train()

    def attend(*qkv):
        torch.manual_seed(0)
        return attention(*qkv, batch)

    inputs = [torch.randn(8, 4, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert not attend(*inputs).allclose(attention.eval()(*inputs, batch))


def test_an_added_token_takes_no_probability():
    spec = small_spec().model_copy(update={"output_size": 100})
    model, example = Transformer.whole(spec, random_weights(spec)), text(5, targets=[1])
    logits = small_model().logits(example)["token"][:, :100]
    expected = functional.cross_entropy(
        logits, torch.tensor(example.targets["token"].label), reduction="none"
    )
    torch.testing.assert_close(model.losses(example)["token"], expected)


def test_a_pointer_chooses_only_among_the_slots_it_reads():
    spec = small_spec().model_copy(update={"heads": {"choice": HeadConfig(kind="pointer")}})
    targets = Targets.of([[1, 4, 7], [1, 4, UNUSED]], [2, 0])
    logits = Transformer.whole(spec, random_weights(spec)).logits(
        replace(text(9), targets={"choice": targets})
    )
    assert logits["choice"][0, :2].equal(logits["choice"][1, :2]) and logits["choice"][1, 2] == -torch.inf


@pytest.mark.parametrize("targets", [None, [0, 5, 9]])
def test_flops_agree_with_torchs_counter(targets):
    spec = small_spec("bert").model_copy(update={"vocab_size": 128, "output_size": 128})
    model, example = (
        Transformer.whole(spec, random_weights(spec)).train(),
        text(40, targets=targets, reveal=0),
    )
    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with unfused, FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        total_loss(model, example).backward()
    assert counter.get_total_flops() == pytest.approx(training_flops(spec, example), rel=1e-3)


def test_initial_weights_depend_on_the_seed_and_not_on_the_other_tensors():
    first, deeper = initial_weights(small_spec(), 0), initial_weights(small_spec(layers=5), 0)
    name = "layers.1.mlp.linear_fc1.weight"
    assert first[name].equal(deeper[name]) and not first[name].equal(initial_weights(small_spec(), 1)[name])
    assert not first[name].equal(first["layers.2.mlp.linear_fc1.weight"])
    assert first[name].std() == pytest.approx(0.02, rel=0.05)
    assert sum(tensor.numel() for tensor in first.values()) == count_parameters(small_spec())


def test_ids_and_positions_out_of_range_are_refused():
    with pytest.raises(UserError, match="outside the model's vocabulary"):
        small_model().losses(Example.of([5, 101]))
    with pytest.raises(UserError, match="at most 64 positions"):
        small_model("bert").losses(text(65))


@pytest.mark.parametrize("fast", [PLAIN, frozenset({FastPath.DIRECT_ACCUMULATION})], ids=["plain", "direct"])
def test_the_loss_sums_its_chunks_gradients_in_fp32(fast, monkeypatch):
    """Of 600 equal terms, a bf16 sum would drop all after about the 256th."""
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 128 * 8)
    generator, count = torch.Generator().manual_seed(0), 8 * 600
    weight = torch.nn.Parameter(0.1 * torch.randn(128, 32, generator=generator).bfloat16())
    states = torch.randn(1, 32, generator=generator).bfloat16().repeat(count, 1)
    targets = SimpleNamespace(label=torch.full((count,), 7), scale=torch.ones(count))
    LMHead(weight, 128, False, Placement.whole(), fast)(states, targets)[0].backward()

    exact = weight.detach().float().requires_grad_()
    functional.cross_entropy(states.float() @ exact.T, targets.label, reduction="sum").backward()
    torch.testing.assert_close(weight.grad.float(), exact.grad, rtol=0.03, atol=0)

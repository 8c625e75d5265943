import math

import numpy as np
import pytest
import torch
from torch import nn

from ambilm.distributed.world import join
from ambilm.errors import UserError
from ambilm.example import Example, Targets
from ambilm.finetuning.trainer import _PlainAdamW
from ambilm.models.transformer import Transformer
from ambilm.models.weights import initial_weights
from ambilm.optimizers.adamw import AdamW
from ambilm.runs.presets import load_config
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.optimizer import build_optimizer
from ambilm.training.engine.state import load_weights
from tests.distributed.ranks import run_ranks
from tests.training.engine.test_layouts import RECIPES, layout, reference
from tests.training.runs import assert_same, small, trained

MUP = {"model": {"mup": {"base_width": 32}}}


def weights_of(*layers):
    config = load_config("125m", {"model": {"layers": 8, "width": 256, "heads": 4}}, *layers)
    return initial_weights(config.model_spec(1000, 32), 0)


def test_mup_narrows_only_the_matrices_that_multiply_hidden_states():
    weights = weights_of("spanbert", MUP, {"model": {"positions": "learned"}})
    for name, weight in weights.items():
        if weight.ndim == 2:
            is_table = name.startswith(("words", "embedding")) or "offsets" in name
            assert weight.std() == pytest.approx(0.02 if is_table else 0.02 / math.sqrt(8), rel=0.06), name


def test_fairseqs_weights_are_spread_as_those_of_its_torch_calls():
    torch.manual_seed(0)
    fc1, fc2, projection = nn.Linear(256, 1024), nn.Linear(1024, 256), nn.Linear(256, 256)
    expected = {
        "self_attention.linear_qkv.weight": nn.init.xavier_uniform_(torch.empty(256, 256), 2**-0.5),
        "self_attention.linear_qkv.bias": projection.bias,
        "self_attention.linear_proj.weight": nn.init.xavier_uniform_(torch.empty(256, 256)),
        "self_attention.linear_proj.bias": torch.zeros(256),
        "input_layernorm.bias": torch.zeros(256),
        **{f"mlp.linear_fc1.{name}": each for name, each in fc1.named_parameters()},
        **{f"mlp.linear_fc2.{name}": each for name, each in fc2.named_parameters()},
    }
    weights = weights_of("fairseq")
    for name, theirs in expected.items():
        ours, theirs = weights[f"layers.3.{name}"], theirs.detach()
        assert ours.std() == pytest.approx(theirs.std().item(), rel=0.1 if ours.ndim == 1 else 0.01), name
        assert ours.abs().max() == pytest.approx(theirs.abs().max().item(), rel=0.03), name
    assert weights["words.weight"].std() == pytest.approx(256**-0.5, rel=0.01)


@pytest.mark.parametrize(
    ("layers", "message"),
    [(("fairseq", "mup"), "keep one"), (("fairseq", {"model": {"init_std": 0.1}}), "init_std has no effect")],
)
def test_two_ways_to_draw_the_weights_are_refused(layers, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", *layers)


@pytest.mark.parametrize("recipes", [("mup",), ("mup", "muon")])
@pytest.mark.parametrize(("ranks", "settings"), [layout(1, zero=3), layout(4, tensor=2, pipeline=2)])
def test_mup_matches_plain_torch(corpus, tmp_path, recipes, ranks, settings):
    run = trained(small(corpus, *map(RECIPES.get, recipes), settings, model__layers=4), tmp_path, ranks)
    assert_same(run, *reference(corpus, *recipes), tolerance=1e-5)


def activations(model, row):
    """The residual stream after the last layer, and the logits."""
    seen = []
    with model.final_norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model.eval().logits(row)["token"]
    return seen[0], logits


def coordinates(optimizer, mup, shapes):
    """[shapes, size and movement, activations]: means over coordinates, after ten steps."""
    tokens = np.arange(32) % 4  # all of a step's gradients agree, as they do early in real training
    rows, found = [Example.of(tokens, {"token": Targets.of(np.arange(32), np.roll(tokens, -1))})] * 4, []
    for width, layers in shapes:
        model = {"layers": layers, "width": width, "heads": width // 16, "positions": "rotary"}
        config = load_config("tiny", {"model": model, "optimizer": {"name": optimizer}}, MUP if mup else {})
        spec, settings = config.model_spec(101, 32), {"global_batch": 4, "micro_batch": 4, "seed": 0}
        settings |= {"parallel": config.parallel, "optimizer": config.optimizer, "dtype": torch.float32}
        engine = Engine(spec, {"token": 1.0}, join(), **settings)
        load_weights(engine, initial_weights(spec, 0))
        before = activations(engine.model, rows[0])
        for done in range(10):
            engine.step(rows, done, 1e-2)
        pairs = zip(activations(engine.model, rows[0]), before, strict=True)
        found.append(np.transpose([(now.abs().mean(), (now - was).abs().mean()) for now, was in pairs]))
        engine.close()
    return np.array(found)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_coordinate_check(optimizer):
    """Under mup, eight times the width or depth makes no activation grow, and leaves none standing still."""
    shapes = [(32, 2), (256, 2), (32, 16)]
    [(base, *larger)] = run_ranks(1, coordinates, optimizer, True, shapes)
    sizes, movements = (larger / base).swapaxes(0, 1)
    assert sizes.max() < 1.3
    assert 0.5 < movements.min() <= movements.max() < 1.3
    [(base, *larger)] = run_ranks(1, coordinates, optimizer, False, shapes)
    assert (larger / base)[:, :, 0].min() > 3  # without it, the residual stream does grow


def test_fine_tuning_takes_its_rates_as_given():
    spec = load_config("tiny", MUP).model_spec(101, 32)
    model = Transformer.whole(spec, initial_weights(spec, 0))
    for config, scales in ((AdamW(), {1, 0.5}), (_PlainAdamW(), {1})):
        assert {
            group["lr_scale"] for group in build_optimizer(model, config, math.inf).param_groups
        } == scales


@pytest.mark.parametrize("size", ["125m", "355m", "1.3b", "2.7b", "6.7b"])
def test_words_keep_their_balance_with_sinusoids_at_every_size(size):
    spec = load_config(size, overrides={"model.layers": 1}).model_spec(64, 8)
    words = initial_weights(spec, seed=0)["words.weight"] * spec.config.width**0.5
    assert words.std().item() == pytest.approx(0.02 * 768**0.5, rel=0.02)


@pytest.mark.parametrize("key", [{"model.embedding_std": 0.02}, {"model.positions": "learned"}])
def test_words_are_otherwise_drawn_as_they_are_asked_to_be(key):
    spec = load_config("6.7b", overrides={"model.layers": 1} | key).model_spec(64, 8)
    assert initial_weights(spec, seed=0)["words.weight"].std().item() == pytest.approx(0.02, rel=0.02)

import pytest
import torch

from ambilm.errors import UserError
from ambilm.models.weights import initial_weights
from ambilm.optimizers.muon import Muon
from tests.training.engine.test_layouts import RECIPES, assert_within_two_percent, layout, reference
from tests.training.runs import assert_same, assert_same_run, small, stopped_at, tensors, trained

MUON = RECIPES["muon"]


@pytest.mark.parametrize("shape", [(96, 32), (32, 128)])
def test_it_is_torchs_muon_but_for_that_ones_bf16(shape):
    start, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    theirs, flat = start.clone(), start.flatten().clone()
    stock = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
    ours = Muon().build([{"params": [flat], "lr": 0.1, "weight_decay": 0.2, "matrices": True}])
    ours.state[flat] = {"momentum": torch.zeros_like(flat)}
    ours.whole_matrices = lambda function, _: flat.grad.copy_(function(flat.grad.view(shape)).flatten())
    for gradient in gradients:
        theirs.grad, flat.grad = gradient.clone(), gradient.flatten().clone()
        stock.step()
        ours.step()
    update = theirs - start * 0.98**3
    assert (flat.view(shape) - theirs).norm() < 0.02 * update.norm()
    assert 0.15 < flat.grad.square().mean().sqrt() < 0.25  # AdamW's size


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        layout(1, micro_batch=6),
        layout(2),
        layout(2, zero=2),
        layout(2, zero=3),
        layout(2, zero=2, offload=True),
        layout(5, micro_batch=1, zero=3, offload=True),  # divides no matrix, and leaves a round part empty
        layout(3),
        layout(2, tensor=2),
        layout(2, pipeline=2),
        layout(3, pipeline=3),  # the middle stage has fewer groups of parameters
        layout(4, tensor=2, zero=3),
        layout(8, tensor=2, pipeline=2),
    ],
)
def test_every_layout_matches_plain_torch(corpus, tmp_path, ranks, settings):
    run = trained(small(corpus, MUON, settings, model__layers=4), tmp_path, ranks)
    assert_same(run, *reference(corpus, "muon"), tolerance=1e-5)


@pytest.mark.parametrize(("ranks", "fast_paths", "zero"), [(3, True, 1), (2, False, 2)])
def test_bf16_takes_nearly_the_same_steps(corpus, tmp_path, ranks, fast_paths, zero):
    settings = {"train": {"precision": "bf16", "fast_paths": fast_paths}, "parallel": {"zero": zero}}
    config = small(corpus, MUON, settings, model__layers=4)
    run = trained(config, tmp_path, ranks)
    assert_within_two_percent(run, corpus, "muon")
    saved, expected = tensors(run), reference(corpus, "muon")[1]
    for name, start in initial_weights(config.model_spec(301, 32), 0).items():
        if f"optimizer.momentum.{name}" in expected:
            wanted = expected[f"model.{name}"]
            assert (saved[f"model.{name}"] - wanted).norm() < 0.25 * (wanted - start).norm(), name


def test_it_resumes_exactly_and_in_another_layout(corpus, tmp_path):
    """With gated MLPs, shared keys and a second head, whose tensors are cut or kept in other ways."""

    def config(**parallel):
        return small(corpus, MUON, "modern", "spanbert", {"parallel": parallel}, model__kv_heads=2)

    whole = trained(config(), tmp_path / "whole", 2)
    stopped_at(2, config(), tmp_path / "same", 2)
    assert_same_run(trained(config(), tmp_path / "same", 2), whole)
    stopped_at(2, config(tensor=2), tmp_path / "other", 2)
    assert_same_run(trained(config(zero=3), tmp_path / "other", 2), whole, tolerance=2e-5)


def test_a_pipeline_with_zero_2_is_refused_with_the_nearest_layout(corpus):
    with pytest.raises(UserError, match=r"nearest layouts that work have parallel\.zero=1"):
        small(corpus, MUON, parallel__pipeline=2, parallel__zero=2)

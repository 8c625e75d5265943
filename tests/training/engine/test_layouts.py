"""Every layout against the plain-torch loop: loss, gradient norm, Adam's moments and weights."""

import functools

import pytest

from ambilm.models.weights import initial_weights
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from tests.reference import reference_loss, reference_training
from tests.training.runs import assert_same, results, small, tensors, trained

RATES = [5e-4, 1e-3, 1e-3, 1e-3 * 2 / 3, 1e-3 / 3]  # two steps of warm-up, then a linear decay
RECIPES = {
    "muon": {"optimizer": {"name": "muon", "eps": 1e-6, "momentum": 0.9}},
    "mup": {
        "model": {
            "mup": {"base_width": 8, "base_layers": 2, "embedding_multiplier": 1.5, "logit_multiplier": 3}
        }
    },
}


@functools.cache
def reference(corpus, *recipes):
    config, data = small(corpus, *map(RECIPES.get, recipes), model__layers=4), Corpus.open(corpus)
    loader = Loader(
        CorpusMix([(data, 1.0)]), config.objective, seed=0, global_batch=6, total_steps=5, lanes=range(6)
    )
    initial = initial_weights(config.model_spec(301, 32), seed=0)
    lines, state = reference_training(initial, config.model, config.optimizer, loader.steps(), RATES)
    final = {name.removeprefix("model."): value for name, value in state.items()}
    lines[-1]["val_loss"] = reference_loss(final, config.model, loader.holdout(5)).item()
    return lines, state


def layout(ranks, micro_batch=2, **parallel):
    name = "-".join([f"{ranks}ranks", f"micro{micro_batch}", *(f"{k}{v}" for k, v in parallel.items())])
    return pytest.param(ranks, {"parallel": parallel, "train": {"micro_batch": micro_batch}}, id=name)


def test_the_reference_clips_some_steps_and_not_others(corpus):
    norms = [line["grad_norm"] for line in reference(corpus)[0]]
    assert min(norms) < small(corpus).optimizer.clip < max(norms)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        layout(1, micro_batch=6),
        layout(1, micro_batch=4, zero=2),
        layout(1, micro_batch=1, zero=3),
        layout(2, micro_batch=1),
        layout(2, micro_batch=2, zero=2),
        layout(2, micro_batch=3, zero=3),
        layout(2, zero=2, offload=True),
        layout(2, zero=3, offload=True),
        layout(5, micro_batch=1, zero=3, recompute=True),  # divides neither the batch nor any tensor
        layout(2, tensor=2),
        layout(2, tensor=2, sequence=True),
        layout(2, pipeline=2),
        layout(4, pipeline=4),
        layout(4, tensor=2, pipeline=2),
        layout(4, tensor=2),
        layout(4, tensor=2, zero=2, sequence=True, recompute=True),
        layout(4, tensor=2, zero=3, sequence=True),
        layout(8, tensor=2, pipeline=2, sequence=True, recompute=True),
    ],
)
def test_matches_plain_torch(corpus, tmp_path, ranks, settings):
    run = trained(small(corpus, settings, model__layers=4), tmp_path, ranks)
    assert_same(run, *reference(corpus), tolerance=1e-5)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        layout(1),
        layout(2, zero=2),
        layout(2, offload=True),
        layout(4, tensor=2, zero=3),
        layout(8, tensor=2, pipeline=2, sequence=True),
    ],
)
def test_bf16_stays_within_two_percent(corpus, tmp_path, ranks, settings):
    run = trained(small(corpus, settings, model__layers=4, train__precision="bf16"), tmp_path, ranks)
    assert_within_two_percent(run, corpus)


def assert_within_two_percent(run, corpus, *recipes):
    lines, state = reference(corpus, *recipes)
    for line, expected in zip(results(run), lines, strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=2e-3)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2e-2)
    saved = tensors(run)
    for name, value in state.items():
        if name.startswith(("optimizer.exp_avg.", "optimizer.momentum.")):
            assert (saved[name] - value).norm() < 2e-2 * value.norm(), name
    weights = saved["model.words.weight"]
    assert (weights.bfloat16().float() != weights).float().mean() > 0.9, "the master weights lost precision"

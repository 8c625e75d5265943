"""Every objective through the real loader and engine: the same run in any layout, and across a resume."""

import os
import signal

import pytest

from ambilm.errors import Interrupted
from ambilm.runs.folder import Run
from ambilm.training.engine import engine
from ambilm.training.pretrain import train
from tests.distributed.ranks import run_ranks
from tests.models.samples import LLAMA3, MODERNBERT, QWEN2, QWEN3
from tests.training.runs import assert_same_run, before_step, small

BERT_LAYERS = {
    "norm_placement": "post",
    "positions": "learned",
    "embedding_norm": True,
    "head_transform": True,
}
XLNET_LAYERS = {"norm_placement": "post", "positions": "relative", "bias": "mlp", "output_bias": True}
PHASES = [{"objective": "nxtuni", "share": 0.5}, {"objective": "mskbi", "share": 0.5}]
MIXED = {"name": "mixture", "parts": {name: {"objective": name} for name in ("ul2", "fim")}}
WITH_TOKENS = [{"objective": "fim", "share": 0.5}, {"objective": MIXED, "share": 0.5}]
RECIPES = {
    **{name: [name] for name in ("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre", "gpt2", "unilm")},
    **{name: [name] for name in ("spanbert", "xlnet", "mntp")},
    "bert": ["bert", {"model": BERT_LAYERS | {"output_bias": True}}],
    "memory": [
        {"objective": {"name": "xlnet", "memory": True, "memory_length": 24, "bidirectional_data": True}},
        {"model": XLNET_LAYERS},
    ],
    "diffusion": ["diffusion", "modern", {"model": {"kv_heads": 2}}],
    "fim": ["fim", QWEN3],
    "ul2": ["ul2", QWEN2, {"model": {"window": 5}}],
    "modernbert": ["mntp", MODERNBERT],
    "denoisers": [{"objective": {"name": "schedule", "phases": WITH_TOKENS}}, LLAMA3],
    "schedule": [{"objective": {"name": "schedule", "phases": PHASES}}],
}


@pytest.fixture(scope="module")
def configs(corpus, stream_corpus):
    def make(**overrides):
        return {
            name: small(stream_corpus if name == "memory" else corpus, *layers, train__steps=4, **overrides)
            for name, layers in RECIPES.items()
        }

    return make


def train_all(configs, folder, stop_at=None):
    take = engine.Engine.step
    for name, config in configs.items():
        engine.Engine.step = take
        if stop_at:
            before_step([stop_at], lambda _: os.kill(os.getpid(), signal.SIGTERM))
            with pytest.raises(Interrupted):
                train(config, folder / name)
        else:
            train(config, folder / name)


@pytest.fixture(scope="module")
def alone(configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run_ranks(1, train_all, configs(), folder)
    return folder


def assert_all_same(folder, expected, tolerance):
    for name in RECIPES:
        try:
            assert_same_run(Run(folder / name), Run(expected / name), tolerance)
        except AssertionError as error:
            error.add_note(f"under {name}")
            raise


@pytest.mark.parametrize(
    "parallel", [{"tensor": 2, "sequence": True}, {"pipeline": 2}, {"zero": 2}], ids=["TP2", "PP2", "DP2"]
)
def test_layouts_agree(configs, alone, tmp_path, parallel):
    run_ranks(2, train_all, configs(parallel=parallel, train__micro_batch=2), tmp_path)
    assert_all_same(tmp_path, alone, 1e-5)


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"zero": 3, "recompute": True}], ids=["TP2", "ZeRO3"])
def test_newer_layers_agree_in_further_layouts(configs, alone, tmp_path, parallel):
    chosen = {
        name: config for name, config in configs(parallel=parallel).items() if name in ("fim", "modernbert")
    }
    run_ranks(2, train_all, chosen, tmp_path)
    for name in chosen:
        assert_same_run(Run(tmp_path / name), Run(alone / name), 1e-5)


def test_resume_is_exact(configs, alone, tmp_path):
    run_ranks(1, train_all, configs(), tmp_path, 2)
    run_ranks(1, train_all, configs(), tmp_path)
    assert_all_same(tmp_path, alone, 0.0)


def test_memory_moves_between_layouts(configs, alone, tmp_path):
    for stop_at, parallel in ((1, {"zero": 3}), (2, {"pipeline": 2}), (None, {"tensor": 2})):
        run_ranks(2, train_all, {"memory": configs(parallel=parallel)["memory"]}, tmp_path, stop_at)
    assert_same_run(Run(tmp_path / "memory"), Run(alone / "memory"), 1e-5)


def test_each_head_and_part_is_logged_apart(alone, configs):
    for name in ("bert", "spanbert", "unilm"):
        line, weights = Run(alone / name).metrics()[-1], configs()[name].objective.terms()
        assert len(weights) > 1
        assert line["val_loss"] == pytest.approx(
            sum(w * line[f"val_loss/{term}"] for term, w in weights.items())
        )

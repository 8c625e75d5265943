"""The branches that only a GPU or a large model takes, brought within reach of a small model on a CPU."""

import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ambilm.models.attention.probes import compare_with_dense
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import FastPath, verified
from ambilm.models.weights import initial_weights
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.runs.folder import Run
from ambilm.training.engine import deepspeed_setup, engine, zero
from ambilm.training.pretrain import train
from tests.corpora import make_corpus
from tests.distributed.ranks import run_ranks
from tests.models.attention.kernels import flex_attention as as_the_kernel_would
from tests.models.attention.kernels import in_place_of_flex_attention
from tests.models.small import small_spec
from tests.reference import reference_training
from tests.training.runs import assert_same, small

WIDE = {"model": {"width": 64}, "train": {"steps": 2, "micro_batch": 2}, "optimizer": {"warmup": 1}}
LENGTH = 200  # so that a micro-batch spans several blocks


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    corpus = make_corpus(tmp_path_factory.mktemp("long") / "data", seq_len=LENGTH)
    return corpus, in_plain_torch(corpus, small(corpus, WIDE))


def in_plain_torch(corpus, config):
    data = [(Corpus.open(corpus), 1.0)]
    loader = Loader(CorpusMix(data), config.objective, seed=0, global_batch=6, total_steps=2, lanes=range(6))
    initial = initial_weights(config.model_spec(301, LENGTH), seed=0)
    return reference_training(initial, config.model, config.optimizer, loader.steps(), [5e-4, 1e-3])


def without_a_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler")


def ignoring_the_mask(query, key, value, **_):
    return scaled_dot_product_attention(query, key, value)


def flex_probe(job):
    return {FastPath.FLEX_ATTENTION: lambda: compare_with_dense(job, FastPath.FLEX_ATTENTION)}


def train_by_block(config, out, kernels):
    """With a GPU, on the real kernels."""
    if not torch.cuda.is_available():
        in_place_of_flex_attention(setattr, kernels[int(os.environ["RANK"])])
        engine.model_probes = flex_probe
    train(config, out)


@pytest.mark.parametrize(
    ("parallel", "second"),
    [
        ({"tensor": 2, "sequence": True, "recompute": True}, as_the_kernel_would),
        ({"pipeline": 2}, without_a_compiler),
    ],
    ids=["TP2", "PP2 where one rank has no compiler"],
)
def test_block_attention_matches_plain_torch(long_rows, tmp_path, parallel, second):
    corpus, expected = long_rows
    run_ranks(
        2, train_by_block, small(corpus, WIDE, parallel=parallel), tmp_path, [as_the_kernel_would, second]
    )
    log = (Run(tmp_path).logs / "train.log").read_text()
    assert ("FlexAttention" in log) == (second is as_the_kernel_would)
    assert_same(Run(tmp_path), *expected, tolerance=1e-5)


def test_a_kernel_that_gives_wrong_numbers_is_not_used(monkeypatch, capsys):
    in_place_of_flex_attention(monkeypatch.setattr, ignoring_the_mask)
    assert not verified(
        flex_probe(Job(small_spec(width=64), torch.device("cpu"), torch.bfloat16, True, True))
    )
    assert "without FlexAttention" in capsys.readouterr().err


def train_in_small_pieces(config, out):
    """There are many buckets and groups, the embedding overflows one, and ZeRO 3 keeps no weight whole."""
    settings = deepspeed_setup._settings
    deepspeed_setup._BUCKET = dict.fromkeys(deepspeed_setup._BUCKET, 17_000)
    zero._NORM_PIECE = dict.fromkeys(zero._NORM_PIECE, 1_000)

    def lowered(*arguments):
        values = settings(*arguments)
        values["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        return values

    deepspeed_setup._settings = lowered
    train(config, out)


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (2, {"zero": 1}),
        (3, {"zero": 1}),
        (2, {"zero": 2}),
        (2, {"zero": 3}),
        (2, {"tensor": 2}),
    ],
    ids=str,
)
def test_tensors_beyond_zeros_thresholds_match_plain_torch(long_rows, tmp_path, ranks, parallel):
    corpus, expected = long_rows
    run_ranks(ranks, train_in_small_pieces, small(corpus, WIDE, parallel=parallel), tmp_path)
    assert_same(Run(tmp_path), *expected, tolerance=1e-5)


def test_stages_that_hold_unequal_numbers_of_tensors_match_plain_torch(long_rows, tmp_path):
    corpus, _ = long_rows
    config = small(corpus, WIDE, model__layers=3, parallel__pipeline=2)
    run_ranks(2, train_in_small_pieces, config, tmp_path)
    assert_same(Run(tmp_path), *in_plain_torch(corpus, config), tolerance=1e-5)

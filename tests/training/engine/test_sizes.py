"""The large presets, built on the meta device in the layouts that the docs recommend."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ambilm.distributed.mesh import make_mesh
from ambilm.models.parameters import count_parameters
from ambilm.models.transformer import Transformer
from ambilm.runs.presets import load_config
from tests.distributed.ranks import run_ranks

VOCABULARY = 50_258  # GPT-2's, with a mask token


def held_by(size, rank, ranks, parallel):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    config = load_config(size, {"parallel": parallel})
    mesh = make_mesh(config.parallel)
    model = Transformer(config.model_spec(VOCABULARY, 1024), mesh.placement)
    assert all(parameter.is_meta for parameter in model.parameters())
    return sum(parameter.numel() for parameter in model.parameters()), mesh.replicas.size()


@pytest.mark.parametrize(
    ("size", "millions"), [("125m", 124), ("355m", 354), ("1.3b", 1312), ("2.7b", 2646), ("6.7b", 6650)]
)
def test_parameter_counts(size, millions):
    config = load_config(size)
    layers, width = config.model.layers, config.model.width
    count = count_parameters(config.model_spec(VOCABULARY, 1024))
    assert count == layers * (12 * width**2 + 13 * width) + 2 * width + VOCABULARY * width
    assert round(count / 1e6) == millions


@pytest.mark.parametrize(
    ("size", "ranks", "tensor", "pipeline", "gigabytes"),
    [("1.3b", 16, 1, 1, 11.5), ("2.7b", 32, 2, 1, 11.6), ("6.7b", 64, 4, 2, 8.15)],
)
def test_what_one_rank_holds(size, ranks, tensor, pipeline, gigabytes):
    model = load_config(size).model
    layer = (12 * model.width**2 + 7 * model.width) // tensor + 6 * model.width
    words = math.ceil(VOCABULARY / tensor / 64) * 64 * model.width
    parallel = {"tensor": tensor, "pipeline": pipeline, "sequence": tensor > 1}
    [(held, replicas)] = run_ranks(1, held_by, size, ranks - 1, ranks, parallel)
    assert held == model.layers // pipeline * layer + words + 2 * model.width
    # A bf16 weight and gradient, the fp32 sum of gradients, and a share of the master weight and moments.
    bytes_each = 2 * torch.bfloat16.itemsize + torch.float32.itemsize * (1 + 3 / replicas)
    assert held * bytes_each / 1e9 == pytest.approx(gigabytes, abs=0.05)

"""The large presets, built on the meta device and the planner's memory against what those hold."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ambilm.distributed.mesh import make_mesh
from ambilm.models.parameters import count_parameters
from ambilm.models.transformer import Transformer
from ambilm.runs.presets import load_config
from ambilm.studies.planning.memory import Hardware, choose_layout
from ambilm.studies.planning.workload import Workload
from tests.distributed.ranks import run_ranks

VOCABULARY = 50_258  # GPT-2's, with a mask token


def held_by(size, rank, ranks, parallel):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    config = load_config(size, {"parallel": parallel})
    mesh = make_mesh(config.parallel)
    model = Transformer(config.model_spec(VOCABULARY, 1024), mesh.placement)
    assert all(parameter.is_meta for parameter in model.parameters())
    return [parameter.numel() for parameter in model.parameters()], mesh.replicas.size()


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
    [("1.3b", 16, 1, 1, 8.86), ("2.7b", 32, 2, 1, 8.94), ("6.7b", 64, 4, 2, 6.43)],
)
def test_the_planner_counts_what_a_real_rank_holds(size, ranks, tensor, pipeline, gigabytes):
    parallel = {"tensor": tensor, "pipeline": pipeline, "sequence": tensor > 1}
    [(held, replicas)] = run_ranks(1, held_by, size, ranks - 1, ranks, parallel)
    # A bf16 weight, the fp32 sum of gradients, and a share of the master weight and moments.
    state = sum(held) * (2 + 4 + 3 * 4 / replicas)
    assert state / 1e9 == pytest.approx(gigabytes, abs=0.05)

    # With rows of one token the activations vanish. What the plan adds is 2 GiB for CUDA and NCCL, and two
    # bf16 copies of the largest tensor, for a gradient in the making.
    config = load_config(size, {"parallel": parallel, "train": {"micro_batch": 1}})
    workload = Workload(config.model_spec(VOCABULARY, 1), 1, None)
    planned = choose_layout(config, workload, Hardware(ranks, 8, True, 80)).memory
    in_transit = 2 * 2 * max(held)
    assert planned - 2 * 2**30 == pytest.approx(state + in_transit, rel=0.005)


@pytest.mark.parametrize(("size", "ranks"), [("1.3b", 8), ("6.7b", 8), ("6.7b", 64)])
def test_the_planner_shards_a_model_until_it_fits(size, ranks):
    config = load_config(size)
    workload = Workload(config.model_spec(VOCABULARY, 1024), 1024, None)
    layout = choose_layout(config, workload, Hardware(ranks, 8, True, 40))
    parallel = layout.parallel
    [(held, replicas)] = run_ranks(1, held_by, size, 0, ranks, parallel.model_dump())
    gradients = 4 if parallel.zero == 1 else 4 / replicas
    state = sum(held) * (2 / (replicas if parallel.zero == 3 else 1) + gradients + 3 * 4 / replicas)
    assert state < layout.memory <= 0.9 * 40 * 2**30
    # 6.7b takes 6 bytes a parameter before any optimizer state, which no 40 GiB card holds whole.
    assert (parallel.tensor > 1) == (size == "6.7b") and parallel.zero == 1

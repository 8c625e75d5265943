"""Each layout of two GPUs, over ProcessGroupNCCL and DeepSpeed's CUDA accelerator, against one CPU."""

import functools
import shutil
from itertools import pairwise

import pytest

import ambilm
from ambilm.runs.checkpoints import complete_checkpoints
from simulator import counters
from tests.cuda.processes import TwoRanks
from tests.cuda.runs import assert_like, at_each_step, fast_paths, on_the_cpu, small, trained

LAYOUTS = {
    "data": {},
    "tensor": {"tensor": 2},
    "sequence": {"tensor": 2, "sequence": True, "recompute": True},
    "pipeline": {"pipeline": 2},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3, "recompute": True},
    "offload": {"offload": True},
    "zero3-offload": {"zero": 3, "offload": True},
}
SETTINGS = {"train": {"micro_batch": 1}, "checkpoint": {"every": 2}}


@pytest.fixture(scope="module")
def ranks():
    ranks = TwoRanks()
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def reference(cpu, corpora, tmp_path_factory):
    @functools.cache
    def run(optimizer="adamw"):
        config = small(corpora, "hybpre", SETTINGS, optimizer__name=optimizer)
        return on_the_cpu(cpu, config, tmp_path_factory.mktemp("cpu")).result()

    return run


def trained_counting_waits(config, out):
    with at_each_step(counters.waits) as readings:
        run = trained(config, out)
    return run, [after - before for before, after in pairwise(readings)]


@pytest.mark.parametrize(
    ("layout", "precision"),
    [*((layout, "bf16") for layout in LAYOUTS), ("sequence", "fp32"), ("zero3", "fp32")],
)
def test_each_layout(ranks, reference, corpora, tmp_path, layout, precision):
    config = small(corpora, "hybpre", SETTINGS, parallel=LAYOUTS[layout], train__precision=precision)
    run, _ = ranks.run(trained, config, tmp_path)
    assert {"FlexAttention", "compiled layers", "compiled loss"} <= fast_paths(run)
    assert_like(run, reference(), precision)


@pytest.mark.parametrize("layout", ["data", "tensor", "pipeline"])
def test_muon(ranks, reference, corpora, tmp_path, layout):
    settings = {"parallel": LAYOUTS[layout], "optimizer__name": "muon", "train__precision": "fp32"}
    run, _ = ranks.run(trained, small(corpora, "hybpre", SETTINGS, **settings), tmp_path)
    assert_like(run, reference("muon"), "fp32")


@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_the_host_waits_only_for_the_loss_and_the_norm(ranks, corpora, tmp_path, layout):
    config = small(corpora, "hybpre", train__micro_batch=1, parallel=LAYOUTS[layout])
    outcomes = ranks.run(trained_counting_waits, config, tmp_path)
    assert "reduction during the backward pass" in fast_paths(outcomes[0][0])
    assert [waits for _, waits in outcomes] == [[2, 2], [2, 2]]


def test_a_pipeline_waits_for_no_micro_batch(ranks, corpora, tmp_path):
    """Its update is DeepSpeed's own, which waits several times in a row after the passes."""
    waits = []
    for rows in (1, 2):
        config = small(corpora, "hybpre", train__micro_batch=rows, train__steps=2, parallel__pipeline=2)
        waits.append([each for _, each in ranks.run(trained_counting_waits, config, tmp_path / str(rows))])
    assert waits[0] == waits[1]


def test_a_checkpoint_of_one_layout_resumes_in_another(ranks, reference, corpora, tmp_path):
    config = functools.partial(small, corpora, "hybpre", SETTINGS)
    run, _ = ranks.run(trained, config(parallel=LAYOUTS["sequence"]), tmp_path)
    shutil.rmtree(complete_checkpoints(run)[-1].path)
    ranks.run(trained, config(parallel=LAYOUTS["zero3"]), tmp_path)
    assert "Resuming from" in (run.logs / "train.log").read_text()
    assert_like(run, reference())


def test_two_gpus_share_an_evaluation(ranks, reference, cpu):
    arguments = complete_checkpoints(reference())[-1].path, ambilm.PerplexityConfig(limit=5)
    expected = cpu.submit(ambilm.evaluate, *arguments).result()["metrics"]
    for result in ranks.run(ambilm.evaluate, *arguments):
        assert result["metrics"] == pytest.approx(expected, rel=1e-4)

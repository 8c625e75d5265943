"""benchmarks/rehearse.py, against figures worked out by hand."""

import json
import subprocess
import sys

import pytest
import torch

from tests.paths import ROOT


@pytest.fixture
def timeline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from rehearsal.timeline import Timeline

    return Timeline()


def test_a_collective_is_hidden_only_by_work_queued_between_its_start_and_the_wait(timeline):
    timeline.run("before", 0.010)
    end = timeline.collective(0.004)
    timeline.run("between", 0.003)
    timeline.wait(end)
    timeline.run("after", 0.010)
    assert timeline.totals["communication"] == pytest.approx(0.001)
    assert timeline.compute == pytest.approx(0.024 + 9e-6) == sum(timeline.totals.values())


def test_collectives_queue_behind_one_another(timeline):
    timeline.collective(0.004)
    timeline.wait(timeline.collective(0.004))
    assert timeline.compute == pytest.approx(0.008 + 9e-6)


def test_short_kernels_wait_for_the_host(timeline):
    for _ in range(100):
        timeline.kernel("layers", 0)
    assert timeline.compute == pytest.approx(100 * 9e-6 + 2.5e-6)


def test_a_step_of_a_wide_model_is_mostly_its_products():
    layers, width, rows, ranks = 2, 4096, 40, 4
    settings = [f"model.layers={layers}", f"train.global_batch={rows}", "train.micro_batch=2"]
    settings += ["model.dropout=0.1", "model.attention_dropout=0"]  # which must take no product away
    command = [
        sys.executable,
        ROOT / "benchmarks/rehearse.py",
        "6.7b",
        "nxtuni",
        f"--ranks={ranks}",
        "--json",
    ]
    found = json.loads(subprocess.check_output([*command, "--set", *settings]))

    weights = 12 * layers * width**2 + 50258 * width
    flops = 6 * weights * 1024 * rows / ranks
    assert found["layout"]["micro_batches"] == 5
    assert sum(found["time"].values()) == pytest.approx(1, abs=1e-3)
    assert found["time"]["products"] * found["step_s"] == pytest.approx(flops / 680e12, rel=0.04)
    assert found["mfu"] == pytest.approx(flops / 989e12 / found["step_s"], rel=0.03)
    # At the least, fp32 gradients are scattered and bf16 weights gathered.
    assert found["per_step"]["collective_s"] > (4 + 2) * weights * (ranks - 1) / ranks / 450e9
    assert found["time"]["communication"] > 0
    assert (2 + 4 + 12 / ranks) * weights / 2**30 < found["peak_gib"] < found["planned_gib"]


def test_a_compiled_region_is_charged_for_every_pass_of_its_kernels(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from rehearsal import regions
    from rehearsal.recorder import Recorder

    def seconds(function):
        before = regions.timeline.totals["attention"]
        regions.priced(Recorder(), function)(torch.empty(8192, 4096, device="meta"))
        return regions.timeline.totals["attention"] - before

    one_pass = 8192 * 4096 * 4 / 2.6e12
    assert seconds(lambda x: x.sin().exp() + 1) == pytest.approx(2 * one_pass + 2.5e-6)
    # The mean of all of it must be known before any of it is written, so it is read twice.
    assert seconds(lambda x: x - x.mean()) == pytest.approx(3 * one_pass + 3 * 2.5e-6, rel=0.01)

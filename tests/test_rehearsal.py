"""benchmarks/rehearse.py, against a published run and figures worked out by hand."""

import json
import subprocess
import sys

import pytest
import torch

from ambilm.errors import UserError
from ambilm.studies.planning.costs import HOST_STEP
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


def run(*arguments, settings=()):
    command = [sys.executable, ROOT / "benchmarks/rehearse.py", *arguments, "--json"]
    command += [f"--set={each}" for each in settings]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rehearse(*arguments, settings=()):
    done = run(*arguments, settings=settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_ceiling_is_a_little_above_the_speed_that_llm_c_published():
    """Its hand-written kernels take 2.80 s for this step of GPT-2 1.6B, on eight H100s."""
    settings = ["model.layers=48", "model.width=1600", "model.heads=25"]
    settings += ["train.global_batch=1024", "train.micro_batch=16"]
    settings += ["model.dropout=0.1", "model.attention_dropout=0"]  # which must take no product away
    found = rehearse("125m", "nxtuni", "--ranks=8", "--document-length=1024", settings=settings)
    assert 0.9 * 2.80 < found["step_s"] < 2.80

    weights, slots = 12 * 48 * 1600**2 + 50258 * 1600, 2**20 / 8
    flops = 6 * slots * (weights + 48 * 1024 * 1600)  # with half of attention's square
    assert found["mfu"] == pytest.approx(flops / 989e12 / found["step_s"], rel=0.01)
    low, high = found["mfu_range"]
    assert low < high == pytest.approx(flops / 989e12 / 2.80, rel=0.03)  # no published run came closer
    assert found["layout"]["micro_batches"] == 8
    assert sum(found["time"].values()) == pytest.approx(1, abs=1e-3)
    # At the least, fp32 gradients are scattered and bf16 weights gathered.
    assert found["per_step"]["collective_s"] > (4 + 2) * weights * 7 / 8 / 450e9
    assert found["time"]["communication"] > 0
    assert (2 + 4 + 12 / 8) * weights / 2**30 < found["peak_gib"] < found["planned_gib"]


def test_the_step_that_was_measured_takes_the_host_its_measured_time():
    found = rehearse("125m", "hybpre", "--ranks=8")
    assert found["per_step"]["host_s"] == pytest.approx(HOST_STEP, rel=0.02)


def test_tensor_and_sequence_parallelism_are_rehearsed_with_recomputation_and_muon():
    settings = ["parallel.tensor=2", "parallel.sequence=true", "parallel.recompute=true"]
    settings += ["optimizer.name=muon", "train.fast_paths=false", "model.max_positions=1024"]
    settings += ["train.global_batch=5", "train.micro_batch=2"]
    found = rehearse("tiny", "bert", "--ranks=4", settings=settings)
    assert found["layout"]["sequence"] and found["layout"]["micro_batches"] == 2
    assert found["per_step"]["collective_s"] > 0 and 0 < found["peak_gib"] < found["planned_gib"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("parallel.zero=2", "parallel.zero=2"),
        ("parallel.zero=3", "parallel.zero=3"),
        ("parallel.pipeline=2", "parallel.pipeline=2"),
        ("parallel.offload=true", "parallel.offload=true"),
        ("train.precision=fp32", "train.precision=fp32"),
        ("data.isolate_documents=false", "--document-length 1024"),
        ("model.layers=[", "--set model.layers"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused_by_name(setting, named):
    done = run("125m", "nxtuni", settings=[setting])
    assert done.returncode == 1 and done.stderr.startswith("error: ") and named in done.stderr


def test_code_that_needs_a_tensors_values_gives_a_message(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is put back after the import has set it
    from rehearsal import step

    monkeypatch.setattr(step, "_rehearse", lambda *_: torch.ones(3, device="meta").tolist())
    with pytest.raises(UserError, match=r"cannot be rehearsed.*meta tensor"):
        step.rehearse(None, None, 8, 500)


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

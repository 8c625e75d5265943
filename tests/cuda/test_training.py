"""Training on one GPU gives the CPU's values, under every objective and every kind of attention."""

import shutil
import subprocess
import sys
import threading
from itertools import pairwise

import pytest

from ambilm.models.attention import plan
from ambilm.objectives import OBJECTIVES
from ambilm.runs.checkpoints import complete_checkpoints
from ambilm.runs.folder import Run
from ambilm.training.engine import micro_batches
from simulator import counters
from tests.cuda.runs import FAINT_DROPOUT, assert_like, at_each_step, fast_paths, on_the_cpu, small, trained
from tests.training.runs import assert_same_run

pytestmark = pytest.mark.usefixtures("uncompiled")

PHASES = [{"objective": "nxtuni", "share": 0.5}, {"objective": "mskbi", "share": 0.5}]
WITH_PARTS = {"mixture": "gpt-bert", "schedule": {"objective": {"name": "schedule", "phases": PHASES}}}
WINDOW = {"model": {"window": 9, "global_every": 2}}
GROUPED = {"model": {"kv_heads": 2, "qk_norm": True}}
# Each kind of attention: its config, and the kernel that it must reach.
KINDS = {
    "flex": (["hybpre"], "attend_by_block"),
    "flex, rotary and grouped": (["hybpre", "modern", GROUPED], "attend_by_block"),
    "flex in a window": (["modernbert-base", WINDOW, {"model": {"mlp_width": 100}}], "attend_by_block"),
    "varlen flash": (["hybpre", FAINT_DROPOUT], "attend_by_span"),
    "varlen flash, post-norm": (["bert-base", FAINT_DROPOUT], "attend_by_span"),
    "batched, in a window": (["hybpre", "modern", GROUPED, WINDOW, FAINT_DROPOUT], "attend_by_bucket"),
    "batched, two streams": (["xlnet", FAINT_DROPOUT], "attend_by_bucket"),
    "relative, with memory": (["xlnet-base", FAINT_DROPOUT], "attend_by_relative_bucket"),
    "relative, plain": (["xlnet-base", FAINT_DROPOUT, {"train": {"fast_paths": False}}], "attend_by_tile"),
    "plain": (["unilm", {"train": {"fast_paths": False}}], "attend_by_segment"),
    "heads too narrow for a fast path": (["hybpre", {"model": {"width": 48}}], "attend_by_segment"),
}


@pytest.mark.parametrize("objective", OBJECTIVES.built_in)
def test_each_objective_in_fp32(cpu, corpora, tmp_path, objective):
    config = small(corpora, WITH_PARTS.get(objective, objective), train__precision="fp32")
    reference = on_the_cpu(cpu, config, tmp_path / "cpu")
    run = trained(config, tmp_path / "gpu")
    assert {"FlexAttention", "compiled layers", "compiled loss"} <= fast_paths(run)
    assert_like(run, reference.result(), "fp32")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_attention_in_bf16(cpu, corpora, tmp_path, monkeypatch, capsys, kind):
    layers, kernel = KINDS[kind]
    owner = {"attend_by_block": plan.flex, "attend_by_span": plan.varlen}.get(kernel, plan)
    calls, attend = [], getattr(owner, kernel)
    monkeypatch.setattr(owner, kernel, lambda *arguments: calls.append(1) or attend(*arguments))
    config = small(corpora, *layers)
    reference = on_the_cpu(cpu, config, tmp_path / "cpu")
    rounded = on_the_cpu(cpu, config, tmp_path / "bf16", "bf16")
    with at_each_step(lambda: (len(calls), counters.waits())) as readings:
        run = trained(config, tmp_path / "gpu")

    assert "bf16" in (run.logs / "train.log").read_text()
    assert "going on without" not in capsys.readouterr().err
    assert_like(run, reference.result(), rounded=rounded.result())
    # The host reads the loss and the gradient's norm, and any other wait would leave the device idle. The
    # plain path's update is DeepSpeed's own, which waits five times in a row for that norm.
    waits = 2 if config.train.fast_paths else 6
    for (calls_before, waits_before), (calls_after, waits_after) in pairwise(readings):
        assert calls_after > calls_before
        assert waits_after - waits_before == waits


@pytest.mark.parametrize(
    "layers",
    [["hybpre", {"model": {"dropout": 0.2}}], ["xlnet-base"], ["nxtuni", {"optimizer": {"name": "muon"}}]],
    ids=["dropout", "memory", "muon"],
)
def test_a_run_that_lost_its_last_checkpoint_retraces_its_steps(corpora, tmp_path, layers):
    config = small(corpora, *layers, train__steps=4, checkpoint__every=2)
    whole = trained(config, tmp_path / "whole")
    assert "checkpoints written in the background" in fast_paths(whole)
    shutil.copytree(whole.path, tmp_path / "again")
    shutil.rmtree(tmp_path / "again" / complete_checkpoints(whole)[-1].path.relative_to(whole.path))
    again = trained(config, tmp_path / "again")
    assert "Resuming from" in (again.logs / "train.log").read_text()
    assert_same_run(again, whole)


def test_recomputation_draws_the_same_dropout(corpora, tmp_path):
    dropout = {"model": {"dropout": 0.2}}
    kept = trained(small(corpora, "hybpre", dropout), tmp_path / "kept")
    recomputed = trained(small(corpora, "hybpre", dropout, parallel__recompute=True), tmp_path / "recomputed")
    assert_same_run(recomputed, kept)


def test_batches_are_made_and_flops_counted_off_the_training_thread(corpora, tmp_path, monkeypatch):
    threads = []
    for name in ("Batch", "training_flops"):

        def noted(*args, work=getattr(micro_batches, name), **kwargs):  # noqa: B008
            threads.append(threading.current_thread())
            return work(*args, **kwargs)

        monkeypatch.setattr(micro_batches, name, noted)
    trained(small(corpora, "hybpre", train__steps=4, train__micro_batch=4, train__validate_rows=0), tmp_path)
    assert len(threads) == 2 * 4
    assert threads.count(threading.main_thread()) == 2  # those of the first step, which has none before it


def test_the_command_trains_without_nvcc_and_gives_its_mfu(corpora, tmp_path, monkeypatch):
    """This is a cold start, with loader workers, as a user's job is."""
    monkeypatch.setenv("CUDA_HOME", "")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    settings = ["train.steps=2", "train.fast_paths=false", "train.global_batch=2", "tracking.enabled=false"]
    command = [sys.executable, "-m", "ambilm", "train", "tiny", "hybpre", "--data", corpora["documents"]]
    command += ["--out", tmp_path, *(word for each in settings for word in ("--set", each))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "compatibility check" not in done.stdout + done.stderr
    line = Run(tmp_path).metrics()[-1]
    assert line["mfu"] == pytest.approx(line["flops_per_s"] / 989e12, rel=1e-3)

"""benchmarks/gpu_check.py, tiny and on a CPU: that it passes, and that it notices what it is there for."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from ambilm.objectives import OBJECTIVES
from tests.paths import ROOT

SCRIPT = ROOT / "benchmarks" / "gpu_check.py"
ONE_OF_EACH_KIND = (
    "doctor",
    "kernels",
    "variants:hybpre",
    "resume:hybpre",
    "evaluation:perplexity-bf16",
    "finetuning:causal",
    "export:nxtuni",
    "speed-125m-causal",
)
WITH_FAULTS = """
import json, os, subprocess, time
import gpu_check
from ambilm.models.fast.paths import FastPath, verified
from checks import fast_paths

def wrong_gradient(setup):
    from ambilm.training.engine.engine import Engine
    build = Engine.__init__
    def faulty(engine, *arguments, **keywords):
        build(engine, *arguments, **keywords)
        if keywords["fast_paths"]:
            query = engine.model.layers["0"].self_attention.core_attention
            query.register_forward_pre_hook(lambda _, x: (1.2 * x[0] - 0.2 * x[0].detach(), *x[1:]))
    Engine.__init__ = faulty
    return dict(fast_paths.variants(setup))["nxtuni"]()

def faults(setup):
    yield "raises", lambda: 1 / 0
    yield "crashes", lambda: os._exit(7)
    yield "falls-back", lambda: verified({FastPath.COMPILED_LOSS: lambda: 1 / 0}) and None
    yield "passes", lambda: {"seen": list(json.loads(open("faults.json").read())["checks"])}
    yield "wrong-gradient", lambda: wrong_gradient(setup)

def hangs(setup):
    def hang():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("child", "w").write(str(child.pid))
        time.sleep(600)
    yield "hang", hang

if __name__ == "__main__":
    run_part = gpu_check.run_part
    gpu_check.run_part = lambda name, *rest: run_part(name, *rest[:-1], 5 if name == "hangs" else 500)
    gpu_check.PARTS.update(faults=faults, hangs=hangs)
    gpu_check.main()
"""


def gpu_check(out, *arguments, script=SCRIPT):
    """The finished process, and each part's report."""
    path = os.pathsep.join(map(str, (SCRIPT.parent, ROOT)))
    env = os.environ | {
        "OUT": str(out),
        "PYTHONPATH": path,
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, script, *arguments], env=env, cwd=out, capture_output=True, text=True
    )
    return done, {file.stem: json.loads(file.read_text()) for file in out.glob("*.json")}


def test_one_check_of_each_kind_passes_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    done, reports = gpu_check(tmp_path, "--tiny", *ONE_OF_EACH_KIND)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(reports) == len(ONE_OF_EACH_KIND) and all(each["ok"] for each in reports.values())
    assert list(reports["variants"]["checks"]) == ["hybpre"]
    ours, theirs = reports["speed-125m-causal"]["checks"].values()
    assert theirs["ambilm_over_it"] == pytest.approx(ours["tokens_per_s"] / theirs["tokens_per_s"], rel=0.02)


@pytest.mark.slow
def test_every_part_passes_with_a_gpus_fast_paths(tmp_path):
    done, reports = gpu_check(tmp_path, "--tiny", "--compile", "--limit=1500")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {*reports["variants"]["checks"], *reports["objectives"]["checks"]} == set(OBJECTIVES.built_in)
    assert "125m/compiled_layers" in reports["kernels"]["checks"]
    assert reports["recompilation"]["checks"]["hybpre"]["graphs_by_run"][0] > 0


def test_it_goes_on_after_each_kind_of_failure_and_writes_as_it_goes(tmp_path):
    (script := tmp_path / "with_faults.py").write_text(WITH_FAULTS)
    done, reports = gpu_check(tmp_path, "--tiny", "faults", "hangs", "doctor", "export:typo", script=script)
    assert done.returncode == 1 and "FAILED: faults, hangs, export" in done.stderr
    assert reports["doctor"]["ok"] and "no such check" in reports["export"]["checks"]["typo"]["error"]

    found = reports["faults"]["checks"]
    assert [name for name, each in found.items() if each["ok"]] == ["passes"]
    assert found["passes"]["seen"][:2] == ["raises", "crashes"]
    assert "ZeroDivisionError" in found["raises"]["error"] and "code 7" in found["crashes"]["error"]
    assert "compiled loss" in found["falls-back"]["fallbacks"][0]
    assert "layers.0.self_attention.linear_qkv.weight" in found["wrong-gradient"]["too_far"]

    assert "5 s ran out" in reports["hangs"]["checks"]["hang"]["error"]
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_machine_without_a_gpu_does_not_pass_for_one(tmp_path):
    done, reports = gpu_check(tmp_path, "doctor")
    assert done.returncode == 2 and "sees no GPU" in done.stderr and not reports

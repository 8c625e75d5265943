import json
import os
import shutil
import subprocess
import sys

import pytest

from ambilm.cluster.profile import load_cluster
from ambilm.io.yaml import dump_yaml
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.studies.jobs.submit import submit
from ambilm.studies.planning.plan import plan
from ambilm.studies.study import load_study
from tests.paths import ROOT
from tests.studies.samples import command, make_cluster, make_study, size

DEPLOY = ROOT / "deploy"
PAPER = DEPLOY / "studies" / "paper.yaml"
A100S = {"nodes": 8, "gpus_per_node": 8, "memory_gib": 40, "peak_tflops": 312, "utilisation": 0.5}
GIB = 2**30


@pytest.fixture(autouse=True)
def away_from_any_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flops_agree_with_the_papers_cost_column():
    study, zettaflops = (
        load_study(PAPER),
        {"125m": 0.11, "355m": 0.31, "1.3b": 1.11, "2.7b": 2.23, "6.7b": 5.49},
    )
    found = {}
    for run, cell in zip(plan(study).runs, study.cells, strict=True):
        if run.objective == "nxtuni":
            # The paper also counts the half of attention that a causal mask hides, and recomputes the layers.
            hidden_half = 6 * cell.config.model.layers * cell.config.model.width * 1024 * run.tokens
            logits = 6 * 50_258 * cell.config.model.width * run.tokens
            found[run.size] = ((run.flops - logits + hidden_half) * 4 / 3 + logits) / 1e21
    assert found == pytest.approx(zettaflops, rel=0.005, abs=0.005)


def test_flops_agree_with_torchs_counter_on_the_runs_own_batches(tmp_path, corpus):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from ambilm.example import pack
    from ambilm.models.batch import Batch
    from ambilm.models.transformer import Transformer
    from ambilm.models.weights import initial_weights
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.pipelines.loader.loader import Loader

    # mskbi, since the counter charges the whole square of any attention.
    study = make_study(tmp_path, corpus, objectives="mskbi", seeds=5, set={"train.global_batch": 32})
    config, (run,) = study.cells[0].config, plan(study).runs
    spec = config.model_spec(301, 32)
    model = Transformer.whole(spec, initial_weights(spec, 0)).train()
    loader = Loader(
        CorpusMix([(Corpus.open(corpus), 1.0)]),
        config.objective,
        seed=5,
        global_batch=32,
        total_steps=10,
        lanes=range(32),
    )
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        rows = pack([row for step in loader.steps() for row in step])
        model(Batch(rows, spec, model.placement, model.device))[0].backward()
    assert run.flops == pytest.approx(counter.get_total_flops(), rel=0.03)
    assert run.parameters == sum(each.numel() for each in model.parameters()) - (320 - 301) * 16  # padding


def test_matching_flops_gives_a_cheaper_objective_more_steps(tmp_path, corpus):
    keys = {"objectives": ["nxtuni", "mskbi"], "seeds": [0, 1], "set": {"train.steps": 1000}}
    by_tokens = plan(make_study(tmp_path, corpus, **keys)).runs
    by_flops = plan(make_study(tmp_path, corpus, match="flops", **keys)).runs
    assert len({run.tokens for run in by_tokens}) == 1 and by_tokens[2].flops < 0.7 * by_tokens[0].flops
    assert [run.flops for run in by_flops] == pytest.approx([by_flops[0].flops] * 4, rel=1e-3)
    assert by_flops[0].steps == 1000 and 1400 < by_flops[2].steps == by_flops[3].steps


def test_an_ending_pays_only_for_its_own_steps(tmp_path, corpus):
    endings = {"nxtuni": ["hybuni", {"short": {"train.steps": 50}}]}
    study = make_study(
        tmp_path, corpus, endings=endings, set={"optimizer.schedule": "wsd", "train.steps": 100}
    )
    trunk, *forks = plan(study).runs
    assert [(run.first_step, run.steps, run.tokens) for run in forks] == [
        (80, 100, 20 * 128),
        (40, 50, 10 * 128),
    ]
    assert forks[1].flops == pytest.approx(trunk.flops / 10)


def test_the_differences_are_only_what_differs(tmp_path):
    objectives = ["hybuni", {"fast": ["mskbi", {"optimizer.lr": 0.01, "objective.mask_rate": 0.4}]}]
    study = make_study(tmp_path, sizes={"a": size(16), "b": size(32)}, objectives=objectives)
    assert plan(study).differences == {
        "sizes": {"model.width": {"a": 16, "b": 32}},
        "objectives": {
            "optimizer.lr": {"hybuni": 6e-4, "fast": 0.01},
            "objective": {"hybuni": "hybuni", "fast": {"name": "mskbi", "mask_rate": 0.4}},
        },
    }


def test_layouts_fit_the_profile_and_are_no_fancier_than_they_must_be():
    runs = {run.size: run for run in plan(load_study(PAPER), make_cluster(**A100S)).runs}
    assert all(run.memory < 36 * GIB and run.ranks == 64 for run in runs.values())
    assert [runs["125m"].parallel[key] for key in ("tensor", "pipeline", "zero", "recompute")] == [
        1,
        1,
        1,
        False,
    ]
    # Under ZeRO 1 alone, its weights and gradients would take 6 bytes each: 37 GiB.
    assert runs["6.7b"].parallel != runs["125m"].parallel
    assert runs["6.7b"].gpu_hours == pytest.approx(runs["6.7b"].flops / 156e12 / 3600)
    assert runs["6.7b"].disk == 3 * 12 * runs["6.7b"].parameters


def test_what_the_study_fixes_of_a_layout_stays(tmp_path):
    fixed = {"parallel.pipeline": 2, "train.micro_batch": 1, "train.global_batch": 2048}
    (run,) = plan(make_study(tmp_path, sizes="6.7b", set=fixed), make_cluster(**A100S)).runs
    assert (run.parallel["pipeline"], run.micro_batch) == (2, 1) and run.memory < 36 * GIB


@pytest.mark.parametrize("file", sorted(DEPLOY.glob("studies/*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_study_is_planned_without_its_data(file):
    result = command("plan", file, "--json")
    assert json.loads(result.stdout)["assumed_corpus"] and result.stderr.startswith("warning: There is no")


@pytest.mark.parametrize("file", sorted(DEPLOY.glob("clusters/*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_profile_is_valid(file):
    assert load_cluster(file).time


@pytest.mark.parametrize("arguments", [["plan"], ["submit", "--dry-run"], ["status"]], ids=" ".join)
def test_the_login_nodes_commands_import_nothing_heavy(tmp_path, arguments):
    (profile := tmp_path / "profile.yaml").write_text(dump_yaml(A100S))
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ambilm", *arguments, PAPER, "--cluster", profile],
        env=os.environ | {"PATH": str(tmp_path)},  # so that it finds no real cluster
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "6.7b-hybpre-s0" in result.stdout and "pydantic" in imported
    assert not imported & {"torch", "deepspeed", "mlflow", "transformers", "matplotlib", "scipy", "pyarrow"}


def test_muon_is_planned_with_one_state_for_a_matrix_and_its_own_products(tmp_path):
    keys = {"sizes": "1.3b", "objectives": {"adamw": "nxtuni", "muon": {"optimizer.name": "muon"}}}
    study = make_study(tmp_path, **keys, set={"train.global_batch": 64})
    adamw, muon = plan(study, make_cluster(nodes=1, gpus_per_node=8, peak_tflops=1, utilisation=1)).runs
    width, matrices = 2048, 24 * 12 * 2048**2
    assert adamw.disk - muon.disk == 4 * matrices and adamw.memory - muon.memory == pytest.approx(
        4 * matrices / 8
    )
    products = sum(
        5 * (4 * width**2 * long + 2 * width**3) for long in (3 * width, width, 4 * width, 4 * width)
    )
    assert muon.gpu_hours - adamw.gpu_hours == pytest.approx(10 * 24 * products / 1e12 / 3600)


def test_the_papers_study_has_fairseqs_initial_weights():
    cells = load_study(PAPER).cells
    assert len(cells) == 54 and {cell.config.model.init for cell in cells} == {"fairseq"}


def test_the_papers_study_can_earn_verdicts_at_its_two_smallest_sizes():
    planned = plan(load_study(PAPER))
    assert [run.seed for run in planned.runs if run.objective == "mskbi"] == [0, 1, 2, 0, 1, 2, 0, 0, 0]
    assert [each.scale for each in planned.unearned] == ["1.3b", "2.7b", "6.7b"]
    assert len(planned.controls) == 5 * 4 and not planned.unchecked_laws


def test_plan_and_submit_name_the_models_that_cannot_be_exported(tmp_path, capsys):
    sizes = {
        "tiny": "tiny",
        "a": ["tiny", {"model.positions": "sinusoidal"}],
        "b": ["tiny", {"model.positions": "sinusoidal"}],
    }
    study = make_study(tmp_path, sizes=sizes, seeds=[0, 1])
    (caution,) = plan(study).unexportable
    assert caution.startswith("nxtuni at a, b: This model cannot be exported")
    submit(study, dry_run=True)
    assert capsys.readouterr().err.count("cannot be exported") == 1

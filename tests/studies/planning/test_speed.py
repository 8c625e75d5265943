"""`plan`'s utilisation, against rehearsals and published runs."""

import pytest

from ambilm.cli.study_text import describe_plan
from ambilm.studies.planning import costs
from ambilm.studies.planning.plan import plan
from tests.studies.samples import make_cluster, make_study

H100 = {"gpus_per_node": 8, "memory_gib": 79, "peak_tflops": 989}
BATCHES = {"125m": 512, "1.3b": 1024, "6.7b": 2048}


@pytest.fixture(autouse=True)
def host_of_the_rehearsals(monkeypatch):
    """The rehearsed figures below were made with this time for the host."""
    monkeypatch.setattr(costs, "HOST_STEP", 0.050)


def planned(folder, size, gpus, settings=None, objectives="hybpre", **profile):
    settings = {"train.precision": "auto", "train.global_batch": BATCHES[size]} | (settings or {})
    study = make_study(folder, sizes=size, objectives=objectives, set=settings)
    return plan(study, make_cluster(nodes=gpus // 8, **H100 | profile))


def seconds_a_step(run):
    return run.gpu_hours * 3600 / run.ranks / run.steps


@pytest.mark.parametrize(
    ("size", "gpus", "rehearsed"),
    [("125m", 8, 0.122), ("125m", 128, 0.046), ("1.3b", 32, 0.497), ("6.7b", 128, 1.124)],
)
def test_a_step_takes_somewhat_longer_than_its_rehearsal(tmp_path, size, gpus, rehearsed):
    """A rehearsal is a ceiling, of which published runs have reached 75 to 96%."""
    (run,) = planned(tmp_path, size, gpus).runs
    assert rehearsed / 0.96 < seconds_a_step(run) < rehearsed / 0.75


@pytest.mark.parametrize(
    ("shape", "rows", "micro_batch", "recompute", "tokens_per_s"),
    [
        pytest.param((48, 1600, 25), 128, 16, False, 2**20 / 2.80 / 8, id="llm.c 1.6B"),
        pytest.param((24, 2048, 16), 72, 18, False, 48_910, id="llm-foundry 1B"),
        pytest.param((32, 2560, 32), 120, 20, False, 27_046, id="llm-foundry 3B"),
        pytest.param((40, 5120, 40), 120, 40, True, 5_502, id="llm-foundry 13B, which nothing was fitted to"),
    ],
)
def test_the_hours_are_near_those_of_published_runs(
    tmp_path, shape, rows, micro_batch, recompute, tokens_per_s
):
    settings = dict(zip(("model.layers", "model.width", "model.heads"), shape, strict=True))
    settings |= {"train.global_batch": 8 * rows, "train.micro_batch": micro_batch}
    settings |= {"parallel.recompute": recompute}
    (run,) = planned(tmp_path, "125m", 8, settings, "nxtuni", memory_gib=None).runs
    assert rows * 1024 / seconds_a_step(run) == pytest.approx(tokens_per_s, rel=0.15)


def test_it_says_when_gpus_would_mostly_wait_and_the_number_that_it_advises_would_not(tmp_path):
    crowded = planned(tmp_path, "125m", 128, objectives=["hybpre", "nxtuni"])
    (warning,) = crowded.warnings
    assert "At 125m, 128 GPUs would mostly wait" in warning and "About 16 " in warning
    advised = planned(tmp_path, "125m", 16)
    assert not advised.warnings
    assert advised.runs[0].gpu_hours < crowded.runs[0].gpu_hours / 4
    assert not planned(tmp_path, "6.7b", 128).warnings


def test_a_profiles_own_utilisation_is_obeyed(tmp_path):
    found = planned(tmp_path, "125m", 128, utilisation=0.3)
    (run,) = found.runs
    assert found.utilisation == run.utilisation == 0.3
    assert run.gpu_hours == pytest.approx(run.flops / (0.3 * 989e12) / 3600)
    assert "Hours assume 30% of 989 TFLOP/s" in describe_plan(found)


def test_the_plans_utilisation_accounts_for_the_hours_of_all_its_runs(tmp_path):
    study = make_study(
        tmp_path, sizes=["125m", "1.3b"], set={"train.precision": "auto", "train.global_batch": 512}
    )
    found = plan(study, make_cluster(**H100))
    small, large = found.runs
    hours = (small.flops + large.flops) / (found.utilisation * 989e12) / 3600
    assert small.gpu_hours + large.gpu_hours == pytest.approx(hours)
    assert f"Hours assume {small.utilisation:.0%} to {large.utilisation:.0%} of" in describe_plan(found)


def test_settings_that_the_estimate_leaves_out_are_named(tmp_path):
    (warning,) = planned(tmp_path, "125m", 8, {"train.fast_paths": False}).warnings
    assert "train.fast_paths=false" in warning
    assert not planned(tmp_path, "125m", 8, {"train.fast_paths": False}, utilisation=0.2).warnings

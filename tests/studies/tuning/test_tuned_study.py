"""Real tuned studies: here, killed half way, and under SLURM."""

import json
import shutil
import subprocess

import psutil
import pytest

import ambilm
from ambilm.runs.folder import Run
from tests.studies.jobs.test_slurm import User
from tests.studies.private_slurm import wait_until
from tests.studies.samples import AMBILM, command, make_study, size, write_study

KEYS = {
    "sizes": {"s": size(16, layers=1)},
    "objectives": ["nxtuni", "mskbi"],
    "set": {"train.max_skipped": 2},
    "evaluations": {"perplexity": {"limit": 3, "kind": "pseudo"}},
    "tune": {"search": {"optimizer.lr": [1e-3, 1e-2, 1e30]}, "by": "perplexity", "share": 0.5, "widen": 0},
}


@pytest.fixture(scope="module")
def study(tmp_path_factory, corpus):
    study = make_study(tmp_path_factory.mktemp("tuned"), corpus, **KEYS)
    ambilm.submit(study, jobs=2)
    return study  # as it was read before there were any choices


def choices(folder):
    return json.loads((folder / "choices.json").read_text())["objectives"]


def test_the_runs_start_with_the_values_of_the_best_trial(study):
    def trial(objective, rate):
        return Run(study.folder / f"trial-s-{objective}-lr{rate}")

    scores = {
        "nxtuni": {rate: trial("nxtuni", rate).metrics()[-1]["val_loss"] for rate in (1e-3, 1e-2)},
        "mskbi": {
            rate: trial("mskbi", rate).evaluation("perplexity", 5).metrics["pseudo_perplexity"].value
            for rate in (1e-3, 1e-2)
        },
    }
    for objective, by_rate in scores.items():
        assert [each["score"] for each in choices(study.folder)[objective]["trials"]] == [
            *by_rate.values(),
            None,
        ]
        started_with = Run(study.folder / f"s-{objective}-s0").record().optimizer.lr
        assert started_with == min(by_rate, key=by_rate.get) != 6e-4
    assert {each.state for each in ambilm.status(study)} == {"done", "not applicable"}
    assert ambilm.submit(study) == []


def test_the_report_draws_the_trials_and_scores_the_test_part(study):
    report = ambilm.report(study)
    assert (
        "tuning.png" in [file.name for file in report.files]
        and "optimizer.lr=0.01" in report.page.read_text()
    )
    assert [row[1] for row in report.table.rows] == ["nxtuni", "mskbi"]
    assert Run(study.folder / "s-mskbi-s0").evaluation("perplexity", 10).settings["part"] == "test"


def test_the_reported_run_is_not_the_trial_that_won_and_a_wider_size_follows(corpus, tmp_path):
    """Its warm-up is tried at the rate that `mup` carries to it, so those trials are a second wave."""
    search = {"optimizer.lr": [0.01], "optimizer.warmup": [0.5]}
    sizes = {"s": size(16, layers=1), "m": size(32, layers=1)}
    settings = {"model.mup.base_width": 16, "train.steps": 4}
    study = make_study(tmp_path, corpus, sizes=sizes, set=settings, tune={"search": search})
    ambilm.submit(study)
    assert {each.state for each in ambilm.status(study)} == {"done"}
    trial, run = Run(study.folder / "trial-m-nxtuni-warmup0.5"), Run(study.folder / "m-nxtuni-s0")
    assert trial.record().values["optimizer"] == run.record().values["optimizer"]
    assert run.record().optimizer.lr == 0.01 and trial.metrics()[-1]["loss"] != run.metrics()[-1]["loss"]


def test_a_study_that_is_killed_half_way_makes_the_same_choices(study, corpus, tmp_path):
    file = write_study(tmp_path, corpus, **KEYS)
    submit = psutil.Popen([*AMBILM, "submit", file], stderr=subprocess.DEVNULL)
    wait_until(lambda: (tmp_path / "runs/trial-s-mskbi-lr0.001/config.yaml").exists(), "half way")
    processes = [submit, *submit.children(recursive=True)]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, 5)
    assert not (tmp_path / "runs/choices.json").exists()
    again = ambilm.load_study(file)
    assert ambilm.status(again)[-1].state == "blocked"
    ambilm.submit(again, jobs=2)
    assert choices(again.folder) == choices(study.folder)
    assert ambilm.report(again).table == ambilm.report(study).table


def test_one_submit_takes_a_cluster_through_the_trials_a_wider_grid_and_the_runs(slurm, corpus, tmp_path):
    """In a container that has none of SLURM's commands, and with a limit on queued jobs."""
    gate = tmp_path / "go"  # so that the trials cannot end before the second `submit`
    profile = {
        "max_jobs": 5,
        "setup": [f"until [ -e {gate} ]; do sleep 0.2; done"],
        "python": AMBILM[0],
        "container": {"runtime": "command", "arguments": ["env", "PATH=/none"]},
    }
    tune = {"search": {"optimizer.lr": [1e-3, 2e-3]}, "share": 0.5, "widen": 1}
    user = User(slurm, tmp_path, corpus, profile, sizes=KEYS["sizes"], tune=tune)
    assert [bool(each["slurm_id"]) for each in user.json("submit")] == [True, True, False]
    assert user.states()[-1] == ("waiting", "for the trials") and user.json("submit") == []
    gate.touch()
    slurm.drain()
    assert user.states() == [("done", None), ("done", None), ("done", "chosen"), ("done", None)]
    assert Run(tmp_path / "runs/s-nxtuni-s0").record().optimizer.lr == 4e-3
    assert "at the edge" in (tmp_path / "runs/report/index.html").read_text()


def test_cancelling_withdraws_what_was_to_follow_the_trials(slurm, corpus, tmp_path):
    user = User(
        slurm, tmp_path, corpus, {"directives": ["--hold"]}, tune={"search": {"optimizer.lr": [1, 2]}}
    )
    user.run("submit")
    assert len(slurm.queue()) == 3 and len(user.json("cancel")) == 3 and not slurm.queue()
    assert user.states() == [("stopped", "cancelled")] * 3


def test_tuning_anew_widens_again_and_a_study_that_cannot_start_fails(corpus, tmp_path):
    def submit(warmup, code):
        settings = {"optimizer.warmup": warmup, "train.max_skipped": 1}
        tune = {"search": {"optimizer.lr": [1e30, 2e30]}, "widen": 1}
        file = write_study(tmp_path, corpus, sizes=KEYS["sizes"], tune=tune, set=settings)
        return command("submit", file, code=code).stderr

    assert "every trial of nxtuni diverged" in submit(0.1, code=1)
    for trial in (tmp_path / "runs").glob("trial-*"):
        shutil.rmtree(trial)
    assert "starting 1/1: study/trial-s-nxtuni-lr5e+29/train" in submit(0.2, code=1)
    assert "Some jobs did not finish" in submit(0.2, code=1)

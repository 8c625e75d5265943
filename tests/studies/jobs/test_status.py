"""What `status` reads from a study's folder and queue. test_diff.py has what it makes of that."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ambilm.cluster import slurm
from ambilm.errors import UserError
from ambilm.evaluation.results import Metric, identified
from ambilm.runs.presets import load_config
from ambilm.studies import layers
from ambilm.studies.graph import Choices, build_study
from ambilm.studies.job_record import JobRecord
from ambilm.studies.jobs.status import status
from ambilm.studies.jobs.submit import submit
from ambilm.studies.spec import read_spec
from ambilm.studies.study import load_study
from tests.records.samples import result_of
from tests.studies.samples import make_cluster, make_study, pretend_submitted, pretend_trained, write_study


@pytest.fixture
def study(tmp_path, corpus):
    study = make_study(tmp_path, corpus, evaluations=["perplexity", "infill"], set={"train.steps": 100})
    pretend_submitted(study, study.cells[0], "train", slurm_id="7")
    return study


@pytest.fixture
def files(study):
    return study.files(study.cells[0].training)


def test_a_job_that_slurm_has_forgotten_is_judged_by_its_log(study, files, monkeypatch):
    monkeypatch.setattr(slurm, "look_up", lambda ids: {})
    files.log.write_text("RuntimeError: no\n")
    files.exits.write_text("75\n1\n")
    training, perplexity, infill = status(study)
    assert (training.state, training.detail, training.log) == ("failed", "RuntimeError: no", str(files.log))
    assert (perplexity.state, infill.state) == ("blocked", "not applicable")


def test_the_eta_follows_the_recent_pace(study, files, monkeypatch):
    monkeypatch.setattr(slurm, "look_up", lambda ids: {"7": slurm.Queued(files.name, "RUNNING")})
    run = study.cells[0].run
    run.path.mkdir()
    run.config_file.write_text(files.settings.read_text())
    for step in range(1, 61):
        run.append_metrics({"step": step, "seconds_per_step": 9.0 if step < 40 else 2.0, "x": "x" * 9000})
    with run.metrics_file.open("a") as file:
        file.write('{"step": 61, "sec')
    training = status(study)[0]
    assert (training.state, training.step, training.steps, training.eta) == ("running", 60, 100, 80)


def test_another_jobs_id_is_not_taken_for_ours(study, monkeypatch):
    monkeypatch.setattr(slurm, "look_up", lambda ids: {"7": slurm.Queued("someone else's", "RUNNING")})
    assert not status(study)[0].active


def test_nothing_is_submitted_twice_while_slurm_cannot_be_asked(study, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert status(study)[0].state == "unknown"
    with pytest.raises(UserError, match="nothing was started"):
        submit(study, make_cluster())


def test_a_record_names_its_format_and_version_and_a_newer_format_is_refused(study, files):
    text = files.record.read_text()
    assert '"format": 2' in text and '"ambilm_version": ' in text
    files.record.write_text(text.replace('"format": 2', '"format": 3'))
    with pytest.raises(UserError, match="has format 3"):
        JobRecord.read(files)


_opened = []
"""While a test has put a counter here, it counts the files that are opened."""


def _note_open(event, arguments):
    if _opened and event == "open" and isinstance(arguments[0], str | Path):
        _opened[0][Path(arguments[0])] += 1


@pytest.fixture(scope="module")
def audit_hook():
    sys.addaudithook(_note_open)


@pytest.fixture
def count_opened(audit_hook, tmp_path):
    """Call a function, and count how often it opens each file of the test's folder."""

    def count(function):
        _opened.append(Counter())
        try:
            function()
        finally:
            counts = _opened.pop()
        return {path: times for path, times in counts.items() if path.is_relative_to(tmp_path)}

    return count


def test_a_dry_run_reads_each_config_and_each_runs_state_once(tmp_path, corpus, count_opened, monkeypatch):
    (tmp_path / "size.yaml").write_text("model: {layers: 1, width: 16, heads: 2}")
    keys = {
        "sizes": {"s": str(tmp_path / "size.yaml")},
        "objectives": ["nxtuni", "mskbi"],
        "endings": {"nxtuni": ["hybuni"]},
        "seeds": [0, 1],
        "set": {"optimizer.schedule": "wsd"},
        "evaluations": ["perplexity", {"again": "perplexity"}],
    }
    study = load_study(file := write_study(tmp_path, corpus, **keys))
    by_name = {cell.name: cell for cell in study.cells}
    for name in ("s-mskbi-s0", "s-mskbi-s1"):
        pretend_trained(study, by_name[name])
        pretend_submitted(study, by_name[name], "perplexity")
        by_name[name].run.record_evaluation(
            result_of("perplexity", 10, {"loss": Metric(2.0, higher_is_better=False)})
        )
    merged = []
    monkeypatch.setattr(layers, "load_config", lambda *each: merged.append(each) or load_config(*each))

    due = []
    opened = count_opened(lambda: due.extend(submit(load_study(file), dry_run=True)))
    assert len(due) == 4 * 3 + 2 and len(merged) == len(study.cells)
    assert set(opened.values()) == {1}, {path: times for path, times in opened.items() if times > 1}
    names = {path.name for path in opened}
    assert names >= {"size.yaml", "config.yaml", "checkpoint.json", "train.json", "perplexity-step-10.json"}


def test_a_dry_run_reads_a_half_way_run_and_its_trials_once(stored, count_opened):
    stored("c5c86df")
    for name in ("budgets", "tuned"):
        opened = count_opened(lambda name=name: submit(load_study(f"{name}.yaml"), dry_run=True))
        of_runs = {
            path: times for path, times in opened.items() if path.name in ("checkpoint.json", "saved.json")
        }
        assert of_runs and set(of_runs.values()) == {1}


def test_the_plan_touches_no_disk(tmp_path, count_opened):
    (tmp_path / "ending.yaml").write_text("objective: mskbi")
    keys = {"endings": {"nxtuni": {"mine": str(tmp_path / "ending.yaml")}}, "seeds": [0, 1]}
    spec = read_spec(write_study(tmp_path, tune={"search": {"optimizer.lr": [1, 2]}}, **keys))
    jobs = {}
    assert count_opened(lambda: jobs.update(build_study(spec, Choices()).jobs)) == {}
    assert [job.role for job in jobs.values()] == ["trial"] * 2 + ["train"] * 4


def test_status_opens_no_item_scores(tmp_path, count_opened):
    study = make_study(tmp_path, evaluations=["perplexity"])
    pretend_trained(study, cell := study.cells[0])
    loss = identified(Metric.mean([1, 2], higher_is_better=False), np.arange(2, dtype=np.uint64))
    cell.run.record_evaluation(result_of("perplexity", 10, {"loss": loss}))
    (items,) = cell.run.results.glob("*.npz")
    states = []
    assert items not in count_opened(lambda: states.extend(status(study)))
    assert [each.state for each in states] == ["done", "done"]

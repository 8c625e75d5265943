"""Runs that release 0.1.0 began keep its settings and choices, and all others get today's. Nothing trains."""

import json
from pathlib import Path

import pytest

import ambilm
from ambilm.cluster.job import JobId
from ambilm.errors import UserError
from ambilm.runs.config import RunConfig
from ambilm.studies.config import TRIAL_SEED
from ambilm.studies.design import Side, obstacles_between
from ambilm.studies.job_record import JobRecord
from ambilm.studies.jobs.waves import _further_trials, settle
from ambilm.studies.study import read_difference
from tests.studies.samples import make_study, size
from tests.studies.states import site_of

OLD_TINY = {"model": {"layers": 4, "width": 64, "heads": 4, "init_std": 0.07}, "optimizer.lr": 3e-3}
OLD_TINY |= {"optimizer.warmup": 0.1}
SIMILARITY = {"similarity": {"data": "pairs.jsonl"}}


def begin_as_released(folder, settings=None, **keys):
    """Leave what 0.1.0 had written once the runs of a `tiny` study had begun."""
    study = make_study(folder, sizes={"tiny": [OLD_TINY, settings or {}]}, **keys)
    for cell in study.cells:
        values = cell.config.model_dump(mode="json")
        del values["model"]["embedding_std"]
        for file in (cell.run.config_file, study.files(cell.training).settings):
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(values))
    return {cell.name: cell.config for cell in study.cells}


def causes(study, first="nxtuni", second="hybuni", size="tiny"):
    return [each.cause for each in obstacles_between(study, Side(size, first), Side(size, second), {})]


def edit(name, **keys):
    file = Path(f"{name}.yaml")
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return ambilm.load_study(file)


def due(study, **options):
    return [each.run for each in ambilm.submit(study, dry_run=True, **options) if each.task == "train"]


def test_a_begun_run_keeps_the_old_tiny_and_a_new_one_gets_the_new(tmp_path):
    begun = begin_as_released(tmp_path, seeds=[0, 1], objectives=["nxtuni", "hybpre"])
    study = make_study(tmp_path, sizes="tiny", seeds=[0, 1], objectives=["nxtuni", "hybpre", "hybuni"])
    diff = read_difference(study)
    for cell in diff.study.cells:
        assert cell.config == begun[cell.name] if cell.name in begun else cell.config.optimizer.name == "muon"
    assert causes(diff.study) == ["rules"] and causes(diff.study, second="hybpre") == []
    assert any(
        "0.1.0, and the others did not: tiny-nxtuni-s0," in each for each in ambilm.plan(study).warnings
    )


def test_one_seed_of_the_old_tiny_is_to_be_trained_anew_and_not_given_another(tmp_path):
    begin_as_released(tmp_path, objectives=["nxtuni", "hybuni"])
    study = read_difference(make_study(tmp_path, sizes="tiny", objectives=["nxtuni", "hybuni"])).study
    (obstacle,) = obstacles_between(study, Side("tiny", "nxtuni"), Side("tiny", "hybuni"), {})
    assert obstacle.runs == 4 and obstacle.remedy.endswith("two seeds, and the study another `out`.")


def test_it_keeps_them_after_it_is_submitted_again(tmp_path):
    begun = begin_as_released(tmp_path)
    study = read_difference(make_study(tmp_path, sizes="tiny", seeds=[0, 1])).study
    for job in study.jobs.values():
        job.record(site_of(study), JobRecord()).write(study.files(job.id))
    old, new = read_difference(study).study.cells
    assert old.config == begun[old.name] and (old.earlier_rules, new.earlier_rules) == (True, False)
    assert RunConfig.parse(JobRecord.read(study.files(old.training)).settings).model == old.config.model


def test_a_new_ending_of_a_begun_run_has_its_model(tmp_path):
    wsd = {"optimizer.schedule": "wsd"}
    begin_as_released(tmp_path, set=wsd)
    planned = ambilm.plan(make_study(tmp_path, sizes="tiny", set=wsd, endings={"nxtuni": ["mskbi"]}))
    trunk, ending = planned.runs
    assert (ending.first_step, ending.parameters) == (8, trunk.parameters)


def test_a_file_that_only_the_old_tiny_suits_goes_on_but_takes_no_new_run(tmp_path):
    odd = {"model.width": 96, "model.heads": 6, "parallel.tensor": 3}  # a gated MLP of 256 has no thirds
    with pytest.raises(UserError, match=r"parallel\.tensor"):
        make_study(tmp_path, sizes={"tiny": ["tiny", odd]})
    begun = begin_as_released(tmp_path, odd)
    (cell,) = read_difference(make_study(tmp_path, sizes={"tiny": ["tiny", odd]})).study.cells
    assert cell.config == begun[cell.name]
    with pytest.raises(UserError, match=r"(?s)tiny-nxtuni-s1.*parallel\.tensor"):
        read_difference(make_study(tmp_path, sizes={"tiny": ["tiny", odd]}, seeds=[0, 1]))


def test_missing_controls_leave_an_old_study_finished(tmp_path):
    begin_as_released(tmp_path)
    study = make_study(tmp_path, sizes="tiny", evaluations=SIMILARITY)
    assert {each.state for each in ambilm.status(study) if each.run.startswith("control")} == {
        "not applicable"
    }
    assert due(study) == ["tiny-nxtuni-s0"] and due(study, only="controls") == ["control-tiny-nxtuni-0.1.0"]
    (control,) = read_difference(study).study.controls
    assert (control.config.model.positions, control.config.model.init_std) == ("sinusoidal", 0.07)
    more = make_study(tmp_path, sizes="tiny", evaluations=SIMILARITY, seeds=[0, 1])
    assert due(more) == ["tiny-nxtuni-s0", "tiny-nxtuni-s1", "control-tiny-nxtuni"]


def test_a_stored_choice_stays_with_its_run_and_a_new_size_has_new_trials(stored):
    stored("c5c86df")
    study = edit("tuned", sizes={"s": size(8, layers=1), "m": size(16, layers=1)})
    assert due(study) == ["trial-m-nxtuni-lr0.001", "trial-m-nxtuni-lr0.002", "m-nxtuni-s0"]
    diff = read_difference(study)
    assert (
        diff.study.cells[0].config.optimizer.lr == 4e-3
        and diff.jobs[JobId("s-nxtuni-s0", "train")].state == "done"
    )


def test_a_new_seed_is_not_tuned_by_trials_whose_weights_were_drawn_otherwise(stored):
    stored("c5c86df")
    study = edit("tuned", seeds=[0, 1], objectives=["nxtuni", "hybuni"])
    current = read_difference(study).study
    new_trials = [cell for cell in current.trials if cell.name in due(study)]
    assert [cell.name.removeprefix("trial-s-") for cell in new_trials] == [
        "nxtuni-lr0.001-anew",
        "nxtuni-lr0.002-anew",
        "hybuni-lr0.001",
        "hybuni-lr0.002",
    ]
    assert {(cell.config.train.seed, cell.config.train.steps) for cell in new_trials} == {(TRIAL_SEED, 5)}
    assert causes(current, size="s") == ["rules"]


def test_a_stored_choice_serves_a_new_seed_where_nothing_has_changed(stored, monkeypatch):
    stored("c5c86df")
    monkeypatch.setattr("ambilm.studies.layers.has_other_embeddings", lambda config: False)
    study = edit("tuned", seeds=[0, 1])
    assert due(study) == ["s-nxtuni-s1"] and read_difference(study).study.cells[1].config.optimizer.lr == 4e-3
    (obstacle,) = obstacles_between(
        read_difference(study).study, Side("s", "nxtuni"), Side("s", "nxtuni"), {}
    )
    assert obstacle.reason.startswith("Release 0.1.0 ran the trials with seed 0")


def test_stored_trials_choose_again_as_they_did(stored):
    stored("c5c86df")
    before = json.loads(Path("tuned/choices.json").read_text())["objectives"]["nxtuni"]
    Path("tuned/choices.json").unlink()
    diff = settle(read_difference(ambilm.load_study("tuned.yaml")))
    after = json.loads(Path("tuned/choices.json").read_text())["objectives"]
    assert after["nxtuni under 0.1.0"]["trials"] == before["trials"]
    assert {each.state for each in read_difference(diff.study).jobs.values()} <= {"done", "not applicable"}


def test_the_job_after_stored_trials_starts_those_that_a_waiting_run_needs(stored):
    stored("c5c86df")
    further = _further_trials(read_difference(ambilm.load_study("tuning.yaml"), queue=False))
    assert [job.id.run for job in further] == ["trial-s-nxtuni-lr0.001-anew", "trial-s-nxtuni-lr0.002-anew"]

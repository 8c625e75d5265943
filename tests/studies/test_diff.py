"""The difference between a plan and a snapshot, as tables. No study here has a folder."""

from dataclasses import replace

import pytest

from ambilm.cluster.backlog import FEEDER
from ambilm.cluster.job import JobId
from ambilm.cluster.slurm import Queued
from ambilm.errors import UserError
from ambilm.evaluation.results import Metric
from ambilm.io.locks import Holder
from ambilm.records.provenance import Provenance
from ambilm.runs.saved import Version
from ambilm.studies.job_record import TUNE
from ambilm.studies.jobs.waves import refuse_conflicts
from ambilm.studies.state import JobState
from tests.records.samples import result_of
from tests.studies.samples import make_study
from tests.studies.states import checkpoint, diff_of, run_with, submitted, table

RUN = "s-nxtuni-s0"
TRAIN, SCORE = f"{RUN}/train", f"{RUN}/perplexity"
TRAINING = JobId(RUN, "train")
HERE = Holder("here", 1)
CRASH = "RuntimeError: no\n"


@pytest.fixture
def study_with(tmp_path):
    def read(steps=10, settings=None, **keys):
        changed = {"train.steps": steps} | (settings or {})
        return make_study(tmp_path, **{"evaluations": ["perplexity"]} | keys, set=changed)

    yield read
    assert not (tmp_path / "runs").exists()


def score(step=10, name="perplexity", **fields):
    return result_of(name, step, {"value": Metric(1.0, higher_is_better=True)}, **fields)


def finished(study):
    """The jobs and runs of a study that has trained all its runs, and scored none."""
    jobs = {str(cell.training): submitted(study, str(cell.training)) for cell in study.cells}
    runs = {}
    for cell in study.cells:
        own_steps = jobs[str(cell.training)].record.budgets[-1].steps
        runs[cell.name] = run_with(checkpoint(cell, own_steps, own_steps))
    return jobs, runs


SLURM = {"slurm_id": "7"}
LOCAL = {"host": HERE.host, "pid": HERE.pid}


@pytest.mark.parametrize(
    ("job", "snapshot", "state", "reason", "action", "its_evaluation"),
    [
        ({}, {}, "new", None, "START", "new"),
        (SLURM | {"queued": "PENDING Priority"}, {}, "waiting", "Priority", "KEEP", "new"),
        (SLURM | {"queued": "PENDING BeginTime", "exits": [75]}, {}, "waiting", "requeued", "KEEP", "new"),
        (SLURM | {"queued": "PENDING JobHeldUser"}, {}, "held", "JobHeldUser: `scontrol", "KEEP", "new"),
        (SLURM | {"queued": "RUNNING"}, {}, "running", None, "KEEP", "new"),
        (SLURM | {"exits": [1], "log": CRASH}, {}, "failed", "RuntimeError: no", "START", "blocked"),
        (SLURM | {"queued": "TIMEOUT", "log": ""}, {}, "failed", "reached the time", "START", "blocked"),
        (SLURM | {"queued": "FAILED"}, {}, "failed", "SLURM says FAILED, and there", "START", "blocked"),
        (SLURM | {"queued": "CANCELLED"}, {}, "stopped", "cancelled", "START", "blocked"),
        (SLURM | {"cancelled": True, "log": CRASH}, {}, "stopped", "cancelled", "START", "blocked"),
        (SLURM | {"exits": [75], "log": ""}, {}, "stopped", "interrupted", "START", "blocked"),
        (SLURM, {}, "stopped", "never started", "START", "blocked"),
        (SLURM | {"exits": [0]}, {}, "new", None, "START", "new"),
        (SLURM, {"slurm": "failed"}, "unknown", "SLURM cannot be asked", "START", "new"),
        (SLURM, {"slurm": "absent"}, "unknown", "SLURM cannot be asked", "START", "new"),
        (SLURM | {"exits": [1], "log": CRASH}, {"slurm": "absent"}, "failed", "Runtime", "START", "blocked"),
        ({}, {"backlog": {TRAINING}}, "stopped", "never queued", "START", "blocked"),
        (LOCAL, {"submitter": HERE}, "waiting", None, "KEEP", "new"),
        (LOCAL | {"log": ""}, {"submitter": HERE}, "running", None, "KEEP", "new"),
        (LOCAL | {"log": ""}, {}, "stopped", "ended without an exit code", "START", "blocked"),
        (LOCAL | {"deferred": True}, {"submitter": HERE}, "waiting", "for the trials", "START", "new"),
        (LOCAL | {"deferred": True}, {}, "stopped", "never started", "START", "blocked"),
        ({"deferred": True, "cancelled": True}, {}, "stopped", "cancelled", "START", "blocked"),
    ],
)
def test_a_job_without_output(study_with, job, snapshot, state, reason, action, its_evaluation):
    study = study_with(evaluations=["perplexity", "infill"])
    diff = diff_of(study, {TRAIN: submitted(study, TRAIN, **job)}, **snapshot)
    assert table(diff) == {
        TRAIN: (state, action),
        SCORE: (its_evaluation, "START"),
        f"{RUN}/infill": ("not applicable", "KEEP"),
    }
    found = diff.jobs[TRAINING].reason
    assert found.startswith(reason) if reason else found is None


@pytest.mark.parametrize(
    ("helper", "helper_job", "record", "expected"),
    [
        (FEEDER, JobState(queued=Queued("", "PENDING")), {}, ("waiting", "for room in the queue")),
        (TUNE, JobState(queued=Queued("", "PENDING")), {"deferred": True}, ("waiting", "for the trials")),
        (
            TUNE,
            {"exits": [1], "log": CRASH},
            {"deferred": True},
            ("failed", f"after the trials: {CRASH[:-1]}"),
        ),
    ],
)
def test_a_job_that_another_is_to_queue(study_with, helper, helper_job, record, expected):
    study = study_with()
    if isinstance(helper_job, dict):
        helper_job = submitted(study, TRAIN, **helper_job)
    jobs = {TRAIN: submitted(study, TRAIN, **record), str(helper): helper_job}
    found = diff_of(study, jobs, backlog=set() if record else {TRAINING}).jobs[TRAINING]
    assert (found.state, found.reason) == expected


@pytest.mark.parametrize(
    ("edit", "training", "evaluation", "message"),
    [
        ({}, ("done", "KEEP"), ("done", "KEEP"), None),
        ({"seeds": [1, 0]}, ("done", "KEEP"), ("done", "KEEP"), None),
        ({"settings": {"train.log_every": 5}}, ("done", "KEEP"), ("done", "KEEP"), None),
        (
            {"settings": {"tracking": {"tags": {"matched_to": "a at 1"}}}},
            ("done", "KEEP"),
            ("done", "KEEP"),
            None,
        ),
        ({"steps": 20}, ("new", "START"), ("new", "START"), None),
        ({"steps": 5}, ("changed", "REFUSE"), ("done", "KEEP"), r"train\.steps=10 \(now 5\)"),
        (
            {"settings": {"optimizer.lr": 1}},
            ("changed", "REFUSE"),
            ("done", "KEEP"),
            r"lr=0.0006 \(now 1.0\)",
        ),
        (
            {"evaluations": {"perplexity": {"limit": 3}}},
            ("done", "KEEP"),
            ("changed", "REFUSE"),
            "limit=None",
        ),
        ({"evaluations": {"perplexity": "zeroshot"}}, ("done", "KEEP"), ("changed", "REFUSE"), "method="),
    ],
)
def test_an_edit_to_a_finished_study(study_with, edit, training, evaluation, message):
    before = study_with()
    jobs = {name: submitted(before, name, exits=[0], **LOCAL) for name in (TRAIN, SCORE)}
    runs = {RUN: run_with(checkpoint(before.cells[0], 10, 10), results=[score()])}
    diff = diff_of(study_with(**edit), jobs, runs)
    assert (table(diff)[TRAIN], table(diff)[SCORE]) == (training, evaluation)
    for check in (refuse_conflicts, type(diff).require_unchanged):
        if message:
            with pytest.raises(UserError, match=message):
                check(diff)
        else:
            check(diff)


@pytest.mark.parametrize("steps", [5, 20])
def test_the_budget_of_a_job_under_way_cannot_change(study_with, steps):
    jobs = {TRAIN: submitted(study_with(), TRAIN, queued="RUNNING", **SLURM)}
    diff = diff_of(study_with(steps), jobs)
    assert table(diff)[TRAIN] == ("running", "REFUSE")
    with pytest.raises(UserError, match="is under way with another budget"):
        refuse_conflicts(diff)


def test_a_run_that_saved_nothing_may_change_in_any_way(study_with):
    jobs = {TRAIN: submitted(study_with(), TRAIN, exits=[1], log=CRASH, **SLURM)}
    assert table(diff_of(study_with(5, {"optimizer.lr": 1}), jobs))[TRAIN] == ("failed", "START")


def test_runs_matched_in_tokens_do_not_become_matched_in_flops(study_with):
    both = {"objectives": ["nxtuni", "mskbi"]}
    diff = diff_of(study_with(match="flops", **both), *finished(study_with(**both)))
    with pytest.raises(UserError, match=r"s-mskbi-s0/train ran with match=None \(now 'nxtuni at 10'\)"):
        diff.require_unchanged()


@pytest.mark.parametrize(("steps", "expected"), [(10, "done"), (20, "new"), (5, "changed")])
def test_a_matched_run_follows_the_budget_of_its_reference(study_with, steps, expected):
    keys = {"objectives": ["nxtuni", "mskbi"], "match": "flops"}
    diff = diff_of(study_with(steps, **keys), *finished(study_with(**keys)))
    assert table(diff)["s-mskbi-s0/train"][0] == expected


def test_an_evaluation_by_hand_does_not_stand_in_for_the_studys(study_with):
    study = study_with(objectives="mskbi", evaluations={"infill": {"gaps": 12}})
    by_hand = score(name="infill", provenance=Provenance(None, {}, {}))
    diff = diff_of(
        study, runs={"s-mskbi-s0": run_with(checkpoint(study.cells[0], 10, 10), results=[by_hand])}
    )
    assert table(diff)["s-mskbi-s0/infill"] == ("stale", "START")
    with pytest.raises(UserError, match=r"made with other settings: gaps=its default \(now 12\)"):
        diff.require_unchanged()


def test_an_ending_goes_with_its_trunk(study_with):
    study = study_with(settings={"optimizer.schedule": "wsd"}, endings={"nxtuni": ["mskbi"]})
    jobs, runs = finished(study)
    del runs[RUN]
    diff = diff_of(study, jobs, runs)
    diff.require_unchanged()  # its scores are still what they were
    with pytest.raises(UserError, match="then-mskbi-s0/train came from s-nxtuni-s0, which is gone"):
        refuse_conflicts(diff)


def test_a_raised_budget_that_never_trained_is_forgotten(study_with):
    study, longer = study_with(), study_with(1000)
    jobs = {TRAIN: submitted(longer, TRAIN, earlier=submitted(study, TRAIN), cancelled=True, **SLURM)}
    runs = {RUN: run_with(checkpoint(study.cells[0], 10, 10), results=[score()])}
    assert set(table(diff_of(study, jobs, runs)).values()) == {("done", "KEEP")}


def test_a_raised_budget_that_is_still_queued_must_be_cancelled_first(study_with):
    study, longer = study_with(), study_with(1000)
    jobs = {TRAIN: submitted(longer, TRAIN, earlier=submitted(study, TRAIN), queued="PENDING", **SLURM)}
    runs = {RUN: run_with(checkpoint(study.cells[0], 10, 10), results=[score()])}
    assert table(diff_of(study, jobs, runs))[TRAIN] == ("changed", "REFUSE")


@pytest.mark.parametrize("set_aside", [True, False])
@pytest.mark.parametrize(("steps", "action"), [(10, "RESTORE"), (500, "REFUSE"), (1000, "START")])
def test_a_run_goes_back_only_to_a_budget_that_it_has_had(study_with, set_aside, steps, action):
    study, longer = study_with(), study_with(1000)
    cell = study.cells[0]
    jobs = {TRAIN: submitted(longer, TRAIN, earlier=submitted(study, TRAIN), cancelled=True, **SLURM)}
    short, long = checkpoint(cell, 10, 10), checkpoint(cell, 20, 1000)
    kept = (Version(short.record, cell.run.earlier(10)),)
    run = run_with(long, earlier=kept) if set_aside else run_with(short, long)
    diff = diff_of(study_with(steps), jobs, {RUN: run})
    assert table(diff)[TRAIN][1] == action
    if action == "RESTORE":
        assert table(diff)[SCORE][1] == "KEEP"
        with pytest.raises(UserError, match="`ambilm submit` puts that run back"):
            diff.require_unchanged()


@pytest.mark.parametrize(
    ("has_weights", "expected"), [(True, ("outdated", "START")), (False, ("done", "KEEP"))]
)
def test_an_outdated_score_stays_readable_and_is_made_anew_if_it_can_be(
    study_with, monkeypatch, has_weights, expected
):
    monkeypatch.setattr("ambilm.records.result.Result.outdated", "a leak")
    study = study_with()
    run = run_with(checkpoint(study.cells[0], 10, 10), results=[score()])
    if not has_weights:
        run = replace(run, work=replace(run.work, checkpoints=()))
    diff = diff_of(
        study, {name: submitted(study, name, exits=[0], **LOCAL) for name in (TRAIN, SCORE)}, {RUN: run}
    )
    assert table(diff) == {TRAIN: ("done", "KEEP"), SCORE: expected}
    assert "a leak" in diff.jobs[JobId(RUN, "perplexity")].reason
    diff.require_unchanged()
    assert diff.outcomes[RUN].results.keys() == diff.outcomes[RUN].outdated.keys() == {"perplexity"}

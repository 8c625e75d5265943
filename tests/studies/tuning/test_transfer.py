"""A tuned value reaches another size or an ending only by a rule, or by trials there. Nothing trains."""

from dataclasses import replace

import pytest

from ambilm.cli.study_text import describe_plan
from ambilm.errors import UserError
from ambilm.studies.config import TRIAL_SEED
from ambilm.studies.diff import difference
from ambilm.studies.jobs.waves import _further_trials
from ambilm.studies.planning.plan import plan
from tests.studies.samples import make_study, size
from tests.studies.states import diff_of, submitted
from tests.studies.tuning.scores import trial_with, tuned

RATES = {"optimizer.lr": [1e-3, 2e-3, 4e-3]}
MASKS = {"objective.mask_rate": [0.3, 0.4]}
MUP = {"model.mup": {"base_width": 16}}
BOTH = {"search": RATES | MASKS, "by": "infill", "widen": 0}
WSD = {"optimizer.schedule": "wsd"}


def sizes(narrow=None, wide=None):
    return {"s": [size(16), narrow or {}], "wide": [size(64), wide or {}]}


def loss_of(config):
    """The best rate is 4e-3 at a width of 16 and 1e-3 at 64. The best mask rate is 0.4, and then 0.3."""
    rate, mask_rate = (4e-3, 0.4) if config.model.width == 16 else (1e-3, 0.3)
    return abs(config.optimizer.lr - rate) + abs(config.objective.mask_rate - mask_rate)


def settings(diff):
    return {
        cell.name: (cell.config.optimizer.lr, cell.config.objective.mask_rate) for cell in diff.study.cells
    }


def test_without_a_rule_each_size_takes_the_choice_of_its_own_trials(tmp_path):
    study = make_study(tmp_path, sizes=sizes(), objectives="mskbi", tune=BOTH)
    assert settings(tuned(study, loss_of)) == {"s-mskbi-s0": (4e-3, 0.4), "wide-mskbi-s0": (1e-3, 0.3)}
    assert [run.size for run in plan(study).trials] == ["s"] * 6 + ["wide"] * 6


def test_mup_carries_the_rate_and_the_rest_is_tried_at_that_rate(tmp_path):
    study = make_study(tmp_path, sizes=sizes(MUP, MUP), objectives=["nxtuni", "mskbi"], tune=BOTH)
    diff = tuned(study, loss_of)
    assert settings(diff)["wide-mskbi-s0"] == (4e-3, 0.3) and settings(diff)["wide-nxtuni-s0"] == (4e-3, 0)
    assert {cell.name: cell.config.optimizer.lr for cell in diff.study.trials if cell.size == "wide"} == {
        "trial-wide-mskbi-mask_rate0.3": 4e-3,
        "trial-wide-mskbi-mask_rate0.4": 4e-3,
    }
    assert "wide takes optimizer.lr from the trials at tune.size" in describe_plan(plan(study))


@pytest.mark.parametrize(
    ("narrow", "wide", "search", "tried_again"),
    [
        (MUP, MUP, RATES | {"optimizer.weight_decay": [0, 0.1]}, []),
        (MUP, MUP, RATES | {"train.global_batch": [4, 8]}, ["optimizer.lr", "train.global_batch"]),
        (MUP, MUP, RATES | {"optimizer.warmup": [0, 0.1]}, ["optimizer.warmup"]),
        (MUP, MUP, RATES | {"optimizer.name": ["adamw", "muon"]}, ["optimizer.lr", "optimizer.name"]),
        (MUP, MUP | {"optimizer.name": "muon"}, RATES, ["optimizer.lr"]),
        (MUP, {"model.mup": {"base_width": 32}}, RATES, ["optimizer.lr"]),
        (MUP, None, RATES, ["optimizer.lr"]),
        (None, MUP, RATES, ["optimizer.lr"]),
        (None, size(16, layers=3), RATES, ["optimizer.lr"]),
        (None, size(16) | {"train.global_batch": 8}, RATES, ["optimizer.lr"]),
        (None, size(16) | {"train.steps": 20}, RATES, []),
    ],
)
def test_what_no_rule_carries_is_tried_again(tmp_path, narrow, wide, search, tried_again):
    searches = make_study(tmp_path, sizes=sizes(narrow, wide), tune={"search": search}).searches
    assert [
        key for search in searches.values() if search.size == "wide" for key in search.grid
    ] == tried_again


def test_a_sizes_grid_moves_with_its_own_rate_and_batch(tmp_path):
    own = sizes({"optimizer.lr": 0.01}, {"optimizer.lr": 0.001, "train.global_batch": 16})
    search = {"optimizer.lr": [0.01, 0.02], "train.global_batch": [2, 4]}
    assert plan(make_study(tmp_path, sizes=own, tune={"search": search})).tuned == {
        "nxtuni": search,
        "nxtuni at wide": {"optimizer.lr": [0.001, 0.002], "train.global_batch": [8, 16]},
    }


def test_no_trial_runs_at_a_size_from_which_nothing_is_carried(tmp_path):
    planned = plan(
        make_study(tmp_path, sizes={"base": ["125m", "mup"]}, tune={"search": RATES, "size": "125m"})
    )
    assert {run.size for run in planned.trials} == {"base"}
    assert planned.warnings[0].startswith("No rule carries a setting from tune.size, 125m")


def test_one_size_needs_only_the_trials_that_it_takes_from(tmp_path):
    def trials_of_wide(own):
        study = make_study(tmp_path, sizes=own, objectives="mskbi", tune=BOTH)
        return {study.jobs[job].trial_of for job in study.select(["wide"])} - {None}

    assert trials_of_wide(sizes()) == {"mskbi at wide"}
    assert trials_of_wide(sizes(MUP, MUP)) == {"mskbi", "mskbi at wide"}


def test_trials_wait_for_the_choice_that_they_take(tmp_path):
    study = make_study(tmp_path, sizes=sizes(MUP, MUP), objectives="mskbi", tune=BOTH)
    jobs = {"wide-mskbi-s0/train": submitted(study, "wide-mskbi-s0/train", deferred=True)}
    assert {job.trial_of for job in _further_trials(diff_of(study, jobs))} == {"mskbi"}
    done = tuned(study, loss_of)
    first = {name: run for name, run in done.snapshot.runs.items() if name.startswith("trial-s-")}
    after = diff_of(study, jobs, first, choices={"mskbi": done.study.choices["mskbi"]})
    assert {job.trial_of for job in _further_trials(after)} == {"mskbi at wide"}


def test_a_choice_falls_with_the_choice_that_its_trials_took(tmp_path):
    study = make_study(tmp_path, sizes=sizes(MUP, MUP), objectives="mskbi", tune=BOTH)
    snapshot = tuned(study, loss_of).snapshot
    other = snapshot.choices["mskbi"].model_copy(
        update={"values": snapshot.choices["mskbi"].trials[0].values}
    )
    edited = replace(snapshot, choices={**snapshot.choices, "mskbi": other}, runs={})
    assert list(difference(study.spec, edited).study.choices) == ["mskbi"]


def test_an_ending_takes_the_choice_of_the_objective_that_it_turns_to(tmp_path):
    keys = {"objectives": ["nxtuni", "mskbi"], "endings": {"nxtuni": ["mskbi"]}, "set": WSD}
    study = make_study(tmp_path, **keys, tune=BOTH)

    def by_objective(config):
        return loss_of(config) if config.objective.mask_rate else abs(config.optimizer.lr - 2e-3)

    found = settings(tuned(study, by_objective))
    assert found["s-mskbi-s0"] == (4e-3, 0.4) and found["s-nxtuni-then-mskbi-s0"] == (2e-3, 0.4)
    assert list(study.searches) == ["nxtuni", "mskbi"]


def test_any_other_ending_has_trials_of_its_own_unless_it_sets_the_value(tmp_path):
    endings = [
        "hybuni",
        {"m20": {"objective": {"name": "mskbi", "mask_rate": 0.2}}},
        {"half": {"share": 0.5}},
    ]
    diff = tuned(make_study(tmp_path, endings={"nxtuni": endings}, set=WSD, tune=BOTH), loss_of)
    assert list(settings(diff).values()) == [(4e-3, 0), (4e-3, 0.4), (4e-3, 0.2), (4e-3, 0)]
    own = [cell.config for cell in diff.study.trials if cell.trial_of != "nxtuni"]
    assert [(each.objective.name, each.optimizer.lr) for each in own] == [("hybuni", 4e-3)] * 2


def test_a_trial_whose_score_is_outdated_does_not_choose(tmp_path, monkeypatch):
    study = make_study(tmp_path, objectives="mskbi", tune=BOTH)
    runs = {cell.name: trial_with(cell, 1.0) for cell in study.trials}
    assert diff_of(study, runs=runs).tuning.choices
    monkeypatch.setattr("ambilm.records.result.Result.outdated", "a leak")
    assert not diff_of(study, runs=runs).tuning.choices


def test_no_reported_run_has_the_trials_seed(tmp_path):
    study = make_study(tmp_path, sizes=sizes(), seeds={"s": [0, 1]}, tune={"search": RATES})
    assert {cell.config.train.seed for cell in study.trials} == {TRIAL_SEED}
    assert [cell.config.train.seed for cell in study.cells] == [0, 1, 0]
    for seeds in ([TRIAL_SEED], {"s": [0, TRIAL_SEED]}):
        with pytest.raises(UserError, match="is kept for tuning trials"):
            make_study(tmp_path, seeds=seeds)


@pytest.mark.parametrize(("values", "at_edge"), [([0.5, 1.0], []), ([0.1, 0.2], ["optimizer.decay"])])
def test_a_value_at_its_natural_limit_is_at_no_edge(tmp_path, values, at_edge):
    tune = {"search": {"optimizer.decay": values}, "widen": 0}
    study = make_study(tmp_path, set=WSD | {"optimizer.warmup": 0}, tune=tune)
    [choice] = tuned(study, lambda config: 2 - config.optimizer.decay).study.choices.values()
    assert (choice.values, choice.at_edge) == ({"optimizer.decay": values[1]}, at_edge)

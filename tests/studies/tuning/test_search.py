"""Which trials a `tune` section asks for, and what it chooses from given scores. Nothing trains."""

import json
import shutil
from contextlib import nullcontext

import pytest

from ambilm.errors import UserError
from ambilm.studies.config import TRIAL_SEED
from ambilm.studies.diff import Action
from ambilm.studies.jobs.batch import site_for
from ambilm.studies.jobs.checks import checked_batch
from ambilm.studies.jobs.submit import submit
from ambilm.studies.jobs.waves import settle
from ambilm.studies.planning.plan import plan
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import read_difference
from ambilm.studies.tuning.grid import beyond_edges
from tests.studies.samples import make_study, pretend_trained, size
from tests.studies.states import checkpoint, diff_of, run_with

RATES = {"optimizer.lr": [1e-3, 2e-3, 4e-3]}
BOTH = {"search": RATES | {"objective.mask_rate": [0.15, 0.3]}, "by": "infill"}
TUNING = {"method": "finetune", "task": "sst2", "data": "glue"}
PHASES = [{"objective": "nxtuni", "share": 0.5}, {"objective": "mskbi", "share": 0.5}]


def finish(study, loss_at):
    """Leave the folders of trials that have run until none was left, and record their choice."""
    for _ in range(3):
        current = read_difference(study).study
        for cell in (cell for cell in current.trials if not cell.run.exists()):
            pretend_trained(current, cell, steps=cell.config.train.steps)
            cell.run.append_metrics(
                {"step": cell.config.train.steps, "val_loss": loss_at(cell.config.optimizer.lr)}
            )
    return settle(read_difference(study)).study


def after_trials(study, loss_at):
    """The difference once trials have run until none is left. A loss of None is that of one that diverged."""
    runs = {}
    for _ in range(3):
        for cell in diff_of(study, runs=runs).study.trials:
            line = {"step": 10, "val_loss": loss_at(cell.config.optimizer.lr)}
            runs[cell.name] = run_with(checkpoint(cell, 10, 10), recent=[line])
    return settle(diff_of(study, runs=runs), dry_run=True)


def test_each_objective_tries_only_the_keys_that_it_uses_and_leaves_open(tmp_path):
    objectives = {
        **{name: name for name in ("nxtuni", "gpt2", "mskbi")},
        "mask40": {"objective": {"name": "mskbi", "mask_rate": 0.4}},
        "switch": {"objective": {"name": "schedule", "phases": PHASES}},
    }
    study = make_study(tmp_path, objectives=objectives, tune=BOTH | {"share": 0.5})
    planned = plan(study)
    assert {name: len(keys) for name, keys in planned.tuned.items()} == {
        **dict.fromkeys(("nxtuni", "gpt2", "mask40"), 1),
        **dict.fromkeys(("mskbi", "switch"), 2),
    }
    assert [run.steps for run in planned.trials] == [5] * 21 and planned.further_trials == 2 * 7
    assert planned.trials[0].flops == planned.runs[0].flops / 2
    first, second = study.trials[-1].config.objective.phases
    assert (first.objective.mask_rate, second.objective.mask_rate) == (0, 0.3)


def test_a_parameter_without_effect_is_not_searched(tmp_path):
    tune = {"search": {"objective.causal_rate": [0.2, 0.5]}, "by": "perplexity"}
    assert list(make_study(tmp_path, objectives=["nxtuni", "hybuni"], tune=tune).searches) == ["hybuni"]


def test_another_batch_size_keeps_the_tokens(tmp_path):
    trials = plan(make_study(tmp_path, tune={"search": {"train": {"global_batch": [2, 4, 8]}}})).trials
    assert [run.steps for run in trials] == [20, 10, 5] and len({run.tokens for run in trials}) == 1


def test_choosing_and_reporting_read_different_parts(tmp_path):
    evaluations = {"infill": {}, "perplexity": {}, "other": {"method": "perplexity", "data": "wiki.txt"}}
    keys = {
        "objectives": "mskbi",
        "evaluations": evaluations | {"same": {"method": "infill", "data": "./nowhere"}},
    }
    study = make_study(tmp_path, tune=BOTH, **keys)
    assert [entry.config.part for entry in study.evaluations.values()] == ["test", "test", "all", "test"]
    trial = study.trials[0]
    assert study.evaluations_of(trial)["infill"].config.part == trial.config.train.validate_on == "validation"
    assert {entry.config.part for entry in make_study(tmp_path, **keys).evaluations.values()} == {"all"}


def test_fine_tuning_chooses_on_dev_and_reports_its_test_file(tmp_path):
    entry = {"method": "finetune", "task": "sst2", "data": "glue"}
    tune = {"search": RATES, "by": "sst2"}
    study = make_study(tmp_path, tune=tune, evaluations={"sst2": entry | {"test": "test.tsv"}})
    assert study.searches["nxtuni"].by.config.test is None
    with pytest.raises(UserError, match=r"items that 'sst2' reports\. Give that a `test` file"):
        make_study(tmp_path, tune=tune, evaluations={"sst2": entry})


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"search": BOTH["search"]}, "objective.mask_rate changes the task"),
        (BOTH | {"by": "exact"}, "Nor can 'exact'"),
        (BOTH | {"by": "zeroshot"}, "choose on the items that 'zeroshot' reports"),
        (BOTH | {"by": "infil"}, "Did you mean 'infill'"),
        ({"search": {"optimizer.lrr": [1, 2]}}, "Did you mean 'optimizer.lr'"),
        ({"search": {"optimizer.lr": [1e-3, -1]}}, "greater than 0"),
        ({"search": {"optimizer.lr": [1e-3, 0.001]}}, "a value twice"),
        ({"search": {"train.steps": [1, 2]}}, "cannot be searched"),
        ({"search": RATES, "size": "126m"}, "Did you mean '125m'"),
    ],
)
def test_a_search_that_could_not_choose_fairly_is_refused(tmp_path, tune, message):
    evaluations = {"exact": {"method": "perplexity", "kind": "exact"}, "zeroshot": {}}
    with pytest.raises(UserError, match=message):
        make_study(tmp_path, objectives=["nxtuni", "mskbi"], evaluations=evaluations, tune=tune)


@pytest.mark.parametrize(
    ("axis", "best", "further"),
    [
        ([1e-3, 2e-3, 4e-3], 2e-3, None),
        ([1e-3, 3e-3], 3e-3, 9e-3),
        ([0.15, 0.3], 0.15, 0.075),
        ([16, 32], 32, 64),
        ([0, 0.1], 0.1, 0.2),
        ([0, 0.1], 0, None),
        (["adamw", "muon"], "muon", None),
    ],
)
def test_a_grid_widens_as_it_was_spaced(axis, best, further):
    assert beyond_edges({"key": best}, [{"key": each} for each in axis]).get("key") == further


@pytest.mark.parametrize(
    ("optimum", "chosen", "trials", "at_edge"),
    [(2e-3, 2e-3, 3, False), (8e-3, 8e-3, 5, False), (1, 16e-3, 5, True)],
)
def test_an_edge_is_widened_twice_and_then_flagged(tmp_path, optimum, chosen, trials, at_edge):
    study = finish(make_study(tmp_path, tune={"search": RATES}), lambda lr: abs(lr - optimum))
    assert study.cells[0].config.optimizer.lr == chosen and len(study.choices["nxtuni"].trials) == trials
    assert any("at the edge" in warning for warning in plan(study).warnings) == at_edge
    assert study.keys_at_edge(study.cells[0]) == (["optimizer.lr"] if at_edge else [])


def test_a_diverged_trial_loses_and_only_losers_block_their_objective(tmp_path):
    study = make_study(tmp_path, tune={"search": RATES})
    diff = after_trials(study, lambda lr: None if lr > 6e-4 else 1 / lr / 1e3)
    assert diff.study.choices["nxtuni"].values == {"optimizer.lr": 5e-4}
    last = after_trials(study, lambda lr: None).jobs[study.cells[0].training]
    assert last.state == "blocked" and last.reason.startswith("every trial of nxtuni diverged")


def test_later_seeds_equal_sizes_endings_and_budgets_take_the_recorded_choice(tmp_path, corpus):
    keys = {"data": corpus, "tune": {"search": RATES}}
    finish(make_study(tmp_path, **keys, set={"optimizer.schedule": "wsd"}), lambda lr: abs(lr - 2e-3))
    keys |= {"seeds": [1, 0], "sizes": {"s": size(16), "twin": size(16)}, "endings": {"nxtuni": ["mskbi"]}}
    for trial in (tmp_path / "runs").glob("trial-*"):
        trial.rename(tmp_path / trial.name)
    study = make_study(tmp_path, **keys, set={"optimizer.schedule": "wsd", "train.steps": 20})
    assert [cell.config.optimizer.lr for cell in read_difference(study).study.cells] == [2e-3] * 8
    assert [each.run for each in submit(study, dry_run=True)] == [cell.name for cell in study.cells]


def test_a_choice_does_not_outlive_the_settings_that_it_was_made_under(tmp_path, corpus):
    keys = {"data": corpus, "tune": {"search": RATES}}
    study = finish(make_study(tmp_path, **keys), lambda lr: abs(lr - 2e-3))
    with pytest.raises(UserError, match=r"optimizer.clip=1.0 \(now 0.5\).*remove .*trial-s-nxtuni-lr0.004"):
        submit(make_study(tmp_path, **keys, set={"optimizer.clip": 0.5}))
    wider = keys | {"tune": {"search": {"optimizer.lr": [*RATES["optimizer.lr"], 3e-3]}}}
    due = submit(make_study(tmp_path, **wider), dry_run=True, only="tune")
    assert [each.run for each in due] == ["trial-s-nxtuni-lr0.003"]
    pretend_trained(study, study.cells[0])
    with pytest.raises(UserError, match=r"s-nxtuni-s0/train was tuned with tune\.search="):
        submit(make_study(tmp_path, **wider))
    (tmp_path / "runs/choices.json").write_text(json.dumps({"format": 1, "objectives": {"nxtuni": {}}}))
    with pytest.raises(UserError, match=r"choices\.json is damaged"):
        read_difference(make_study(tmp_path, **keys))


@pytest.mark.parametrize(
    ("by", "reported"),
    [
        ({"method": "zeroshot", "tasks": ["piqa"]}, {"method": "zeroshot"}),
        ({"method": "zeroshot", "tasks": ["sciq", "piqa"]}, {"method": "zeroshot", "tasks": ["piqa"]}),
        (TUNING | {"dev": "test.csv"}, TUNING | {"test": "./test.csv"}),
        (TUNING | {"test": "test.csv"}, TUNING),
        (None, {"method": "perplexity", "part": "all"}),
    ],
)
def test_any_overlap_between_choosing_and_reporting_is_refused(tmp_path, by, reported):
    with pytest.raises(UserError, match="would choose on the items that 'mine' reports"):
        make_study(tmp_path, tune={"search": RATES, "by": by}, evaluations={"mine": reported})


def rows(first, last):
    return "sentence\tlabel\n" + "".join(f"text number {i}\t{i % 2}\n" for i in range(first, last))


def pairs(first, last):
    return "sentence1\tsentence2\tscore\n" + "".join(f"a {i}\tb {i}\t{i % 5}\n" for i in range(first, last))


LINES = {"method": "perplexity", "split": "line"}
STS = {"method": "similarity"}


@pytest.mark.parametrize(
    ("by", "reported", "is_refused"),
    [
        (TUNING | {"dev": "copy.tsv"}, TUNING | {"test": "test.tsv"}, True),
        (TUNING, TUNING | {"test": "test.tsv"}, False),
        (STS | {"data": "some.tsv"}, STS | {"data": "all.tsv"}, True),
        (STS | {"data": "some.tsv"}, STS | {"data": "rest.tsv"}, False),
        (LINES | {"data": "a.txt"}, LINES | {"data": "copy.txt"}, True),
        (LINES | {"data": "a.txt"}, LINES | {"data": "a.txt", "split": "paragraph"}, True),
        (LINES | {"data": "a.txt"}, LINES | {"data": "a.txt"}, False),
        (None, {"method": "perplexity", "data": "copy"}, True),
        (None, {"method": "perplexity", "data": "copy", "part": "test"}, False),
    ],
)
def test_the_same_items_under_another_name_are_refused(
    tmp_path, corpus, monkeypatch, by, reported, is_refused
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "copy")
    (tmp_path / "glue").mkdir()
    text = "".join(f"One {i}.\nTwo {i}.\nThree {i}.\n\n" for i in range(20))
    files = {"glue/train.tsv": rows(0, 20), "glue/dev.tsv": rows(20, 40), "test.tsv": rows(40, 60)}
    files |= {"some.tsv": pairs(0, 10), "rest.tsv": pairs(10, 400), "all.tsv": pairs(0, 400)}
    for name, content in (files | {"a.txt": text, "copy.txt": text, "copy.tsv": rows(40, 60)}).items():
        (tmp_path / name).write_text(content)
    study = make_study(tmp_path, corpus, tune={"search": RATES, "by": by}, evaluations={"mine": reported})
    diff = read_difference(study)
    site = site_for(diff.study, None, None, Workloads(study.config, needs_data=True))
    refused = pytest.raises(UserError, match="would choose on the items that 'mine' reports")
    with refused if is_refused else nullcontext():
        checked_batch(diff, site, diff.to(Action.START), dry_run=False)


def test_an_evaluation_along_training_reads_the_test_part_too(tmp_path):
    study = make_study(tmp_path, tune={"search": RATES}, evaluations={"perplexity": {"at": 0.5}})
    assert study.evaluations["perplexity-at-0.5"].config.part == "test"


def test_text_that_cannot_be_divided_is_refused_before_any_trial(tmp_path, corpus):
    (file := tmp_path / "wiki.txt").write_text("One.\nTwo.\n")
    keys = {"tune": {"search": RATES, "by": "perplexity"}, "evaluations": {"perplexity": {"data": str(file)}}}
    with pytest.raises(UserError, match=r"is one document.*set `split`"):
        submit(make_study(tmp_path, corpus, **keys))


def test_a_value_in_an_objectives_own_file_is_not_searched(tmp_path):
    (file := tmp_path / "m40.yaml").write_text("objective: {name: mskbi, mask_rate: 0.4}")
    study = make_study(tmp_path, objectives={"mskbi": "mskbi", "m40": str(file)}, tune=BOTH)
    assert [len(search.grid) for search in study.searches.values()] == [2, 1]


def test_trials_never_stretch_and_a_later_objective_gets_the_same_effort(tmp_path, corpus):
    keys = {"data": corpus, "tune": {"search": RATES, "share": 0.5}}
    finish(make_study(tmp_path, **keys), lambda lr: abs(lr - 2e-3))
    later = make_study(tmp_path, **keys, objectives=["nxtuni", "mskbi"], seeds=7, set={"train.steps": 1000})
    assert {(run.steps, run.seed) for run in plan(later).trials} == {(5, TRIAL_SEED)}
    with pytest.raises(UserError, match=r"train.steps=5 \(now 10\)"):
        submit(make_study(tmp_path, **keys | {"tune": {"search": RATES}}))


def test_matched_trials_do_not_depend_on_the_order_of_the_grid(tmp_path, corpus):
    def steps(rates):
        tune = {"search": {"objective.mask_rate": rates}, "by": "infill"}
        trials = plan(make_study(tmp_path, corpus, objectives="mskbi", match="flops", tune=tune)).trials
        return {run.name: run.steps for run in trials}

    assert (
        steps([0.15, 0.6]) == steps([0.6, 0.15]) and steps([0.6, 0.15])["trial-s-mskbi-mask_rate0.15"] == 10
    )


def test_a_tuned_batch_keeps_the_tokens_of_an_ending_too(tmp_path):
    keys = {"endings": {"nxtuni": {"short": {"train.steps": 6}}}, "set": {"optimizer.schedule": "wsd"}}
    study = finish(make_study(tmp_path, tune={"search": {"train.global_batch": [8]}}, **keys), lambda _: 1)
    assert [cell.config.train.steps for cell in study.cells] == [5, 3]

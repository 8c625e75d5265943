"""Budgets, endings with matched FLOPs, and evaluations along training."""

import shutil

import pytest

import ambilm
from ambilm.errors import UserError
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.studies.planning.resolve import resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.report.along import along_figure
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_inputs
from ambilm.studies.study import read_difference
from tests.studies.samples import make_study, size
from tests.training.runs import tensors, trained

WSD = {"optimizer": {"lr": 1e-2, "schedule": "wsd", "warmup": 0, "decay": 0.4}}
SWITCH = {"name": "schedule", "phases": [{"objective": name, "share": 0.5} for name in ("nxtuni", "mskbi")]}
KEYS = {
    "sizes": {"s": size(16, layers=1)},
    "objectives": ["nxtuni", {"switch": {"objective": SWITCH}}],
    "endings": {"nxtuni": ["mskbi"]},
    "budgets": [2e8, 1e8],
    "set": WSD | {"train": {"global_batch": 4, "precision": "fp32"}},
    "evaluations": {"perplexity": {"kind": "exact", "limit": 6, "at": 0.5}},
}


@pytest.fixture(scope="module")
def study(tmp_path_factory, corpus):
    study = make_study(tmp_path_factory.mktemp("budgets"), corpus, **KEYS)
    ambilm.submit(study, jobs=2)
    assert {each.state for each in ambilm.status(study)} == {"done", "not applicable"}
    return study


def test_every_run_spends_its_budget_and_only_a_steady_objective_shares_its_plateau(study):
    for cell in study.cells:
        assert cell.run.metrics()[-1]["flops"] == pytest.approx(cell.budget, rel=0.05), cell.name
    forks = {run.name: run.first_step for run in ambilm.plan(study).runs if run.first_step}
    assert forks == {
        "s-nxtuni-then-mskbi-1e8-s0": 12,
        "s-nxtuni-2e8-s0": 12,
        "s-nxtuni-then-mskbi-2e8-s0": 24,
    }


def test_a_budget_that_forks_ends_as_if_it_had_trained_alone(study, tmp_path):
    larger = next(cell for cell in study.cells if cell.name == "s-nxtuni-2e8-s0")
    alone, forked = tensors(trained(larger.config, tmp_path)), tensors(larger.run)
    assert all(alone[name].equal(forked[name]) for name in forked)


def test_scores_along_training_are_those_of_their_checkpoints_under_the_phase_then_in_force(study):
    frame = (
        ambilm.results(study)
        .query("metric == 'perplexity' and budget == 2e8")
        .set_index(["objective", "share"])
    )
    assert sorted(frame.index) == [("nxtuni", 0.5), ("nxtuni", 1.0), ("switch", 0.5)]
    checkpoint = checkpoint_path(next(c for c in study.cells if c.name == "s-nxtuni-2e8-s0").run, 20)
    by_hand = ambilm.perplexity(checkpoint, ambilm.PerplexityConfig(limit=6))["metrics"]["perplexity"]
    assert frame.value["nxtuni", 0.5] == by_hand and frame.flops["nxtuni", 0.5] == pytest.approx(
        1e8, rel=0.05
    )
    inputs = read_inputs(read_difference(study))
    found = analyse(inputs.table, {})
    [column] = found.along
    by_flops = along_figure(found, column, inputs.histories).axes[1]
    [switch] = [line for line in by_flops.lines if line.get_linestyle() == ":"]
    assert switch.get_xdata()[0] == pytest.approx(0.77e8, rel=0.1)  # half of its steps, at the costlier rate
    assert "along-perplexity.png" in [file.name for file in ambilm.report(study).files]


def test_more_budgets_and_shares_leave_what_has_run_alone(study, corpus, tmp_path):
    shutil.copytree(study.folder, tmp_path / "runs")
    more = {
        "budgets": [5e7, 1e8, 2e8, 4e8],
        "evaluations": {"perplexity": KEYS["evaluations"]["perplexity"] | {"at": [0.5, 0.9]}},
    }
    grown = make_study(tmp_path, corpus, **KEYS | more)
    assert {each.run.split("-")[-2] for each in ambilm.submit(grown, dry_run=True)} == {"5e7", "4e8"}
    details = {(each.run, each.task): each.detail for each in ambilm.status(grown)}
    assert details["s-nxtuni-1e8-s0", "perplexity-at-0.9"] == "The run did not keep that checkpoint."
    for budgets in ([5e7, 1e8, 1.5e8, 2e8], [2e8]):
        changed = make_study(tmp_path, corpus, **KEYS | {"budgets": budgets})
        now, before = (list(ambilm.results(each).query("budget == 2e8").value) for each in (changed, study))
        assert now == before
        assert "2e8" not in {each.run.split("-")[-2] for each in ambilm.submit(changed, dry_run=True)}
    for file in (tmp_path / "runs/s-nxtuni-2e8-s0").rglob("optimizer-*"):
        file.unlink()
    larger = make_study(tmp_path, corpus, **KEYS | {"budgets": [1e8, 2e8, 4e8], "endings": {}})
    assert read_difference(larger).study.cells[2].trunk.name == "s-nxtuni-1e8-s0" and ambilm.submit(
        larger, dry_run=True
    )


def test_a_short_ending_forks_from_the_budget_that_trained_its_step(tmp_path, corpus):
    study = make_study(tmp_path, corpus, **KEYS | {"endings": {"nxtuni": {"short": {"share": 0.4}}}})
    runs = resolve(study, study.cells, None, Workloads(study.config, needs_data=True))
    ending = runs["s-nxtuni-then-short-2e8-s0"]
    assert ending.config.fork_from.endswith("s-nxtuni-1e8-s0/checkpoints/step-000000010")
    assert 10 in runs["s-nxtuni-1e8-s0"].config.checkpoint.milestones


def test_a_study_with_a_matched_ending_and_early_scores_trains_longer(tmp_path, corpus):
    keys = {"endings": KEYS["endings"], "sizes": KEYS["sizes"], "match": "flops"}
    keys["evaluations"] = {"perplexity": {"kind": "exact", "limit": 2, "at": 0.25}}
    for steps in (20, 33):
        study = make_study(tmp_path, corpus, **keys, set=WSD | {"train.steps": steps})
        started = ambilm.submit(study, jobs=2)
        assert {each.state for each in ambilm.status(study)} == {"done", "not applicable"}
    assert [each.task for each in started] == ["train", "train", "perplexity"]


@pytest.mark.parametrize("match", ["tokens", "flops"])
def test_an_ending_takes_a_share_of_the_budget(tmp_path, corpus, match):
    endings = {"nxtuni": [{"half": {"share": 0.5}}, {"masked-half": ["mskbi", {"share": 0.5}]}]}
    study = make_study(tmp_path, corpus, endings=endings, match=match, set=WSD | {"train.steps": 1000})
    trunk, half, masked = ambilm.plan(study).runs
    assert (half.first_step, half.steps, masked.first_step) == (300, 500, 300)
    if match == "flops":
        assert masked.flops == pytest.approx(0.2 * trunk.flops, rel=0.005)
    else:
        assert masked.steps == 500


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budgets": [1e9]}, "train.steps comes from the study's `budgets`"),
        ({"endings": {"nxtuni": [{"a": {"share": 0}}]}}, "share is a part of the trunk's budget"),
        ({"endings": {"nxtuni": [{"a": {"share": 0.5, "train.steps": 4}}]}}, "both give the budget"),
        ({"evaluations": {"infill": {"at": [50]}}}, "`at` takes shares of the budget"),
        ({"predict": {"parameters": 1, "tokens": 1, "flops": 1}}, "one or two of"),
    ],
)
def test_a_budget_that_is_given_twice_or_wrongly_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        make_study(tmp_path, **keys)


def test_an_evaluation_can_be_made_at_some_sizes_only(tmp_path):
    keys = {"sizes": {"s": size(16), "m": size(32)}}
    planned = ambilm.plan(make_study(tmp_path, **keys, evaluations={"perplexity": {"sizes": "m"}}))
    assert [run.evaluations for run in planned.runs] == [[], ["perplexity"]]
    with pytest.raises(UserError, match="names the size 'l'"):
        make_study(tmp_path, **keys, evaluations={"perplexity": {"sizes": ["l"]}})

"""What a verdict must have earned, on run folders in which one objective is far ahead."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

import ambilm
from ambilm.evaluation.results import Metric, identified
from ambilm.records.corrections import Correction
from ambilm.records.provenance import Provenance
from ambilm.runs.checkpoints import RECORD, checkpoint_path
from ambilm.runs.mlflow_store import connect
from ambilm.runs.stuck import is_stuck
from ambilm.studies.design import priced_obstacle
from ambilm.studies.jobs.tracking import tracking_uri
from ambilm.studies.report.along import along_figure
from ambilm.studies.report.answers import answers
from ambilm.studies.report.figures import overview_figure
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_inputs, read_scores
from ambilm.studies.report.means import SeedMean, with_interval
from ambilm.studies.report.mlflow_curves import _curve_runs
from ambilm.studies.study import read_difference
from tests.corpora import write_jsonl
from tests.records.samples import result_of
from tests.studies.report.simulation import run_of, table_of
from tests.studies.report.test_answers import DIFFICULTY, ITEMS, noise
from tests.studies.report.test_mlflow import drawn
from tests.studies.report.test_report import rows
from tests.studies.samples import command, make_study, pretend_submitted, pretend_trained

ACCURACY = {"hybuni": 0.6, "nxtuni": 0.5, "nxtpre": 0.4}


def trained(folder, objectives=("hybuni", "nxtuni"), stuck=(), **keys):
    keys = {"seeds": [0, 1, 2], "evaluations": ["zeroshot"]} | keys
    study = make_study(folder, objectives=list(objectives), **keys)
    for cell in study.cells:
        pretend_trained(study, cell)
        mark = {"steps_at_unigram_loss": 50} if cell.name in stuck else {}
        line = {"loss": 3.0, "time": 1.0} | mark
        lines = [line | {"step": step, "tokens": 100 * step, "flops": 10**8 * step} for step in (5, 10)]
        cell.run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    for control in study.controls if "zeroshot" in study.evaluations else ():
        pretend_trained(study, control, steps=1)
        score(study, control, 0.25, step=1)
    return study


def score(study, cell, accuracy=None, label="zeroshot", step=10, baseline=(0.25, "chance"), **fields):
    hits = DIFFICULTY + noise(cell, 0.05, ITEMS) < (accuracy or ACCURACY[cell.objective])
    metric = Metric.mean(hits, higher_is_better=True, baseline=baseline[0], baseline_name=baseline[1])
    fields.setdefault("provenance", Provenance(cell.name, {}, None, None))
    fields["evaluation"] = study.evaluations[label].config.registered_name()
    pretend_submitted(study, cell, label)
    cell.run.record_evaluation(
        result_of(label, step, {"acc": identified(metric, np.arange(ITEMS))}, **fields)
    )


def outcome(study):
    """The winner of the first ranking, and its sentences."""
    found = analyse(read_scores(study), {})
    return found.by_scale[0].winner, next(iter(answers(found).values()))


def test_a_stuck_run_is_named_and_bars_the_verdict_in_every_output(tmp_path):
    study = trained(tmp_path, ACCURACY, stuck=["s-nxtpre-s1"], set={"tracking.enabled": True})
    for cell in study.cells:
        score(study, cell)
    said = command("report", tmp_path / "study.yaml", "--json")
    report = json.loads(said.stdout)
    [answer] = report["answers"].values()
    assert answer.startswith("hybuni leads with 0.") and "but that is no verdict" in answer
    assert "s-nxtpre-s1 ended stuck at the unigram loss" in answer and "That takes 1 more run" in answer
    assert answer.endswith("hybuni does beat nxtuni.") and "s-nxtpre-s1" in said.stderr

    folder = study.folder / "report"
    verdicts = list(csv.DictReader((folder / "verdicts.csv").read_text().splitlines()))
    assert [(each["verdict"], "stuck" in each["reason"], each["winner"]) for each in verdicts] == [
        ("a", False, ""),
        ("undecided", True, ""),
        ("undecided", True, ""),
    ]
    page, latex = (folder / "index.html").read_text(), (folder / "table.tex").read_text()
    assert answer in page and "<b>" not in page and answer in latex and r"\textbf" not in latex
    for text in (page, latex, (folder / "table.csv").read_text()):
        assert "(1 of 3 stuck at the unigram loss)" in text
    assert list(ambilm.results(study).query("stuck").run) == ["s-nxtpre-s1"]

    def in_mlflow():
        tags = connect(tracking_uri(study)).get_run(ambilm.sync(study)).data.tags
        return {name: text for name, text in tags.items() if name.startswith("verdict/")}

    assert in_mlflow() == {"verdict/zeroshot-acc": answer}
    score(study, study.cells[0], 0.3)
    assert in_mlflow() == {}


def test_compare_gives_no_verdict_beside_a_stuck_run(tmp_path):
    study = trained(tmp_path, ACCURACY, stuck=["s-nxtpre-s0"], seeds=[0])
    for cell in study.cells:
        score(study, cell)
    best, learnt, stuck = (cell.run.path for cell in study.cells)
    assert [entry["verdict"] for entry in ambilm.compare(best, learnt)] == ["a"]
    [entry] = ambilm.compare(best, stuck)
    assert entry["verdict"] == "undecided" and entry["reason"].startswith("B was stuck at the unigram loss")


def test_a_lone_objectives_stuck_run_is_named_too(tmp_path):
    study = trained(tmp_path, ["nxtuni"], stuck=["s-nxtuni-s0"], seeds=[0])
    score(study, study.cells[0])
    assert "s-nxtuni-s0 ended stuck at the unigram loss" in outcome(study)[1]


@pytest.mark.parametrize(
    ("later_loss", "last_step", "stuck"), [(6.0, 300, True), (5.0, 300, False), (6.0, 900, False)]
)
def test_a_run_is_still_stuck_after_a_resume_unless_its_loss_fell(later_loss, last_step, stuck):
    marked = [{"step": step, "loss": 6.0, "steps_at_unigram_loss": step} for step in (100, 200)]
    lines = [*marked, {"step": last_step, "loss": later_loss}][::-1]
    assert is_stuck(lines, last_step) == stuck and is_stuck(lines, 200)


@pytest.mark.parametrize(
    ("seeds", "weights", "reason"),
    [
        ([0, 1], None, None),
        ([0], None, "With one seed at s, the luck between seeds is not measured. Give s a second seed."),
        ([0, 1], "the same", "Seeds of hybuni gave the same model"),
    ],
)
def test_a_verdict_needs_seeds_that_differ(tmp_path, seeds, weights, reason):
    study = trained(tmp_path, seeds=seeds)
    for cell in study.cells:
        score(study, cell, provenance=Provenance(weights or cell.name, {}, None, None))
    winner, answer = outcome(study)
    assert winner == (None if reason else "hybuni") and (reason or "hybuni wins") in answer


def test_an_outdated_score_is_shown_and_marked_and_decides_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("ambilm.records.corrections.CORRECTIONS", [Correction("a leak", lambda result: True)])
    study = trained(tmp_path)
    for cell in study.cells:
        score(study, cell, scorer_revision=int(cell.objective == "nxtuni"))
    report = ambilm.report(study)
    assert "s-hybuni-s0 is outdated, as it was made with a leak" in report.answers["zeroshot: acc"]
    assert [(cell.best, cell.note) for *_, (cell,) in report.table.rows] == [
        (False, "outdated"),
        (False, ""),
        (False, "control for hybuni"),
        (False, "control for nxtuni"),
    ]
    assert [row["outdated"] for row in rows(report, "scores.csv")] == ["True"] * 3 + ["False"] * 3


def test_a_result_without_provenance_shares_no_verdict_with_one_that_has_it(tmp_path):
    study = trained(tmp_path)
    for cell in study.cells:
        revision = study.evaluations["zeroshot"].config.method_revision if cell.seed else None
        score(study, cell, provenance=Provenance(cell.name, {}, None, revision))
    winner, answer = outcome(study)
    assert winner is None and "s-hybuni-s0 is from a release that did not record" in answer


def test_a_model_that_was_told_the_length_meets_only_others_that_were(tmp_path):
    study = trained(tmp_path, ACCURACY)
    for cell in study.cells:
        score(study, cell, told=("length",) if cell.objective == "hybuni" else ())
    found = analyse(read_scores(study), {})
    assert [list(ranking.differences) for ranking in found.by_scale] == [[("nxtuni", "nxtpre")], []]
    said = answers(found)
    assert said["zeroshot: acc, told the answer's length"].startswith("Only hybuni has this score")
    assert said["zeroshot: acc"].endswith("This leaves out hybuni, which was told the answer's length.")


@pytest.mark.parametrize(
    ("fields", "winner"),
    [
        ({"baseline": (0.5, "chance")}, "hybuni"),
        ({"baseline": (0.5, "unigram")}, None),
        ({"baseline": (0.5, "majority")}, None),
        ({"kind": "finetuned", "details": {"at_edge": {}}}, "hybuni"),
        ({"kind": "finetuned", "details": {"at_edge": {"causal": "highest"}}}, None),
    ],
)
def test_a_side_that_never_had_its_chance_does_not_lose(tmp_path, fields, winner):
    study = trained(tmp_path)
    for cell in study.cells:
        score(study, cell, **fields)
    assert outcome(study)[0] == winner


@pytest.mark.parametrize(
    ("objective", "key", "winner"),
    [
        ("nxtuni", "optimizer.lr", None),
        ("hybuni", "optimizer.lr", "hybuni"),
        ("nxtuni", "train.global_batch", "hybuni"),
    ],
)
def test_a_side_whose_tuning_stopped_at_an_edge_does_not_lose(tmp_path, monkeypatch, objective, key, winner):
    study = trained(tmp_path)
    for cell in study.cells:
        score(study, cell)
    monkeypatch.setattr(type(study), "keys_at_edge", lambda _, cell: [key] * (cell.objective == objective))
    assert outcome(study)[0] == winner


def test_what_the_design_rules_out_is_no_verdict(tmp_path):
    study = trained(tmp_path)
    for cell in study.cells:
        score(study, cell)
    table = read_scores(study)
    (tmp_path / "other").mkdir()
    [one_seed] = read_scores(trained(tmp_path / "other", seeds=[3])).design_obstacles(
        *(r.side for r in table.runs[::3])
    )
    untuned = replace(one_seed, cause="tuning", reason="hybuni is tuned and nxtuni is not.")
    found = analyse(replace(table, design_obstacles=lambda first, second: [untuned]), {})
    assert found.by_scale[0].winner is None and str(untuned) in answers(found)["zeroshot: acc"]


def test_a_winner_must_beat_the_untrained_control_which_is_shown_beside_it(tmp_path):
    evaluations = {"similarity": {"data": str(write_jsonl(tmp_path / "pairs.jsonl", ["unread"]))}}
    study = trained(tmp_path, ["nxtuni", "nxtpre"], evaluations=evaluations, set={"tracking.enabled": True})
    for cell in study.cells:
        score(study, cell, label="similarity")
    winner, answer = outcome(study)
    assert winner is None and "The control of nxtuni has no score" in answer

    for control in study.controls:
        pretend_trained(study, control, steps=1)
    for accuracy, expected in ((0.3, "nxtuni"), (0.55, None)):
        for control in study.controls:
            score(study, control, accuracy, label="similarity", step=1)
        assert outcome(study)[0] == expected
    report = ambilm.report(study)
    assert "not clearly better than the control (untrained" in report.answers["similarity: acc"]
    notes = {objective: cell for _, objective, (cell,) in report.table.rows}
    label, shown = list(notes.items())[2]
    assert notes["nxtuni"].note == "not above the control" and label.startswith("untrained")
    assert shown.mean == pytest.approx(0.55, abs=0.01) == float(rows(report, "scores.csv")[0]["control"])
    assert label in report.page.with_name("table.tex").read_text()
    [panel] = overview_figure(analyse(read_scores(study), {})).axes
    assert panel.get_yticklabels()[2].get_text() == label
    assert [value for _, value in drawn(study)[label, "parameters/similarity acc"]] == [shown.mean]


@pytest.mark.parametrize(
    ("halfway", "change"),
    [
        (0.45, None),
        (0.39, None),
        (0.3, "hybuni has lost"),
        (0.55, "hybuni was not yet ahead of nxtuni at 50% of training"),
    ],
)
def test_a_ranking_that_is_still_changing_is_no_verdict(tmp_path, halfway, change):
    study = trained(tmp_path, evaluations={"zeroshot": {"at": [0.5]}})
    [earlier] = [label for label, entry in study.evaluations.items() if entry.share < 1]
    for cell in study.cells:
        score(study, cell)
        score(study, cell, 0.5 if cell.objective == "hybuni" else halfway, label=earlier, step=5)
    winner, answer = outcome(study)
    assert winner == (None if change else "hybuni") and "nothing checked" not in answer
    assert (f"The ranking is still changing: {change}" if change else "hybuni wins") in answer
    if halfway != 0.55:
        return

    lines = [line for line in rows(ambilm.report(study), "along.csv") if line["objective"] == "nxtuni"]
    assert [(line["tokens"], line["leader"]) for line in lines] == [("500", "hybuni"), ("1000", "hybuni")]
    for line, mean, lead in zip(lines, (0.55, 0.5), (-0.05, 0.1), strict=True):
        assert float(line["low"]) < mean < float(line["high"])
        assert float(line["lead_low"]) < lead < float(line["lead_high"]) < lead + 0.03
    inputs = read_inputs(read_difference(study))
    found = analyse(inputs.table, {})
    [bars] = along_figure(found, found.along[0], inputs.histories).axes[2].containers
    assert bars.lines[0].get_xydata().tolist() == [
        [int(line["tokens"]), float(line["lead"])] for line in lines
    ]


@pytest.mark.parametrize("kept", [True, False])
def test_a_win_waits_for_the_scores_along_training_that_can_still_come(tmp_path, kept):
    study = trained(tmp_path, evaluations={"zeroshot": {"at": [0.5]}})
    for cell in study.cells:
        score(study, cell)
        if kept:
            record = json.loads((checkpoint_path(cell.run, 10) / RECORD).read_text())
            checkpoint_path(cell.run, 5).mkdir()
            (checkpoint_path(cell.run, 5) / RECORD).write_text(json.dumps(record | {"step": 5}))
    winner, answer = outcome(study)
    if kept:
        assert winner is None and "hybuni has no score at 50% of training in 3 of 3 seeds" in answer
    else:
        assert winner == "hybuni" and "nothing checked whether the ranking has settled" in answer


def losses(rng, level, repeats=1):
    """One run on 500 items, with a luck of 0.01 and a noise of 0.05 on each item."""
    totals = level + rng.normal(0, 0.01) + rng.normal(0, 0.05, (repeats, 500))
    metric = Metric.mean(totals.mean(0), higher_is_better=False)
    metric = identified(metric, np.arange(500))
    return replace(metric, item_scores=replace(metric.item_scores, totals=totals))


def table_at(levels, stuck=()):
    rng = np.random.default_rng(0)
    return table_of({(run, "e"): losses(rng, level) for run, level in levels.items()}, stuck)


@pytest.mark.parametrize(("repeats", "paired"), [(1, True), (5, True), (1, False)])
def test_seeds_that_equal_their_control_seldom_beat_it(repeats, paired):
    rng = np.random.default_rng(0)

    def beats(gap):
        metrics = {(run_of("o", seed), "e"): losses(rng, 3 - gap, repeats) for seed in range(3)}
        control = losses(rng, 3, repeats)
        metrics[run_of("control", 0), "e"] = (
            control if paired else Metric(control.value, higher_is_better=False)
        )
        *seeds, of_control = table_of(metrics).scores
        return not with_interval(SeedMean(seeds, control=SeedMean([of_control]))).at_baseline

    assert np.mean([beats(0) for _ in range(200)]) <= 0.025 + 2 * (0.025 * 0.975 / 200) ** 0.5
    assert np.mean([beats(0.2) for _ in range(20)]) >= 0.9


@pytest.mark.parametrize(("stuck", "winner"), [("a", "a"), ("b", None)])
def test_a_stuck_size_bars_the_verdict_at_a_budget_only_if_it_is_the_losers(stuck, winner):
    places = {("a", "s"): 2.0, ("a", "m"): 2.5, ("b", "s"): 3.0, ("b", "m"): 3.5}
    levels = {run_of(o, seed, size, 1e9): level for (o, size), level in places.items() for seed in range(3)}
    found = analyse(table_at(levels, [run_of(stuck, 0, "m", 1e9)]), {})
    assert found.by_budget[0].winner == winner
    assert ("stuck" in answers(found)["e: score"]) == (winner is None)


def test_a_ranking_that_the_design_bars_costs_the_others_no_power():
    levels = {run_of(o, seed): level for o, level in (("a", 2.9), ("b", 3.0)) for seed in range(3)}
    [alone] = analyse(table_at(levels), {}).by_scale
    table = table_at(levels | {run_of("a", 0, "m"): 2.0, run_of("b", 0, "m"): 2.5})
    one_seed = priced_obstacle("seeds", "One seed.", "Add one.", [], {})
    table = replace(table, design_obstacles=lambda first, second: [one_seed] * (first.size == "m"))
    small, large = analyse(table, {}).by_scale
    assert (small.among, small.differences, small.winner) == (1, alone.differences, "a")
    assert large.winner is None and large.differences


def test_mlflow_has_no_point_for_seeds_with_different_recipes():
    def old(run):
        return replace(run, earlier_rules=True, superseded=True)

    runs = [old(run_of("mixed", 0)), run_of("mixed", 1), old(run_of("old", 0)), run_of("new", 0)]
    assert [curve.name for curve in _curve_runs(table_at(dict.fromkeys(runs, 3.0)))] == ["old", "new"]

"""Verdicts, baselines and laws, on run folders whose item scores are drawn around known values."""

import csv
import math
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest

import ambilm
from ambilm.evaluation.item_ids import content_ids
from ambilm.records.result import ITEMS_KEY
from ambilm.stats.items import ItemScores
from ambilm.studies.report.figures import scaling_figure
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_scores
from tests.records.samples import pack, store
from tests.studies.report.test_report import parameters
from tests.studies.samples import make_study, pretend_submitted, pretend_trained, size

ITEMS = 2000
DIFFICULTY = np.random.default_rng(0).permutation((np.arange(ITEMS) + 0.5) / ITEMS)


def record(study, cell, label, metric, totals, *, kind="exact", baseline=None, ids=range(ITEMS), step=10):
    perplexity = metric == "perplexity"
    items = replace(ItemScores.of(totals), ids=content_ids(ids), exponential=perplexity)
    result = {
        "evaluation": label,
        "kind": kind,
        "metrics": {metric: float(items.values[0])},
        ITEMS_KEY: pack({metric: items}),
    }
    result |= {"higher_is_better": {metric: not perplexity}, "log_scale": [metric] * perplexity}
    result |= {"baselines": {metric: {"value": baseline, "name": "chance"}}} if baseline else {}
    pretend_submitted(study, cell, label)
    store(cell.run, label, step, result)


def noise(cell, scale, size=None):
    return np.random.default_rng(zlib.crc32(cell.name.encode())).normal(0, scale, size)


def quiz(folder, accuracies, seeds=(0, 1, 2), unrun=(), **more):
    study = make_study(folder, objectives=list(accuracies), seeds=list(seeds), evaluations=["zeroshot"])
    for cell in (cell for cell in study.cells if cell.name not in unrun):
        pretend_trained(study, cell)
        hits = DIFFICULTY + noise(cell, 0.05, ITEMS) < accuracies[cell.objective]
        record(study, cell, "zeroshot", "acc", hits, baseline=0.25, **more.get(cell.objective, {}))
    for control in study.controls:
        pretend_trained(study, control, steps=1)
        guesses = DIFFICULTY < 0.25
        record(
            study,
            control,
            "zeroshot",
            "acc",
            guesses,
            baseline=0.25,
            step=1,
            **more.get(control.objective, {}),
        )
    return ambilm.report(study)


def test_a_clear_winner_is_named_with_its_lead_and_alone_is_bold(tmp_path):
    report = quiz(tmp_path, {"nxtuni": 0.5, "hybpre": 0.6, "hybuni": 0.25})
    answer = report.answers["zeroshot: acc"]
    assert answer.startswith("hybpre wins with 0.") and " over nxtuni (95% interval 0.08" in answer
    assert answer.endswith("hybuni is not clearly better than the chance baseline, 0.25.")
    assert [(cell.best, cell.note) for *_, (cell,) in report.table.rows] == [
        (False, ""),
        (True, ""),
        (False, "at baseline"),
        *((False, f"control for {name}") for name in ("nxtuni", "hybpre", "hybuni")),
    ]
    assert report.verdicts[0]["difference"] == pytest.approx(0.1, abs=0.01)
    header, *lines, baseline = csv.reader(report.page.with_name("table.csv").read_text().splitlines())
    assert [header, *lines] == report.table.texts() and baseline == ["", "baseline", "0.250 (chance)"]
    page, latex = report.page.read_text(), report.page.with_name("table.tex").read_text()
    assert page.index("hybpre wins") < page.index("<table") and "ranks these runs" not in page
    assert latex.count(r"\textbf") == 1 and r"\caption{" in latex and r"baseline & 0.250 (chance)" in latex


def test_equal_objectives_cannot_be_told_apart_and_nothing_is_bold(tmp_path):
    report = quiz(tmp_path, {"nxtuni": 0.5, "nxtpre": 0.5, "hybuni": 0.4})
    answer = report.answers["zeroshot: acc"]
    assert answer.startswith("It cannot be told whether") and "would have been detected" in answer
    assert "seeds of the two would show it. That takes" in answer or "it takes more items" in answer
    assert answer.endswith("does beat hybuni.") and not any(cell.best for *_, (cell,) in report.table.rows)


def test_nothing_at_the_baseline_wins_even_against_a_worse_one(tmp_path):
    report = quiz(tmp_path, {"nxtuni": 0.25, "nxtpre": 0.1}, seeds=[0])
    assert report.answers["zeroshot: acc"].startswith("Nothing wins.")
    assert report.verdicts[0]["verdict"] == "undecided" and "ranks these runs" in report.page.read_text()
    assert report.table.legend.endswith("± is half of the 95% interval over items.")


def test_results_on_other_items_get_no_verdict(tmp_path):
    report = quiz(tmp_path, {"nxtuni": 0.5, "nxtpre": 0.4}, nxtpre={"ids": range(1, ITEMS + 1)})
    assert (
        "no verdict: they are on different items" in report.answers["zeroshot: acc"] and not report.verdicts
    )


def law(size, tokens):
    return 1.5 + 60 / size**0.35 + 40 / tokens**0.3


def isoflop_study(folder, objectives, **keys):
    """Each objective gets as much from its tokens as nxtuni would from `objectives[name]` times as many."""
    sizes = {f"w{width}": size(width) for width in (16, 32, 64, 128, 256)}
    keys |= {
        "sizes": sizes,
        "objectives": list(objectives),
        "seeds": [0, 1, 2],
        "budgets": [25e9, 1e11, 4e11, 16e11],
    }
    settings = {"train": {"global_batch": 4}} | keys.pop("set", {})
    study = make_study(folder, **keys, evaluations=["perplexity"], set=settings)
    for cell in study.cells:
        tokens = round(cell.budget / 6 / parameters(cell))
        pretend_trained(study, cell, tokens=tokens, flops=round(cell.budget))
        shutil.rmtree(study.files(cell.training).record.parent)
        loss = law(parameters(cell), objectives[cell.objective] * tokens) * (1 + noise(cell, 0.0005))
        record(study, cell, "perplexity", "perplexity", loss + DIFFICULTY - 0.5, baseline=600)
    return study


def test_isoflop_runs_give_the_law_its_optima_a_prediction_and_the_multiplier(tmp_path):
    study = isoflop_study(tmp_path, {"nxtuni": 1, "nxtpre": 0.5}, predict={"parameters": 1e7, "tokens": 1e8})
    found = analyse(read_scores(study), {"parameters": 1e7, "tokens": 1e8})
    [laws] = found.laws
    fitted, best = laws.laws["nxtuni"], laws.optima["nxtuni"][4e11]
    assert (fitted.E.value, fitted.alpha.value, fitted.beta.value) == pytest.approx(
        (1.5, 0.35, 0.3), rel=0.03
    )
    grid = np.geomspace(1e4, 2e6, 500)
    assert best.parameters.value == pytest.approx(grid[law(grid, 4e11 / 6 / grid).argmin()], rel=0.05)
    assert laws.predictions["nxtuni"].loss.value == pytest.approx(law(1e7, 1e8), rel=0.01)
    assert laws.comparisons["nxtuni", "nxtpre"].multiplier.value == pytest.approx(2, rel=0.05)
    by_size, *_, by_flops = scaling_figure(found, laws).axes
    assert (len(by_size.containers), len(by_flops.containers)) == (
        2 * 4,
        2,
    )  # a curve a budget; the best sizes

    frame = ambilm.results(study)
    assert (
        len(frame) == 120 and set(frame.baseline) == {600} and set(frame.budget) == {25e9, 1e11, 4e11, 16e11}
    )
    assert math.log(frame.value[0]) == pytest.approx(law(frame.parameters[0], frame.tokens[0]), rel=0.005)
    report = ambilm.report(study)
    assert (
        float(next(csv.DictReader(report.page.with_name("laws.csv").open()))["alpha"]) == fitted.alpha.value
    )
    predicted = f"<td>10M</td><td>100M</td><td>{math.exp(laws.predictions['nxtuni'].loss.value):#.4g} ["
    assert predicted in report.page.read_text() and "So nxtuni needs fewer." in report.page.read_text()
    assert report.answers["perplexity"].startswith("At 1.6e12 FLOPs, nxtuni wins")


def test_nothing_wins_while_an_objective_lacks_a_seed(tmp_path):
    report = quiz(tmp_path, {"nxtuni": 0.5, "nxtpre": 0.4}, unrun=["s-nxtpre-s2"])
    answer = report.answers["zeroshot: acc"]
    assert answer.startswith("nxtuni leads so far") and answer.endswith(
        "nxtpre has no score in 1 of 3 seeds."
    )
    assert not any(cell.best for *_, (cell,) in report.table.rows)


def perplexities(folder, value_of, **keys):
    study = make_study(folder, **keys, evaluations=["perplexity"])
    for cell in study.cells:
        pretend_trained(study, cell)
        shutil.rmtree(study.files(cell.training).record.parent)
        losses = math.log(value_of(cell)) + DIFFICULTY - 0.5 + noise(cell, 0.1, ITEMS)
        record(study, cell, "perplexity", "perplexity", losses, baseline=400)
    return ambilm.report(study)


def test_runs_at_the_baseline_are_not_fitted(tmp_path):
    sizes = {f"w{width}": size(width) for width in (16, 32, 64)}
    keys = {"sizes": sizes, "objectives": ["nxtuni", "nxtpre"], "seeds": [0, 1]}

    def perplexity(cell):
        return math.exp(law(parameters(cell), 1e6)) * (1 if cell.objective == "nxtuni" else 100)

    fitted, refused = perplexities(tmp_path, perplexity, **keys).laws
    assert (fitted["objective"], fitted["runs"], fitted["refusal"]) == ("nxtuni", 6, None)
    assert refused["alpha"] is None and "6 runs not clear of the baseline" in refused["refusal"]


def test_at_a_budget_each_objective_has_its_own_best_size(tmp_path):
    table = {"nxtuni": {"s": 130, "m": 100}, "nxtpre": {"s": 100, "m": 125}}
    keys = {"sizes": {"s": size(16), "m": size(32)}, "budgets": [1e11], "set": {"train": {"global_batch": 4}}}
    report = perplexities(
        tmp_path, lambda cell: table[cell.objective][cell.size], objectives=list(table), **keys
    )
    answer = report.answers["perplexity"]
    assert answer.startswith("It cannot be told") and "nxtuni at m" in answer and "nxtpre at s" in answer


def test_a_shorter_ending_is_not_compared_and_two_unlike_seeds_are_not_at_the_baseline(tmp_path):
    keys = {
        "endings": {"nxtuni": {"half": {"share": 0.5}}},
        "seeds": [0, 1],
        "set": {"optimizer.schedule": "wsd"},
    }
    report = perplexities(tmp_path, lambda cell: 100 + 50 * cell.seed, **keys)
    assert not report.verdicts and [cell.note for *_, (cell,) in report.table.rows] == ["", "own budget"]


def test_a_mean_is_held_to_a_baseline_that_only_a_later_seed_has_stored(tmp_path):
    study = make_study(tmp_path, objectives=["nxtuni"], seeds=[0, 1], evaluations=["zeroshot"])
    for cell in study.cells:
        pretend_trained(study, cell)
        record(study, cell, "zeroshot", "acc", DIFFICULTY < 0.2, baseline=0.25 if cell.seed else None)
    [(*_, (cell,))] = ambilm.report(study).table.rows
    assert cell.note == "at baseline"

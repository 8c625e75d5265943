"""The page, the terminal, MLflow, the CSV files, `results()` and `ambilm fit` all give the same numbers."""

import json
import math
import re

import numpy as np
import pytest

import ambilm
from ambilm.runs.mlflow_store import connect
from ambilm.studies.jobs.tracking import tracking_uri
from ambilm.studies.report.figures import scaling_figure
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_scores
from tests.records.samples import store
from tests.studies.report.test_answers import DIFFICULTY, law, noise, record
from tests.studies.report.test_mlflow import drawn
from tests.studies.report.test_report import parameters, rows
from tests.studies.samples import make_study, pretend_trained, size

FLOPS = {"nxtuni": 6, "nxtpre": 7}
TOKENS = 10**6


def finished_study(folder, objectives=tuple(FLOPS)):
    sizes = {f"w{width}": size(width) for width in (16, 32, 64, 128)}
    keys = {"sizes": sizes, "objectives": list(objectives), "seeds": [0, 1], "evaluations": ["perplexity"]}
    study = make_study(folder, **keys, set={"tracking.enabled": True})
    for cell in study.cells:
        pretend_trained(study, cell, tokens=TOKENS, flops=FLOPS[cell.objective] * parameters(cell) * TOKENS)
        line = {"step": 10, "tokens": TOKENS, "loss": 3.0, "time": 1.0}
        cell.run.metrics_file.write_text(json.dumps(line) + "\n")
        loss = law(parameters(cell) * 6 / FLOPS[cell.objective], TOKENS) * (1 + noise(cell, 0.001))
        record(study, cell, "perplexity", "perplexity", loss + DIFFICULTY - 0.5, baseline=600)
    return study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return finished_study(tmp_path_factory.mktemp("agreement"))


@pytest.fixture(scope="module")
def written(study):
    return ambilm.report(study)


def parent_metrics(study):
    return connect(tracking_uri(study)).get_run(ambilm.sync(study)).data.metrics


def test_every_output_has_the_same_exponent(study, written):
    frame = ambilm.results(study)
    by_hand = ambilm.fit(frame.assign(loss=np.log(frame.value)))["objectives"]
    in_mlflow, page = parent_metrics(study), written.page.read_text()
    assert [line["objective"] for line in rows(written, "laws.csv")] == list(FLOPS)
    for line, returned in zip(rows(written, "laws.csv"), written.laws, strict=True):
        objective = line["objective"]
        names = ("alpha", "alpha_low", "alpha_high")
        alpha, low, high = numbers = [float(line[name]) for name in names]
        assert low < 0.35 < high < low + 0.2
        assert [returned[name] for name in names] == numbers
        assert [in_mlflow[f"fit/perplexity/{objective}/{name}"] for name in names] == numbers
        assert by_hand[objective]["alpha"] == pytest.approx(alpha)
        # Only the report resamples the items, which here move every run alike.
        assert by_hand[objective]["intervals"]["alpha"] == pytest.approx([low, high], abs=0.005)
        assert re.search(
            rf"<td>{objective}</td>((?!</tr>).)*{alpha:#.4g} \[{low:#.4g} to {high:#.4g}\]", page
        )


def test_every_output_has_the_same_scores_and_means(study, written):
    frame = ambilm.results(study)
    assert [(line["run"], float(line["value"])) for line in rows(written, "scores.csv")] == list(
        zip(frame.run, frame.value, strict=True)
    )
    means = frame.groupby(["size", "objective"])[["parameters", "flops", "value"]].mean()
    curves, page = drawn(study), written.page.read_text()
    latex = written.page.with_name("table.tex").read_text()
    found = analyse(read_scores(study), {})
    by_size = scaling_figure(found, found.laws[0]).axes[0]
    plotted = {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in by_size.containers}
    assert len(written.table.rows) == 8
    for (size_name, objective, [cell]), line in zip(
        written.table.rows, rows(written, "table.csv"), strict=False
    ):
        mean = means.loc[size_name, objective]
        assert cell.mean == pytest.approx(mean.value, rel=1e-12)
        assert (mean.parameters, cell.mean) in curves[objective, "parameters/perplexity"]
        assert (round(mean.flops / 1e6), cell.mean) in curves[objective, "MFLOPs/perplexity"]
        assert [mean.parameters, cell.mean] in plotted[objective]
        assert line["perplexity ↓"] == cell.number and "±" in cell.number
        assert cell.number in page and cell.number.replace("±", r"$\pm$") in latex


def test_mlflow_keeps_no_law_that_the_report_has_ceased_to_give(tmp_path):
    study = finished_study(tmp_path, ["nxtuni"])
    ambilm.report(study)
    assert parent_metrics(study)["fit/perplexity/nxtuni/alpha"] > 0
    for cell in study.cells[-4:]:
        store(cell.run, "perplexity", 10, {"kind": "exact", "metrics": {"perplexity": None}})
    [refused] = ambilm.report(study).laws
    assert "it needs 3 sizes" in refused["refusal"]
    assert all(map(math.isnan, parent_metrics(study).values()))

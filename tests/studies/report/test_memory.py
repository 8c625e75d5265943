"""How many results' item scores a report, and a job that redraws MLflow's curves, have in memory at once."""

import weakref

import pytest

import ambilm
from ambilm.records.result import Result
from ambilm.studies.jobs.tracking import parent_for_jobs
from ambilm.studies.report.mlflow_curves import redraw_after_job
from ambilm.studies.study import read_difference
from tests.studies.report.test_answers import DIFFICULTY, ITEMS, noise, record
from tests.studies.report.test_mlflow import drawn
from tests.studies.samples import make_study, pretend_trained, size

SEEDS = [0, 1, 2]


@pytest.fixture
def held(monkeypatch):
    """Each time that item scores are read, this list gets the number of them that are in memory."""
    alive, counts, read = weakref.WeakSet(), [], Result.item_scores

    def counted(result, metric):
        items = read(result, metric)
        alive.add(items)
        counts.append(len(alive))
        return items

    monkeypatch.setattr(Result, "item_scores", counted)
    return counts


def study_of_24_results(folder, **settings):
    keys = {"sizes": {"s": size(16), "m": size(32)}, "seeds": SEEDS, "evaluations": ["perplexity"]}
    study = make_study(folder, objectives=["nxtuni", "nxtpre", "hybuni", "hybpre"], **keys, set=settings)
    for cell in study.cells:
        pretend_trained(study, cell)
        record(
            study, cell, "perplexity", "perplexity", 3 + DIFFICULTY + noise(cell, 0.1, ITEMS), baseline=400
        )
    return study


def test_a_report_holds_no_more_than_one_objectives_seeds(tmp_path, held):
    assert len(ambilm.report(study_of_24_results(tmp_path)).verdicts) == 2 * 6
    assert max(held) == len(SEEDS)


def test_mlflows_curves_and_results_read_none(tmp_path, held):
    study = study_of_24_results(tmp_path, **{"tracking.enabled": True})
    parent_for_jobs(read_difference(study))
    redraw_after_job(study.cells[0].run)
    assert len(drawn(study)) == 4 * 2 and len(ambilm.results(study)) == 24
    assert held == []

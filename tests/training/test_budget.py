import shutil

import pytest

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.studies.jobs.status import status
from ambilm.studies.jobs.submit import submit
from ambilm.studies.planning.plan import plan
from ambilm.studies.report.report import report
from tests.studies.samples import make_study, pretend_trained
from tests.training.runs import small, trained

FLOPS = {"train.flops": 2e8}


def test_a_budget_in_flops_is_spent_and_planned_alike(corpus, tmp_path):
    model = {"model": {"layers": 2, "width": 16, "heads": 2}, "train": {"global_batch": 4}}
    last = trained(small(corpus, model, "mskbi", train__flops=2e8), tmp_path / "run").metrics()[-1]
    assert last["flops"] == pytest.approx(2e8, rel=0.05)
    causal, masked = plan(make_study(tmp_path, corpus, objectives=["nxtuni", "mskbi"], set=FLOPS)).runs
    assert causal.steps < masked.steps == last["step"]
    assert causal.flops == pytest.approx(2e8, rel=0.5 / causal.steps)


def test_a_study_notices_that_its_flops_have_grown_or_shrunk(corpus, tmp_path):
    study = make_study(tmp_path, corpus, set=FLOPS)
    submit(study)
    assert status(study)[0].state == "done"
    assert len(submit(make_study(tmp_path, corpus, set={"train.flops": 3e8}), dry_run=True)) == 1
    with pytest.raises(UserError, match=r"FLOPs at 200000000.*now.*FLOPs at 100000000"):
        submit(make_study(tmp_path, corpus, set={"train.flops": 1e8}))
    with pytest.raises(UserError, match="cannot go with `match: tokens`"):
        make_study(tmp_path, corpus, set=FLOPS, match="tokens")


def test_passes_and_parameters_are_counted_and_unequal_repeats_named(corpus, tmp_path):
    keys = {"objectives": ["nxtuni", "mskbi"], "set": {"train.steps": 300}}
    opened, planned = Corpus.open(corpus), plan(make_study(tmp_path, corpus, **keys))
    rows = sum(len(opened.read_block("train", block).rows()) for block in range(opened.blocks("train")))
    assert planned.runs[0].passes == pytest.approx(300 * 4 / rows) and not planned.warnings
    assert planned.runs[0].parameters - planned.runs[0].parameters_without_embeddings == 301 * 16
    (warning,) = plan(make_study(tmp_path, corpus, match="flops", **keys)).warnings
    assert warning.startswith("At s, mskbi reads the data")
    study = make_study(tmp_path, corpus, match="none", **keys)
    for cell, steps in zip(study.cells, (300, 900), strict=True):
        pretend_trained(study, cell, steps=steps)
        shutil.rmtree(study.files(cell.training).record.parent)
    assert f"mskbi reads the data {3600 / rows:.3g} times" in report(study).page.read_text()

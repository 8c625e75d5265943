"""A result is never passed off as what the study file now says, if it was made otherwise."""

import shutil

import pytest

from ambilm.errors import UserError
from ambilm.studies.jobs.submit import submit
from ambilm.studies.report.report import report
from tests.records.samples import store
from tests.studies.samples import make_study, pretend_trained


def finished(folder, **keys):
    study = make_study(folder, **keys)
    for cell in study.cells:
        pretend_trained(study, cell)
    return study


def test_runs_matched_in_tokens_do_not_become_matched_in_flops(tmp_path):
    finished(tmp_path, objectives=["nxtuni", "mskbi"])
    with pytest.raises(UserError, match=r"s-mskbi-s0/train ran with match=None \(now 'nxtuni at 10'\)"):
        report(make_study(tmp_path, objectives=["nxtuni", "mskbi"], match="flops"))


def test_an_evaluation_by_hand_does_not_stand_in_for_the_studys(tmp_path):
    study = finished(tmp_path, objectives="mskbi", evaluations={"infill": {"gaps": 12}})
    result = {"kind": "none", "metrics": {"accuracy": 0.5}, "settings": {}}
    store(study.cells[0].run, "infill", 10, result)
    with pytest.raises(UserError, match=r"made with other settings: gaps=its default \(now 12\)"):
        report(study)


def test_an_ending_goes_with_its_trunk(tmp_path):
    study = finished(tmp_path, endings={"nxtuni": ["mskbi"]}, set={"optimizer.schedule": "wsd"})
    shutil.rmtree(study.cells[0].run.path)
    with pytest.raises(UserError, match="then-mskbi-s0/train came from s-nxtuni-s0, which is gone"):
        submit(study, dry_run=True)

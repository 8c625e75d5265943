"""The kind of job that docs/architecture.md adds works as that page says."""

import re
import shutil

import pytest

import ambilm
from ambilm.cli.study_text import describe_status
from ambilm.errors import UserError
from ambilm.studies.config import StudyConfig
from ambilm.studies.kinds.base import KINDS
from tests.paths import ROOT
from tests.studies.samples import make_cluster, make_study, size

RUN = "s-nxtuni-s0"
EXPORTABLE = {"model.positions": "learned", "optimizer.schedule": "wsd"}


@pytest.fixture
def study_with(monkeypatch, tmp_path, corpus):
    """Add the page's kind and its key for the length of one test, in the place of any that are real."""
    others = {name: kind for name, kind in KINDS.built_in.items() if name != "export"}
    monkeypatch.setattr(KINDS, "_registered", others)
    monkeypatch.setattr(KINDS, "built_in", others)
    asked_for = {"export": True} if "export" in StudyConfig.model_fields else {}
    if not asked_for:
        monkeypatch.setattr(StudyConfig, "export", True, raising=False)
    page = (ROOT / "docs/architecture.md").read_text()
    exec(re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1], {"__name__": __name__})

    def read(steps=10, **keys):
        settings = EXPORTABLE | {"train.steps": steps}
        return make_study(
            tmp_path, corpus, sizes={"s": size(16, layers=1)}, set=settings, **asked_for, **keys
        )

    return read


def due(study, **options):
    return [each.task for each in ambilm.submit(study, dry_run=True, **options)]


def test_it_runs_after_its_training_and_again_when_that_or_its_output_changes(study_with):
    study = study_with()
    assert due(study, only="export") == ["train", "export"]
    ambilm.submit(study)
    states = ambilm.status(study)
    assert [(each.task, each.state) for each in states] == [("train", "done"), ("export", "done")]
    assert (study.folder / RUN / "export/model.safetensors").is_file()
    assert describe_status(study, states).endswith("1 done")

    assert due(study) == [] and due(study_with(steps=20)) == ["train", "export"]
    ambilm.submit(longer := study_with(steps=20), only="train")
    assert ambilm.status(longer)[1].state == "stale" and due(longer) == ["export"]
    ambilm.submit(study, only="train")
    assert due(study) == []
    shutil.rmtree(study.folder / RUN / "export")
    assert due(study) == ["export"]


def test_it_gets_a_script_that_asks_for_a_share_of_a_node(study_with, monkeypatch):
    monkeypatch.setattr("ambilm.cluster.slurm.available", lambda: False)
    _, export = ambilm.submit(study_with(), make_cluster(gpus_per_node=2), dry_run=True)
    assert "--gpus-per-node=1\n" in export.script and "-m ambilm export" in export.script


def test_an_evaluation_cannot_take_its_name(study_with):
    with pytest.raises(UserError, match="would be called 'export'"):
        due(study_with(evaluations={"export": "perplexity"}))

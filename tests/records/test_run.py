"""A run's stored config, and the version that new records name."""

import json

import pytest

import ambilm
from ambilm.records.run import Parent, RunRecord
from ambilm.runs.checkpoints import CheckpointRecord

VALUES = ambilm.load_config("tiny").model_dump(mode="json")


@pytest.mark.parametrize(
    ("fork_from", "parent"),
    [
        (None, None),
        ("/runs/trunk/checkpoints/step-000000032", Parent("trunk", 32)),
        ("runs/trunk/", Parent("trunk", 0)),
    ],
)
def test_a_forks_parent_is_a_field(fork_from, parent):
    assert RunRecord.of(VALUES | {"fork_from": fork_from}).parent == parent


def test_reading_a_record_imports_no_objective(tmp_path):
    RunRecord.of(VALUES | {"objective": {"name": "not_installed:Mine"}}).write(tmp_path / "config.yaml")
    assert RunRecord.read(tmp_path / "config.yaml").objective == {"name": "not_installed:Mine"}


def test_a_config_that_is_cut_short_or_has_a_bad_value_is_named(tmp_path):
    RunRecord.of(VALUES).write(file := tmp_path / "config.yaml")
    text = file.read_text()
    for damaged in (text[: text.index("tracking:")], text.replace("global_batch: ", "global_batch: many")):
        file.write_text(damaged)
        with pytest.raises(ambilm.UserError, match=r"config\.yaml is damaged"):
            RunRecord.read(file)


def test_a_config_and_a_checkpoint_name_the_version_and_keep_every_key(tmp_path):
    record = RunRecord.of(VALUES)
    record.write(tmp_path / "config.yaml")
    assert (tmp_path / "config.yaml").read_text().startswith(f"# Written by ambilm {ambilm.__version__}\n")
    stored = json.loads(json.dumps(CheckpointRecord(step=1, config=record).model_dump(exclude_none=True)))
    assert (stored["ambilm_version"], stored["config"]) == (ambilm.__version__, VALUES)

"""The marks on the config's fields, against the rules as the docs state them."""

import pytest

from ambilm.changes import MayChange, forbidden_changes
from ambilm.runs.presets import load_config

SCHEDULE = {
    "name": "schedule",
    "phases": [{"objective": "gpt2", "share": 0.5}, {"objective": "bert", "share": 0.5}],
}


def keys(stored, config, occasion):
    return [change.key for change in forbidden_changes(stored, config, occasion)]


@pytest.mark.parametrize(
    ("key", "value", "first_allowed"),
    [
        ("data.workers", 3, MayChange.ALWAYS),
        ("parallel.zero", 2, MayChange.ALWAYS),
        ("train.micro_batch", 2, MayChange.ALWAYS),
        ("tracking.tags.mine", "x", MayChange.ALWAYS),
        ("train.steps", 7, MayChange.ON_RESUME),
        ("train.precision", "bf16", MayChange.ON_RESUME),
        ("optimizer.lr", 0.5, MayChange.IN_A_FORK),
        ("objective.mask_rate", 0.5, MayChange.IN_A_FORK),
        ("train.seed", 1, MayChange.WITH_INIT_FROM),
        ("data.isolate_documents", False, MayChange.WITH_INIT_FROM),
        ("model.dropout", 0.1, MayChange.WITH_INIT_FROM),
        ("model.layers", 1, MayChange.NEVER),
    ],
)
def test_a_setting_is_refused_until_its_occasion(key, value, first_allowed):
    stored = load_config("tiny", "mskbi").model_dump(mode="json")
    config = load_config("tiny", "mskbi", overrides={key: value})
    for occasion in MayChange:
        assert keys(stored, config, occasion) == ([key] if occasion < first_allowed else [])


def test_a_key_from_a_later_release_had_its_default_at_any_depth():
    config = load_config("tiny", {"objective": SCHEDULE})
    stored = config.model_dump(mode="json")
    del stored["optimizer"]["clip"], stored["objective"]["phases"][1]["objective"]["whole_words"]
    assert keys(stored, config, MayChange.ALWAYS) == []
    changed = load_config("tiny", {"objective": SCHEDULE}, overrides={"optimizer.clip": 2})
    assert forbidden_changes(stored, changed, MayChange.ON_RESUME) == [("optimizer.clip", 1.0, 2.0)]


def test_a_part_that_joins_or_leaves_a_mixture_is_a_change():
    two, three = (
        load_config("tiny", "gpt-bert", overrides=more)
        for more in ({}, {"objective.parts.c.objective": "gpt2"})
    )
    for before, now in ((two, three), (three, two)):
        assert keys(before.model_dump(mode="json"), now, MayChange.ON_RESUME) == ["objective.parts.c"]

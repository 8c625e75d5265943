"""Properties of how layers of settings merge."""

import copy

from hypothesis import given
from hypothesis import strategies as st

from ambilm.changes import MayChange, forbidden_changes
from ambilm.records.run import RunRecord
from ambilm.runs.presets import load_config, undotted
from ambilm.settings import flatten

BASE = {"model": {"layers": 1, "width": 16, "heads": 2}, "train": {"steps": 7}}
BUDGETS = {
    "train.steps": st.integers(1, 10**6),
    "train.tokens": st.integers(1, 10**12),
    "train.flops": st.floats(1, 1e24),
}
PLAIN = {
    "model.layers": st.integers(1, 9),
    "model.dropout": st.floats(0, 0.5),
    "train.seed": st.integers(0, 2**32 - 1),
    "optimizer.lr": st.floats(1e-9, 1),
    "checkpoint.milestones": st.lists(st.integers(1, 99), max_size=3),
    "tracking.tags.a": st.sampled_from(["1.10", "null", "no", "é: #", "", "007"]),
    "tracking.tags.objective": st.sampled_from(["mine", "bert"]),
}


@st.composite
def dotted_layers(draw):
    layer = draw(st.fixed_dictionaries({}, optional=PLAIN))
    budget = draw(st.none() | st.sampled_from(list(BUDGETS)))
    if budget:
        layer[budget] = draw(BUDGETS[budget])
    if draw(st.booleans()):
        layer["objective.name"] = draw(st.sampled_from(["bert", "mskbi"]))
        layer |= draw(st.fixed_dictionaries({}, optional={"objective.mask_rate": st.floats(0.2, 0.9)}))
    return dict(draw(st.permutations(list(layer.items()))))


LAYERS = st.lists(dotted_layers(), min_size=1, max_size=4)


def nested(dotted):
    layer = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        section = layer
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    return layer


@given(LAYERS)
def test_the_last_layer_to_set_a_key_wins_and_a_new_budget_or_objective_replaces_the_old(layers):
    wanted = flatten(BASE)
    for layer in layers:
        if layer.keys() & BUDGETS.keys():
            wanted |= dict.fromkeys(BUDGETS)
        if layer.get("objective.name") not in (None, wanted.get("objective.name")):
            wanted["objective.mask_rate"] = load_config(BASE, layer["objective.name"]).objective.mask_rate
        wanted |= layer
    given_layers = [nested(layer) for layer in layers]
    untouched = copy.deepcopy([BASE, *given_layers])
    found = flatten(load_config(BASE, *given_layers).model_dump(mode="json"))
    assert {key: found[key] for key in wanted} == wanted and [BASE, *given_layers] == untouched


@given(LAYERS)
def test_overrides_in_any_order_are_one_more_layer_and_a_repeat_changes_nothing(layers):
    *earlier, last = map(nested, layers)
    config = load_config(BASE, *earlier, last)
    assert load_config(BASE, *earlier, overrides=layers[-1]) == config
    assert load_config(BASE, *earlier, *undotted(layers[-1]), last) == config


@given(LAYERS)
def test_a_stored_config_stands_for_all_its_layers(tmp_path_factory, layers):
    *earlier, last = map(nested, layers)
    file, config = tmp_path_factory.getbasetemp() / "merged.yaml", load_config(BASE, *earlier)
    RunRecord.of(config.model_dump(mode="json")).write(file)
    record = RunRecord.read(file)
    assert load_config(file) == config and not forbidden_changes(record.values, config, MayChange.ALWAYS)
    assert (record.train.steps, record.tracking.tags) == (config.train.steps, config.tracking.tags)
    assert load_config(record.values, last) == load_config(BASE, *earlier, last)

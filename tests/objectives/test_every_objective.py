"""What must hold whatever the objective."""

from pathlib import Path

import numpy as np
import pytest

import ambilm
from ambilm.example import Example, Targets, head_of
from ambilm.objectives import OBJECTIVES, objective_from
from ambilm.objectives.validation import check_example
from ambilm.settings import read_yaml
from tests.objectives.samples import END, SEP, VOCABULARY, draws, leaks, make_document

PRESETS = Path(ambilm.__file__).parent / "presets"
PLAIN = [name for name in OBJECTIVES.names() if name not in ("mixture", "schedule")]
NO_KEEPING = {"keep_rate": 0}  # A token that is kept on purpose is the one allowed leak.
CASES = [
    *({"name": name} | (NO_KEEPING if name in ("bert", "unilm", "spanbert") else {}) for name in PLAIN),
    {"name": "hybpre", "mask_rate": 1.0},
    {"name": "bert", "whole_words": True, **NO_KEEPING},
    {"name": "bert", "sentence_task": False, "mask_rate": 1.0, **NO_KEEPING},
    {"name": "unilm", "mask_rate": 1.0, "sentence_task": False, **NO_KEEPING},
    {"name": "spanbert", "mask_rate": 1.0, **NO_KEEPING},
    {"name": "spanbert", "spans": False, "boundary_head": False, **NO_KEEPING},
    {"name": "xlnet", "spans": False, "bidirectional_data": True},
    {"name": "xlnet", "mask_rate": 1.0},
    {"name": "mixture", "parts": {name: {"objective": name} for name in ("ul2", "mskbi", "fim")}},
    read_yaml(PRESETS / "gpt-bert.yaml")["objective"],
    {
        "name": "schedule",
        "phases": [{"objective": "xlnet", "share": 0.5}, {"objective": "mntp", "share": 0.5}],
    },
]
every_case = pytest.mark.parametrize("values", CASES, ids=lambda values: values["name"])


@every_case
def test_examples_are_well_formed_and_never_leak(values):
    objective, predicted = objective_from(values), 0
    for length in (1, 2, 3, 4, 7, 24, 61):
        for seed in range(4):
            document = make_document(length, seed)
            for example in draws(values, document, 6, progress=seed / 4):
                check_example(objective, example, document, VOCABULARY, objective.needs().tokens)
                assert leaks(example) == 0
                assert example.visible().any(axis=1).all()
                predicted += sum(map(len, example.targets.values()))
    assert predicted > 200


def test_the_leak_test_sees_a_path_through_another_slot():
    targets = {"token": Targets.of([0], [12])}
    indirect = Example.of([10, 11, 12], targets, reveal=[0, 1, 2], horizon=[1, 2, 2])
    assert not indirect.visible()[0, 2]
    assert leaks(indirect) == 1


@every_case
@pytest.mark.parametrize("ends", [True, False])
def test_the_only_special_target_is_a_true_end(values, ends):
    for example in draws(values, make_document(9, ends=ends), 80):
        for term, targets in example.targets.items():
            if head_of(term) != "sentence":
                special = [label for label in targets.label.tolist() if label in VOCABULARY.special]
                assert special in ([[], [END], [SEP]] if ends else [[]])


@every_case
def test_the_document_is_left_alone_and_draws_repeat(values):
    document = make_document(50)
    first, second = (list(draws(values, document, 5)) for _ in range(2))
    assert np.array_equal(document.tokens, make_document(50).tokens)
    assert all(np.array_equal(a.tokens, b.tokens) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("name", PLAIN)
def test_each_has_a_preset(name):
    assert objective_from(read_yaml(PRESETS / f"{name}.yaml")["objective"]) == objective_from(name)


@pytest.mark.parametrize(
    ("name", "attention", "left_to_right", "prefix", "filling"),
    [
        ("nxtuni", "causal", True, False, None),
        ("gpt2", "causal", True, False, None),
        ("nxtpre", "causal", True, True, None),
        ("mskuni", "causal", False, False, ("moved", "causal")),
        ("mskbi", "bidirectional", False, False, ("moved", "bidirectional")),
        ("hybuni", "causal", True, False, ("moved", "causal")),
        ("hybpre", "causal", True, True, ("moved", "prefix")),
        ("bert", "bidirectional", False, False, ("in_place", "bidirectional")),
        ("spanbert", "bidirectional", False, False, ("in_place", "bidirectional")),
        ("unilm", "bidirectional", False, False, ("in_place", "bidirectional")),
        ("xlnet", "bidirectional", False, False, ("query", "bidirectional")),
        ("diffusion", "bidirectional", False, False, ("in_place", "bidirectional")),
        ("mntp", "bidirectional", False, False, ("previous", "bidirectional")),
        ("fim", "causal", True, False, None),
        ("ul2", "causal", False, False, None),
        ("gpt-bert", "bidirectional", True, False, ("previous", "bidirectional")),
    ],
)
def test_abilities(name, attention, left_to_right, prefix, filling):
    can = objective_from(read_yaml(PRESETS / f"{name}.yaml")["objective"]).abilities()
    assert (can.attention, can.left_to_right, can.prefix) == (attention, left_to_right, prefix)
    assert (can.filling and (can.filling.method, can.filling.attention)) == filling
    assert can.diffusion == (name == "diffusion")
    assert (can.append_mask and can.append_mask.types) == ((4, 5) if name == "unilm" else None)

"""Mixtures and schedules."""

from collections import Counter

import numpy as np
import pytest

from ambilm.objectives import objective_from
from tests.objectives.samples import draws, make_document, slots

PARTS = {"lm": {"objective": "nxtuni", "weight": 3}, "spans": {"objective": "spanbert"}}


def schedule(*phases):
    return {"name": "schedule", "phases": [{"objective": o, "share": share} for o, share in phases]}


def test_parts_are_drawn_and_weighted_by_weight():
    values = {"name": "mixture", "parts": PARTS}
    assert objective_from(values).terms() == {"lm/token": 0.75, "spans/token": 0.25, "spans/boundary": 0.25}
    drawn = Counter(tuple(example.targets) for example in draws(values, make_document(8), 2000))
    assert drawn.keys() == {("lm/token",), ("spans/token", "spans/boundary")}
    assert drawn["lm/token",] / 2000 == pytest.approx(0.75, abs=0.03)


def test_the_order_of_keys_changes_nothing():
    first, second = (
        [
            example.tokens.tolist()
            for example in draws({"name": "mixture", "parts": parts}, make_document(8), 30)
        ]
        for parts in (PARTS, dict(reversed(PARTS.items())))
    )
    assert first == second


def test_a_mixture_needs_all_that_its_parts_need():
    parts = {"a": {"objective": "unilm"}, "b": {"objective": "xlnet"}, "c": {"objective": "nxtuni"}}
    mixture = objective_from({"name": "mixture", "parts": parts})
    needs = mixture.needs()
    assert (needs.segment_types, needs.query_stream, needs.isolation) == (6, True, True)
    assert mixture.terms()["a/seq2seq/token"] == pytest.approx(1 / 9)
    assert len(mixture.tasks(0)) == 6


@pytest.mark.parametrize(
    ("shares", "steps", "expected"),
    [
        ((0.25, 0.75), 20, [5, 15]),
        ((0.1, 0.2, 0.7), 10, [1, 2, 7]),
        ((0.1, 0.2, 0.4, 0.3), 30, [3, 6, 12, 9]),
        ((1 / 3, 1 / 3, 1 / 3), 9, [3, 3, 3]),
        ((0.3333333, 0.3333333, 0.3333333), 9, [3, 3, 3]),
        ((0.25, 0.75), 10, [3, 7]),
    ],
)
def test_phase_boundaries_are_exact(shares, steps, expected):
    values = schedule(*(("nxtuni", share) for share in shares))
    found = [next(draws(values, make_document(3), 1, progress=step / steps)).targets for step in range(steps)]
    assert [[*terms] for terms in found] == [
        [f"phase{k}/token"] for k, count in enumerate(expected, 1) for _ in range(count)
    ]


def test_a_phase_masks_as_its_objective_would_alone():
    values, document = schedule(("hybpre", 0.5), ("bert", 0.5)), make_document(30)
    for alone, scheduled in zip(draws("hybpre", document, 9), draws(values, document, 9), strict=True):
        assert np.array_equal(alone.tokens, scheduled.tokens)


def test_a_mask_rate_moves_within_its_phase():
    values = schedule(("nxtuni", 0.5), ({"name": "mntp", "mask_rate": 0.4, "final_mask_rate": 0.2}, 0.5))
    examples = [next(draws(values, make_document(100), 1, progress=p)) for p in (0.5, 0.75, 1)]
    assert [len(slots(example, "phase2/token")) for example in examples] == [40, 30, 20]


def test_a_schedule_can_do_what_its_phase_teaches():
    values = schedule(("nxtuni", 0.25), ("mskbi", 0.75))
    for objective in map(
        objective_from, (values, {"name": "mixture", "parts": {"a": {"objective": values}}})
    ):
        assert objective.abilities() == objective.at(1).abilities() == objective_from("mskbi").abilities()
        assert objective.at(0.2).abilities() == objective_from("nxtuni").abilities()


def test_a_mixture_keeps_what_a_lighter_part_adds():
    can = objective_from({"name": "unilm", "shares": {"left_to_right": 3}}).abilities()
    assert (can.append_mask.types, can.append_mask_causal.types) == ((4, 5), (2, 2))
    parts = {"a": {"objective": "mskuni", "weight": 2}, "b": {"objective": "hybpre"}}
    assert objective_from({"name": "mixture", "parts": parts}).abilities().filling.attention == "prefix"

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from ambilm.example import MEMORY, QUERY
from ambilm.objectives import Context, objective_from
from ambilm.objectives.base import Cursor
from tests.objectives.samples import (
    CLS,
    FIRST,
    FOREIGN,
    SEP,
    VOCABULARY,
    draws,
    leaks,
    make_document,
    reach,
    runs,
    slots,
)


def content_slots(example):
    """Where the token that each query predicts stands in the content stream."""
    return np.array(
        [np.flatnonzero(example.tokens == label).item() for label in example.targets["token"].label]
    )


def test_two_streams_follow_one_order():
    orders = set()
    for example in draws("xlnet", make_document(37), 100):
        queries, targets, visible = slots(example), content_slots(example), example.visible()
        n = len(example) - len(queries)
        assert queries.tolist() == list(range(n, len(example))) and (example.tokens[queries] == QUERY).all()
        assert example.tokens[n - 2 : n].tolist() == [SEP, CLS] and example.positions[:n].tolist() == [
            *range(n)
        ]
        assert np.array_equal(example.positions[queries], example.positions[targets])
        assert np.array_equal(example.types[queries], example.types[targets])

        ordered = [*targets, *np.flatnonzero(np.isin(example.tokens, (SEP, CLS)))]
        order = sorted(ordered, key=lambda slot: visible[slot].sum())
        context = set(range(n)) - set(order)
        for slot in range(n):
            before = order[: order.index(slot) + 1] if slot in order else []
            assert set(np.flatnonzero(visible[slot])) == context | set(before)
        for query, slot in zip(queries, targets, strict=True):
            assert set(np.flatnonzero(visible[query])) == context | set(order[: order.index(slot)])
        orders.add(tuple(np.argsort(order)))
    assert len(orders) > 90


def test_85_of_512_are_targets_in_spans_that_start_words():
    document, lengths, at_words, random = make_document(509), Counter(), [], []
    for example in draws("xlnet", document, 400):
        random.append(example.tokens[example.types == 1][0] >= FOREIGN)
        if not random[-1]:
            spans = runs(example.targets["token"].label - FIRST)
            assert sum(map(len, spans)) == 85 and example.inputs == 512
            lengths.update(map(len, spans))
            at_words += [document.word_start[span[0]] for span in spans]
    harmonic = sum(1 / k for k in range(1, 6))
    found = [lengths[k] / lengths.total() for k in range(1, 6)]
    assert found == pytest.approx([1 / k / harmonic for k in range(1, 6)], abs=0.025)
    assert np.mean(at_words) > 0.99
    assert np.mean(random) == pytest.approx(0.5, abs=0.07)


def test_reversed_text_has_descending_positions():
    directions = []
    for example in draws({"name": "xlnet", "bidirectional_data": True}, make_document(30), 300):
        step = example.positions[1] - example.positions[0]
        for kind in (0, 1):
            text = example.tokens[(example.types == kind) & (example.tokens >= 0)][:-1]
            assert (np.diff(text) == step).all()
        assert example.positions.min() == 0
        directions.append(step)
    assert np.mean(directions) == pytest.approx(0, abs=0.15)


def windows(length, seq_len, count, memory_length, reverse=False):
    values = {"name": "xlnet", "memory": True, "memory_length": memory_length, "bidirectional_data": True}
    xlnet = objective_from(values)
    stream, rng = replace(make_document(length), ends=False), np.random.default_rng(length)
    context = Context(VOCABULARY)
    return [xlnet._window(stream, Cursor(k, k, reverse), seq_len, context, rng) for k in range(count)]


def test_memory_at_the_papers_sizes():
    rows = windows(3000, 512, 4, 384)
    assert [(row.tokens == MEMORY).sum() for row in rows] == [0, 256, 384, 384]
    assert [row.tokens[row.tokens >= 0][0] - FIRST for row in rows] == [0, 256, 512, 768]
    assert rows[2].keep.tolist() == list(range(256, 640))
    assert {len(slots(row)) for row in rows if row.inputs == 512} == {85}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("length", "seq_len"), [(1, 10), (2, 10), (9, 10), (40, 10), (90, 21), (131, 32)])
def test_memory_holds_the_text_just_before_and_never_an_answer(length, seq_len, reverse):
    kept, knows = np.zeros(0, np.int64), set()
    for row in windows(length, seq_len, 12, 24, reverse):
        memory = np.flatnonzero(row.tokens == MEMORY)
        assert memory.tolist() in ([], list(range(len(kept)))) and row.inputs <= seq_len
        assert row.visible().any(axis=1).all() and row.visible()[len(memory) :, memory].all()
        tokens = row.tokens.copy()
        if len(memory):
            tokens[memory] = kept
            step = -1 if reverse else 1
            assert (np.diff(tokens[: len(memory) + 1]) == step).all()
            assert (np.diff(row.positions[: len(memory) + 1]) == step).all()
            assert tokens[len(memory)] not in knows
        assert leaks(replace(row, tokens=tokens)) == 0
        # The next window starts in this one's second half, so what is kept must not have seen that.
        kept, knows = tokens[row.keep], set(tokens[reach(row)[row.keep].any(axis=0)])
        assert not knows & {SEP, CLS}
        assert not len(kept) or (max(knows) == kept[-1] if not reverse else min(knows) == kept[-1])

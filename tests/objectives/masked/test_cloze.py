"""BERT, UniLM, SpanBERT, masked next-token prediction and diffusion, against their descriptions."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from ambilm.document import Document, Vocabulary
from ambilm.objectives import objective_from
from ambilm.objectives.masking import uniform_tokens
from tests.objectives.samples import (
    CLS,
    END,
    FIRST,
    FOREIGN,
    MASK,
    OTHER,
    SEP,
    VOCABULARY,
    draws,
    make_document,
    runs,
    slots,
)


def restored(example, term="token"):
    tokens = example.tokens.copy()
    tokens[slots(example, term)] = example.targets[term].label
    return tokens


def fates(example, term="token"):
    shown = example.tokens[slots(example, term)]
    return np.where(shown == MASK, "mask", np.where(shown == example.targets[term].label, "kept", "random"))


def shares(counts):
    return {key: count / counts.total() for key, count in counts.items()}


def test_bert_pairs():
    document, labels, whole = make_document(200), [], []
    for example in draws("bert", document, 1500):
        tokens, (label,) = restored(example), example.targets["sentence"].label
        middle, last = np.flatnonzero(tokens == SEP)
        a, b = tokens[1:middle], tokens[middle + 1 : last]
        assert tokens[0] == CLS and last == len(tokens) - 1 and slots(example, "sentence") == [0]
        assert example.types.tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1)
        assert np.array_equal(a, document.tokens[: len(a)]) and (np.diff(b) == 1).all()
        assert len(slots(example)) == max(1, round(0.15 * len(tokens))) and example.visible().all()
        between_sentences = document.sentence_start[len(a)]
        assert between_sentences or not document.sentence_start[1 : len(a) + len(b)].any()
        if label:
            assert between_sentences == (b[0] == FOREIGN or OTHER.sentence_start[b[0] - FOREIGN])
        else:
            assert b[0] == a[-1] + 1
            whole.append(len(a) + len(b) == 200)
        labels.append(label)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.035)
    assert np.mean(whole) == pytest.approx(0.9, abs=0.03)


def test_neither_its_length_nor_its_ending_gives_a_random_segment_away():
    one_long_sentence = replace(make_document(300, first=8000), sentence_start=np.arange(300) == 0)
    values, shortfalls = {"name": "bert", "short_rate": 0}, []
    for example in draws(values, make_document(200), 200, others=[OTHER, one_long_sentence]):
        if example.targets["sentence"].label[0]:
            last = restored(example)[-2] - FOREIGN
            whole = last == len(OTHER) - 1 or (last < len(OTHER) and OTHER.sentence_start[last + 1])
            shortfalls.append(203 - len(example) if whole else 100)
    assert np.mean(shortfalls) < 2


def test_cutting_a_lone_sentence_does_not_give_the_label_away():
    def sentences(count, first):
        """Of 20 tokens, with words of two, and a full stop."""
        at = np.arange(20 * count)
        tokens = np.where(at % 20 == 19, 99, first + at)
        return Document(first, tokens, at % 2 == 0, at % 20 == 0)

    shapes = Counter(), Counter()
    for example in draws(
        {"name": "bert", "short_rate": 0}, sentences(1, 100), 1500, others=[sentences(5, 200)]
    ):
        tokens, (label,) = restored(example), example.targets["sentence"].label
        b = tokens[np.flatnonzero(tokens == SEP)[0] + 1 : -1]
        assert (b[0] >= 200) == label and b[-1] == 99 and len(tokens) == 23
        shapes[label][len(b), b[0] % 20] += 1
    assert shapes[0].keys() == shapes[1].keys()
    assert shapes[1].total() / 1500 == pytest.approx(0.5, abs=0.04)
    assert all(
        "sentence" not in e.targets
        for e in draws("bert", sentences(1, 100), 20, others=[make_document(1, 7)])
    )


def test_pieces_of_the_same_document_are_never_the_random_segment():
    document = make_document(60)
    siblings = [replace(OTHER, id=document.id)] * 40
    assert all("sentence" not in e.targets for e in draws("bert", document, 20, others=siblings))
    stranger = make_document(30, first=9000)
    for example in draws("bert", document, 40, others=[*siblings, stranger]):
        assert (restored(example)[-2] >= 9000) == example.targets["sentence"].label[0]


@pytest.mark.parametrize("name", ["bert", "unilm", "spanbert"])
def test_80_10_10(name):
    counts = Counter()
    for example in draws(name, make_document(500), 400):
        counts.update(fates(example, next(iter(example.targets))).tolist())
    assert shares(counts) == pytest.approx({"mask": 0.8, "random": 0.1, "kept": 0.1}, abs=0.017)


def test_random_tokens_are_uniform_and_never_special():
    vocabulary = Vocabulary(12, 0, 11, 4, 5, special=(11, 0, 4, 5, 4, 8))
    counts = Counter(uniform_tokens(np.random.default_rng(0).random(14000), vocabulary).tolist())
    assert shares(counts) == pytest.approx(dict.fromkeys([1, 2, 3, 6, 7, 9, 10], 1 / 7), abs=0.01)


@pytest.mark.parametrize(
    "values", [{"name": "bert", "whole_words": True, "sentence_task": False}, "spanbert"]
)
def test_words_are_masked_whole(values):
    document, counts = make_document(200), []
    edges = np.concatenate([[True], document.word_start[1:], [True]])
    for example in draws(values, document, 100):
        assert all(edges[run[0]] and edges[run[-1] + 1] for run in runs(slots(example) - 1))
        counts.append(len(slots(example)))
    assert np.mean(counts) == pytest.approx(30, abs=0.7)


def test_spanbert_draws_spans_of_3_8_words():
    assert np.average(range(1, 11), weights=objective_from("spanbert").span_odds()) == pytest.approx(
        3.797, abs=1e-3
    )
    document = replace(make_document(4000), word_start=np.ones(4000, bool))
    sparse = draws({"name": "spanbert", "mask_rate": 0.03}, document, 150)
    assert np.mean([len(run) for e in sparse for run in runs(slots(e))]) == pytest.approx(3.8, abs=0.15)


def test_spanbert_spans_share_a_fate_and_are_read_from_outside():
    document, longest = make_document(301), 0
    unigram = np.zeros(7000, np.float32)
    unigram[[MASK, 400, 401]] = 0.6, 0.3, 0.1
    swapped = Counter()
    for example in draws("spanbert", document, 400, unigram=unigram):
        assert restored(example).tolist() == [CLS, *document.tokens, SEP]
        assert 46 <= len(slots(example)) < 46 + 8
        fate = dict(zip(slots(example), fates(example), strict=True))
        expected = []
        for run in runs(slots(example)):
            assert len({fate[slot] for slot in run}) == 1
            swapped.update(example.tokens[run].tolist() if fate[run[0]] == "random" else [])
            expected += [([run[0] - 1, run[-1] + 1], k, FIRST + slot - 1) for k, slot in enumerate(run[:15])]
            longest = max(longest, len(run))
        boundary = example.targets["boundary"]
        assert list(zip(boundary.at.tolist(), boundary.offset, boundary.label, strict=True)) == expected
    assert longest > 15
    assert shares(swapped) == pytest.approx({400: 0.75, 401: 0.25}, abs=0.03)


def test_unilm_patterns_types_and_shares():
    document, parts, stops = make_document(40), Counter(), 0
    for example in draws("unilm", document, 2400):
        term = next(iter(example.targets))
        part, n = term.removesuffix("/token"), len(example)
        first = np.flatnonzero(restored(example, term) == SEP)[0] + 1
        i, j = np.ogrid[:n, :n]
        visible, types = {
            "bidirectional": ((i >= 0) & (j >= 0), (0, 1)),
            "seq2seq": ((j < first) | (j <= i), (4, 5)),
            "left_to_right": (j <= i, (2, 2)),
            "right_to_left": (j >= i, (3, 3)),
        }[part]
        assert np.array_equal(example.visible(), visible)
        assert example.types.tolist() == [types[0]] * first + [types[1]] * (n - first)
        assert (first < n) == (part in ("bidirectional", "seq2seq"))
        assert ("bidirectional/sentence" in example.targets) == (part == "bidirectional")
        if n - 1 in slots(example, term):
            assert part == "seq2seq"
            stops += 1
        parts[part] += 1
    expected = {"bidirectional": 1 / 3, "seq2seq": 1 / 3, "left_to_right": 1 / 6, "right_to_left": 1 / 6}
    assert shares(parts) == pytest.approx(expected, abs=0.025)
    assert stops / parts["seq2seq"] == pytest.approx(0.15, abs=0.04)
    weights = {f"{part}/token": share for part, share in expected.items()}
    assert objective_from("unilm").terms() == pytest.approx(weights | {"bidirectional/sentence": 1 / 3})


def test_unilm_masks_ngrams_a_fifth_of_the_time():
    shares_ = {"bidirectional": 0, "seq2seq": 0, "right_to_left": 0}
    lengths = Counter()
    for example in draws({"name": "unilm", "mask_rate": 0.01, "shares": shares_}, make_document(4900), 150):
        assert len(slots(example, "left_to_right/token")) == 49
        lengths.update(min(len(run), 3) for run in runs(slots(example, "left_to_right/token")))
    assert shares(lengths) == pytest.approx({1: 0.8, 2: 0.1, 3: 0.1}, abs=0.02)


def test_mntp_predicts_from_the_slot_before():
    document = make_document(100)
    for example in draws("mntp", document, 20):
        assert np.array_equal(slots(example) + 1, np.flatnonzero(example.tokens == MASK))
        assert np.array_equal(example.targets["token"].label, document.tokens[slots(example)])
        assert len(slots(example)) == 15 and example.tokens[0] == END and example.visible().all()


def test_diffusion_loss_is_the_bound_that_enumeration_gives():
    n, rng = 3, np.random.default_rng(0)
    # Any denoiser will do: a loss for each hidden token, given which tokens are hidden.
    subsets = [s for k in range(1, n + 1) for s in itertools.combinations(range(n), k)]
    loss = {(hidden, token): rng.exponential() for hidden in subsets for token in hidden}
    orders = itertools.permutations(range(n))
    any_order = np.mean([sum(loss[tuple(sorted(o[k:])), o[k]] for k in range(n)) for o in orders])
    t = (np.arange(10_000) + 0.5) / 10_000
    continuous = sum(
        np.mean(t ** len(hidden) * (1 - t) ** (n - len(hidden)) / t) * value
        for (hidden, _), value in loss.items()
    )
    assert continuous == pytest.approx(any_order, rel=1e-6)

    seen, expected = Counter(), {}
    for example in draws("diffusion", make_document(n), 3000):
        targets, hidden = example.targets["token"], tuple(np.flatnonzero(example.tokens == MASK) - 1)
        assert tuple(slots(example) - 1) == hidden and targets.normaliser == n
        seen[hidden] += 1
        expected[hidden] = sum(w * loss[hidden, k] for w, k in zip(targets.weight, hidden, strict=True))
    chances = {hidden: 1 / n / math.comb(n, len(hidden)) for hidden in subsets}
    assert shares(seen) == pytest.approx(chances, abs=0.02)
    assert sum(chances[hidden] * expected[hidden] for hidden in subsets) == pytest.approx(any_order, rel=1e-6)


def test_framing_of_a_pair():
    tokens, types, text = objective_from("xlnet").abilities().framing.lay_out(VOCABULARY, [10, 11], [12])
    assert (tokens.tolist(), types.tolist()) == ([10, 11, SEP, 12, SEP, CLS], [0, 0, 0, 1, 1, 2])
    assert text.tolist() == [0, 1, 3]

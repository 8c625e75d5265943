"""Every built-in objective masks awkward rows exactly as release 0.1.0 did.

released_examples.json holds what `digest` gave with that release's `example` and `pack`. The hash covers the
order of the loss terms, which is the order of the loss's sums, and the generator's state after each row.
"""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ambilm.document import Document, Vocabulary
from ambilm.example import Example, Targets, pack
from ambilm.objectives import OBJECTIVES, Context, Objective, objective_from, validation
from ambilm.objectives.base import Cursor
from ambilm.objectives.masked.bert import BERT

VOCABULARY = Vocabulary(60, end=0, mask=1, cls=2, sep=3, special=(0, 1, 2, 3, 9))
PLAIN = (
    *("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre", "gpt2", "fim", "ul2"),
    *("bert", "unilm", "spanbert", "xlnet", "diffusion", "mntp"),
)


class TwoDocuments(Objective):
    """A custom objective whose terms vary, may be empty, and whose example may hold two documents."""

    def example(self, document, context, rng):
        chance = rng.random()
        weighted = {"token": Targets.of([0], [11], weight=chance, normaliser=chance + 0.1)}
        first = Example.of(document.tokens[:1], weighted if chance < 0.6 else {"x/token": Targets.of([], [])})
        return pack([first, Example.of(document.tokens, reveal=0)]) if rng.random() < 0.5 else first

    def terms(self):
        return {"token": 1.0, "x/token": 2.0}


class ShorterBERT(BERT):
    """A user's subclass of a built-in objective, whose own `example` must be the one that is used."""

    def example(self, document, context, rng):
        short = Document(
            document.id, document.tokens[:5], document.word_start[:5], document.sentence_start[:5]
        )
        return super().example(short, context, rng)


def mixture(*parts):
    weighted = {f"part{k}": {"objective": part, "weight": 1 + k % 3} for k, part in enumerate(parts)}
    return {"name": "mixture", "parts": weighted}


def schedule(*phases):
    return {"name": "schedule", "phases": [{"objective": each, "share": 1 / len(phases)} for each in phases]}


CASES = {
    **{name: name for name in PLAIN},
    "bert-all-short": {"name": "bert", "mask_rate": 1.0, "short_rate": 0.9, "random_rate": 0.6},
    "bert-words": {"name": "bert", "whole_words": True, "final_mask_rate": 0.0},
    "bert-one-segment": {"name": "bert", "sentence_task": False},
    "unilm-all-ngrams": {"name": "unilm", "mask_rate": 1.0, "ngram_rate": 1},
    "unilm-two-tasks": {"name": "unilm", "shares": {"bidirectional": 0, "left_to_right": 0}},
    "spanbert-long": {"name": "spanbert", "mask_rate": 0.9, "span_p": 0.01, "max_span": 40},
    "spanbert-tokens": {"name": "spanbert", "spans": False, "boundary_head": False, "random_rate": 0.5},
    "xlnet-all-reversed": {"name": "xlnet", "mask_rate": 1.0, "max_span": 30, "bidirectional_data": True},
    "xlnet-tokens": {"name": "xlnet", "spans": False},
    "mntp-random": {"name": "mntp", "random_rate": 0.3, "keep_rate": 0.2},
    "ul2-few-sentinels": {"name": "ul2", "sentinels": 3, "denoisers": [[1, 0.9], [200, 0.01]]},
    "subclass": f"{__name__}:ShorterBERT",
    "mixture-of-all": mixture(*PLAIN),
    "mixture-with-custom": mixture(f"{__name__}:TwoDocuments", "bert", f"{__name__}:ShorterBERT", "mskbi"),
    "mixture-nested": mixture(mixture("bert", "xlnet"), "unilm", schedule("ul2", "mskbi")),
    "schedule": schedule("hybpre", "unilm", f"{__name__}:TwoDocuments", mixture("fim", "spanbert")),
}
WINDOWS = {
    "memory": {"name": "xlnet", "memory": True, "bidirectional_data": True},
    "memory-tokens": {"name": "xlnet", "memory": True, "memory_length": 3, "spans": False},
}


@cache
def documents():
    """From one token to a full row, with no words or sentences up to one for each token. All read-only."""
    rng, made = np.random.default_rng(1), []
    for length in [1, 1, 2, 3, 4, 5, 8, 17, 40, 92, 300] * 20 + [1021] * 4:
        words = rng.random(length) < rng.choice([0, 0.1, 0.7, 1])
        sentences = words & (rng.random(length) < rng.choice([0, 0.03, 0.2, 1]))
        tokens = rng.integers(10, rng.choice([12, 60]), length)
        for array in (tokens, words, sentences):
            array.flags.writeable = False
        made.append(Document(int(rng.integers(4)), tokens, words, sentences, ends=bool(rng.random() < 0.7)))
    return made


def digest(examples_and_generators):
    state = hashlib.sha256()
    for example, rng in examples_and_generators:
        arrays = [value for name, value in vars(example).items() if name != "targets"]
        for term, targets in example.targets.items():
            arrays += targets.at, targets.label, targets.offset, targets.weight
            state.update(f"{term} {targets.normaliser!r}".encode())
        for array in arrays:
            state.update(f"{array.dtype} {array.shape}".encode() + array.tobytes())
        state.update(str(rng.bit_generator.state).encode())
    return state.hexdigest()[:16]


def rows(values, make_row):
    objective, chooser = objective_from(values), np.random.default_rng(2)
    unigram = chooser.random(VOCABULARY.size).astype(np.float32)
    for seed in range(40):
        row, others = (
            [documents()[k] for k in chooser.integers(len(documents()), size=chooser.choice(sizes))]
            for sizes in ([0, 1, 2, 5, 12], [0, 1, 3, 30])
        )
        context = Context(
            VOCABULARY, others, unigram if seed % 2 else None, seed / 40, objective.needs().tokens
        )
        rng = np.random.default_rng(seed)
        yield make_row(objective, row, context, rng), rng


def one_by_one(objective, row, context, rng):
    return pack([objective.example(document, context, rng) for document in row])


def windows(values):
    objective = objective_from(values)
    for k, stream in enumerate(documents()):
        rng, cursor = np.random.default_rng(k), Cursor(k % 5, k % 3, may_reverse=k % 2 == 0)
        yield objective._window(stream, cursor, (10, 11, 33, 128)[k % 4], Context(VOCABULARY), rng), rng


def released(case):
    return json.loads(Path(__file__).with_name("released_examples.json").read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_rows_made_at_once_and_one_document_at_a_time(case):
    assert digest(rows(CASES[case], validation.draw_row)) == released(case)
    assert digest(rows(CASES[case], one_by_one)) == released(case)


@pytest.mark.parametrize("case", WINDOWS)
def test_windows_with_memory(case):
    assert digest(windows(WINDOWS[case])) == released(case)


def test_no_built_in_objective_is_left_out():
    assert {*PLAIN, "mixture", "schedule"} == set(OBJECTIVES.built_in)

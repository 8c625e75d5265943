from dataclasses import asdict

import numpy as np
import pytest

from ambilm.example import pack
from ambilm.objectives import Context, objective_from
from ambilm.objectives.rearrangement import Choice, rearrange
from tests.objectives.samples import END, MASK, VOCABULARY, draws, make_document, slots

# From the paper's table: whether it masks, its n_bidir, its n_predict, and whether a tenth are plain text.
TABLE = {
    "nxtuni": (False, "none", lambda n, n_mask, n_bidir: n, False),
    "nxtpre": (False, "uniform", lambda n, n_mask, n_bidir: n - n_bidir, True),
    "mskuni": (True, "none", lambda n, n_mask, n_bidir: n_mask, False),
    "mskbi": (True, "all", lambda n, n_mask, n_bidir: n_mask, False),
    "hybuni": (True, "none", lambda n, n_mask, n_bidir: n, True),
    "hybpre": (True, "uniform", lambda n, n_mask, n_bidir: max(n - n_bidir, n_mask), True),
}


def test_worked_example():
    document = make_document(4)
    a, b, c, d = document.tokens
    example = rearrange([document], VOCABULARY, [Choice(np.array([2]), n_bidir=0, n_predict=5)])
    assert example.tokens.tolist() == [END, a, c, d, MASK]
    assert example.positions.tolist() == [0, 1, 3, 4, 2]
    assert example.targets["token"].label.tolist() == [a, b, d, END, b]
    assert slots(example).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", [*TABLE, "gpt2", {"name": "hybpre", "mask_rate": 1.0}], ids=str)
def test_a_row_made_at_once_equals_its_documents_made_one_by_one(name):
    objective, context, rng = objective_from(name), Context(VOCABULARY), np.random.default_rng(0)
    for seed in range(50):
        lengths = rng.choice([1, 2, 9, 40], rng.integers(1, 6))
        row = [make_document(n, first=100 * k + 10, ends=rng.random() < 0.5) for k, n in enumerate(lengths)]
        singly = np.random.default_rng(seed)
        expected = pack([objective.example(document, context, singly) for document in row])
        found = objective._row_example(row, context, np.random.default_rng(seed))
        np.testing.assert_equal(asdict(found), asdict(expected))


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("length", [1, 2, 9, 40])
def test_every_draw_follows_the_table(name, length):
    masks, attention, n_predict, sometimes_plain = TABLE[name]
    document = make_document(length)
    text, n = [END, *document.tokens, END], length + 1
    for example in draws(name, document, 60):
        hidden = example.positions[example.tokens == MASK].tolist()
        assert example.positions.tolist() == [p for p in range(n) if p not in hidden] + sorted(hidden)
        assert example.tokens.tolist() == [MASK if p in hidden else text[p] for p in example.positions]
        assert 0 not in hidden and (masks or not hidden)

        i, j = np.ogrid[1 : n + 1, 1 : n + 1]
        allowed = {"none": [0], "all": [n], "uniform": range(1, n + 1)}[attention]
        fits = [
            n_predict(n, len(hidden), n_bidir)
            for n_bidir in allowed
            if np.array_equal(example.visible(), j <= np.maximum(i, n_bidir))
        ]
        if sometimes_plain and not hidden and np.array_equal(example.visible(), j <= i):
            fits.append(n)
        at = slots(example).tolist()
        assert len(at) in fits and at == list(range(n - len(at), n))
        answers = [text[p] if p in hidden else text[p + 1] for p in example.positions[at]]
        assert example.targets["token"].label.tolist() == answers


def test_hybpre_draws_its_counts_at_the_stated_rates():
    examples = list(draws("hybpre", make_document(199), 3000))
    n_mask = np.array([(example.tokens == MASK).sum() for example in examples])
    n_bidir = np.array([example.visible()[0].sum() for example in examples])[n_mask > 0]
    assert (n_mask == 0).mean() == pytest.approx(0.1, abs=0.015)
    assert n_mask[n_mask > 0].mean() == pytest.approx(199 * 0.15, rel=0.01)
    assert n_mask[n_mask > 0].var() == pytest.approx(199 * 0.15 * 0.85, rel=0.1)
    assert (n_bidir.min(), n_bidir.max()) == (1, 200)
    assert np.quantile(n_bidir, [0.25, 0.5, 0.75]) == pytest.approx([50, 100, 150], abs=6)


def test_gpt2_is_plain_next_token_prediction():
    document = make_document(6)
    (example,) = draws("gpt2", document, 1)
    assert example.tokens.tolist() == [END, *document.tokens]
    assert example.targets["token"].label.tolist() == [*document.tokens, END]
    assert np.array_equal(example.visible(), np.tri(7, dtype=bool))


def test_mask_rate_moves_linearly():
    values = {"name": "mskbi", "mask_rate": 0.4, "final_mask_rate": 0.1}
    for progress, rate in ((0, 0.4), (0.5, 0.25), (1, 0.1)):
        counts = [len(slots(example)) for example in draws(values, make_document(500), 40, progress=progress)]
        assert np.mean(counts) / 500 == pytest.approx(rate, abs=0.012)

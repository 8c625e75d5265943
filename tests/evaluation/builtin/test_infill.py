"""A random model is almost never right, so each test first makes texts in which its guess is the answer."""

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.evaluation.builtin.infill import InfillConfig, draw_gaps, infill
from ambilm.evaluation.texts import Text
from ambilm.pipelines.tokenizer import Tokenizer
from tests.corpora import make_texts
from tests.evaluation.references import GAPS, encode, moved_mask, next_token_loss
from tests.runs.stored import checkpoint, tokenizer

SPECIAL = tokenizer().vocabulary.special


def measure(model, **settings):
    return infill(model, InfillConfig.parse(settings))


def likeliest(chances):
    return [token for token in chances.argsort(descending=True).tolist() if token not in SPECIAL]


@pytest.fixture
def plant(monkeypatch):
    """Write `guess(tokens, at)` into one place of each text. It may be a byte that no file could hold."""

    def plant(guess):
        texts = [encode(text)[:4] for text in make_texts(3)]
        for at, tokens in enumerate(texts):
            tokens[at] = guess(tokens, at)
        documents = [Text(np.array(tokens), 1) for tokens in texts]
        monkeypatch.setattr("ambilm.evaluation.builtin.infill.read_documents", lambda *_: lambda: [documents])
        accuracy = np.mean([guess(tokens, at) == tokens[at] for tokens in texts for at in range(4)])
        assert 0.25 <= accuracy < 1
        return texts, accuracy

    return plant


@pytest.mark.parametrize("presets", GAPS)
def test_direct_infilling(model_of, plant, presets):
    model = model_of(*presets.split())
    _, accuracy = plant(lambda tokens, at: likeliest(GAPS[presets](model, tokens, at))[0])
    result = measure(model, gaps=9)
    assert (result["metrics"]["accuracy"], result["items"]) == (pytest.approx(accuracy), 12)


@pytest.mark.parametrize("r_bidir", [0, 0.5, 1])
def test_a_prefix_model_fills_under_any_share_of_bidirectional_slots(model_of, plant, r_bidir):
    model = model_of("hybpre")
    _, accuracy = plant(lambda tokens, at: likeliest(moved_mask(model, tokens, at, r_bidir))[0])
    metrics = measure(model, gaps=4, r_bidir="0,0.5,1")["metrics"]
    assert metrics[f"r_bidir_{r_bidir}/accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize(("preset", "r_bidir"), [("nxtuni", 0), ("nxtpre", 1)])
def test_full_sequence_scoring_lets_a_causal_model_choose(model_of, plant, preset, r_bidir):
    model, proposer = model_of(preset), model_of("mskbi")

    def candidates(tokens, at):
        return likeliest(moved_mask(proposer, tokens, at, 1))[:5]

    def guess(tokens, at):
        def loss(token):
            return next_token_loss(model, [*tokens[:at], token, *tokens[at + 1 :]], 0, r_bidir * at)

        return min(candidates(tokens, at), key=loss)

    texts, accuracy = plant(guess)
    recall = np.mean([tokens[at] in candidates(tokens, at) for tokens in texts for at in range(4)])
    full = {"scoring": "full", "candidates": proposer.stored.name, "top_k": 5, "r_bidir": r_bidir}
    result = measure(model, gaps=4, **full)
    metrics = result["metrics"]
    assert result["kind"] == "exact"
    assert (metrics["accuracy"], metrics["candidate_recall"]) == pytest.approx((accuracy, recall))


def test_one_document_gives_a_warning_and_an_error_over_its_gaps(model_of, data, capsys):
    assert "accuracy_stderr" in measure(model_of("mskbi"), data=data, limit=1, gaps=3)["metrics"]
    assert "few gaps (3)" in capsys.readouterr().err


def test_gaps_are_uniform_and_belong_to_their_text():
    texts = [Text(np.arange(start, start + 10), 10) for start in range(3000)]
    gaps = draw_gaps(texts, 4, 1, seed=0)
    assert np.bincount([gap.answer - gap.document for gap in gaps]) / 3000 == pytest.approx(0.1, abs=0.025)
    assert all(len(gap.tokens) == 4 for gap in gaps)
    answers = [gap.answer for gap in gaps[:50]]
    assert [gap.answer for gap in draw_gaps(texts[49::-1], 9, 1, seed=0)] == answers[::-1]
    assert [gap.answer for gap in draw_gaps(texts[:50], 4, 1, seed=1)] != answers


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("nxtuni", {}, "Use --scoring full --candidates"),
        ("nxtuni", {"scoring": "full"}, "Name a masked model"),
        ("mskbi", {"scoring": "full"}, "Use --scoring direct"),
        ("mskbi", {"r_bidir": 0.5}, "Use --r-bidir 1"),
        ("hybuni", {"r_bidir": 1}, "Use --r-bidir 0"),
        ("hybuni", {"top_k": 4}, "Add --scoring full"),
    ],
)
def test_a_method_that_does_not_suit_is_refused_with_the_one_that_does(
    model_of, data, preset, settings, message
):
    with pytest.raises(UserError, match=message):
        measure(model_of(preset), data=data, **settings)


def test_candidates_need_a_masked_model_with_the_same_tokenizer(model_of, data, tmp_path):
    other = checkpoint(tmp_path, "mskbi")
    Tokenizer.train(make_texts(), 270).save(other / "tokenizer")
    for name, message in ((other, "another tokenizer"), (model_of("nxtpre").stored.name, "cannot propose")):
        with pytest.raises(UserError, match=message):
            measure(model_of("nxtuni"), data=data, scoring="full", candidates=name)

"""What `fim` and `ul2` draw, and the tokens and room that they ask for."""

import ast
from collections import Counter

import numpy as np
import pytest

import ambilm
from ambilm.objectives import objective_from
from ambilm.objectives.validation import check_example
from ambilm.runs.presets import load_config
from tests.objectives.samples import END, VOCABULARY, draws, make_document
from tests.paths import ROOT


def spelled(name, example, **values):
    """The inputs and then the last label, with the objective's own tokens by name."""
    names = objective_from({"name": name, **values}).needs().tokens
    tokens = [*example.tokens.tolist(), int(example.targets["token"].label[-1])]
    return [names[id - VOCABULARY.size] if id >= VOCABULARY.size else id for id in tokens]


def test_fim_cuts_half_of_the_documents_at_uniform_places_in_both_orders():
    document, kinds, lengths = make_document(30), Counter(), []
    text = document.tokens.tolist()
    for example in draws("fim", document, 4000):
        tokens, targets = spelled("fim", example), example.targets["token"]
        assert targets.at[:, 0].tolist() == list(range(len(example))) == example.reveal.tolist()
        assert targets.label[:-1].tolist() == example.tokens[1:].tolist()
        if "<fim:middle>" not in tokens:
            assert tokens == [END, *text, END]
            kinds["plain"] += 1
            continue
        assert tokens[:2] == [END, "<fim:prefix>"] and tokens[-1] == "<fim:end>"
        suffix_at, middle_at = tokens.index("<fim:suffix>"), tokens.index("<fim:middle>")
        prefix, suffix, last = (
            tokens[2:suffix_at],
            tokens[suffix_at + 1 : middle_at],
            tokens[middle_at + 1 : -1],
        )
        assert prefix + last + suffix == text
        kinds["prefix first" if prefix else "suffix first"] += 1
        lengths.append(len(suffix))
    # An empty prefix, 6.3% of them, looks as if the suffix came first.
    assert [kinds[k] / 4000 for k in ("plain", "prefix first", "suffix first")] == pytest.approx(
        [0.5, 0.234, 0.266], abs=0.02
    )
    assert np.mean(lengths) == pytest.approx(10, abs=0.5)


def restored(tokens):
    """The mode, the document with each sentinel replaced by its span, and the spans."""
    body = tokens[2:-1]
    second = [index for index, token in enumerate(body) if token == "<ul2:0>"][1]
    spans = {}
    for token in body[second:]:
        if isinstance(token, str):
            span = spans[token] = []
        else:
            span.append(token)
    return (
        tokens[1],
        [id for token in body[:second] for id in spans.get(token, [token])],
        list(spans.values()),
        second + 2,
    )


@pytest.mark.parametrize(
    ("denoiser", "mode"), [((3, 0.15), "R"), ((8, 0.15), "R"), ((8, 0.5), "X"), ((64, 0.15), "X")]
)
def test_a_denoiser_hides_its_share_in_spans_of_its_mean_length(denoiser, mode):
    document, values, hidden = make_document(853), {"denoisers": [denoiser], "suffix_rate": 0}, np.zeros(853)
    for example in draws({"name": "ul2", **values}, document, 100):
        found, text, spans, prefix = restored(tokens := spelled("ul2", example, **values))
        assert (found, text, tokens[-1]) == (f"<ul2:{mode}>", document.tokens.tolist(), "<ul2:end>")
        assert sum(map(len, spans)) == round(853 * denoiser[1]) and all(spans)
        assert np.mean([*map(len, spans)]) == pytest.approx(denoiser[0], rel=0.02)
        slots = np.arange(len(example))
        assert np.array_equal(example.visible(), slots <= np.maximum(slots, prefix - 1)[:, None])
        assert example.targets["token"].at[:, 0].tolist() == slots[prefix:].tolist()
        hidden += np.isin(document.tokens, np.concatenate(spans))
    assert hidden[:426].sum() == pytest.approx(hidden[427:].sum(), rel=0.25)


def test_a_fifth_of_ul2s_documents_lose_a_suffix_of_a_quarter():
    document = make_document(200)
    found = [restored(spelled("ul2", example)) for example in draws("ul2", document, 1500)]
    shares = Counter(mode for mode, *_ in found)
    assert [shares[f"<ul2:{m}>"] / 1500 for m in "RXS"] == pytest.approx([0.8 / 3, 1.6 / 3, 0.2], abs=0.035)
    suffixes = [spans for mode, _, spans, _ in found if mode == "<ul2:S>"]
    assert all(span[-1] == document.tokens[-1] for [span] in suffixes)
    assert np.mean([len(span) for [span] in suffixes]) == pytest.approx(50, abs=5)


@pytest.mark.parametrize("denoiser", [(1, 0.5), (1, 0.9), (3, 0.5)])
def test_the_room_that_ul2_asks_for_is_enough(denoiser):
    objective = objective_from(values := {"name": "ul2", "denoisers": [denoiser], "sentinels": 2})
    for document in map(make_document, range(1, 80)):
        for example in draws(values, document, 3):
            check_example(objective, example, document, VOCABULARY, objective.needs().tokens)


def test_fim_uses_only_public_names_and_the_registry():
    tree = ast.parse((ROOT / "ambilm/objectives/causal/fim.py").read_text())
    imported = {
        alias.name
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ambilm")
        for alias in node.names
    }
    assert imported - set(ambilm.__all__) == {"OBJECTIVES"}


def test_a_model_gains_the_tokens_and_the_positions_and_keeps_those_of_its_origin():
    first = load_config("tiny", "ul2").model_spec(300, 64)
    assert (first.vocab_size, first.output_size, first.max_positions) == (404, 404, 64 + 1 + 21)
    second = load_config("tiny", "fim").model_spec(300, 64, origin=first)
    assert second.added_tokens[:104] == first.added_tokens and second.added_tokens[104] == "<fim:prefix>"
    assert (second.vocab_size, second.max_positions) == (408, 65)
    with pytest.raises(ambilm.UserError, match=r"which ul2 makes up to 86, .* --seq-len 48,"):
        load_config("tiny", "ul2", {"model": {"max_positions": 64, "positions": "learned"}}).model_spec(
            300, 64
        )
    assert (
        load_config("tiny", "ul2", {"model": {"max_positions": 64}}).model_spec(300, 64).max_positions == 86
    )


def test_show_spells_their_tokens():
    [drawn] = ambilm.show("ul2", "The cat sat on the warm red mat")
    assert "<ul2:0>" in drawn.inputs() and drawn.predictions()[-1] == "<ul2:end>"

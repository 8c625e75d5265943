"""Every kind of score, against its definition."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, perplexity
from ambilm.example import pack
from ambilm.exporting.export import export
from ambilm.inference.model import load
from ambilm.inference.scoring import Passage, Scorer, windows
from ambilm.objectives import objective_from
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.masker import Masker
from tests.corpora import make_corpus, make_texts, write_jsonl
from tests.evaluation.references import (
    END,
    GAPS,
    dense,
    encode,
    masked,
    moved_mask,
    next_token_loss,
    unilm_next,
    xlnet_next,
)
from tests.runs.stored import checkpoint, tokenizer

TEXT = "The old dog sees a bird and then the river."
TOKENS = encode(TEXT)
LONG = " ".join(make_texts(9))


def measure(model, **settings):
    return perplexity(model, PerplexityConfig.parse(settings))


def total(result):
    return math.log(next(iter(result["metrics"].values()))) * result["tokens"]


@pytest.fixture
def file_of(tmp_path):
    return lambda *texts: write_jsonl(tmp_path / "texts.jsonl", texts)


@pytest.mark.parametrize("preset", ["nxtuni", "nxtpre", "hybuni", "hybpre", "gpt2", "gpt-bert"])
def test_each_document_is_scored_alone_after_the_start_token(model_of, texts, data, preset):
    model = model_of(preset)
    result = measure(model, data=data)
    nats, counts = [next_token_loss(model, encode(text)) for text in texts], [*map(len, map(encode, texts))]
    assert (result["kind"], result["tokens"], result["documents"]) == ("exact", sum(counts), len(texts))
    assert next(iter(result["metrics"].values())) == pytest.approx(
        math.exp(sum(nats) / sum(counts)), rel=1e-5
    )


def test_bits_are_per_byte_and_not_per_character(model_of, file_of):
    text, model = "Un café près de 東京.", model_of("nxtuni")
    bits = next_token_loss(model, encode(text)) / math.log(2)
    assert measure(model, data=file_of(text))["metrics"]["bits_per_byte"] == pytest.approx(bits / 25, 1e-5)


def test_the_standard_error_is_that_of_resampling_documents(model_of, file_of):
    model, texts = model_of("nxtuni"), [text for text in make_texts(80) if len(encode(text)) <= 45]
    nats, counts = np.array([(next_token_loss(model, encode(t)), len(encode(t))) for t in texts]).T
    draws = np.random.default_rng(0).integers(len(texts), size=(4000, len(texts)))
    spread = np.exp(nats[draws].sum(1) / counts[draws].sum(1)).std()
    assert measure(model, data=file_of(*texts))["metrics"]["perplexity_stderr"] == pytest.approx(spread, 0.05)


def test_a_suffix_follows_a_partly_bidirectional_prefix(model_of, file_of):
    model, first = model_of("hybpre"), len(TOKENS) - round(0.2 * len(TOKENS))
    result = measure(model, data=file_of(TEXT), suffix=0.2, r_bidir="0,0.5,1")
    assert result["tokens"] == len(TOKENS) - first
    assert result["bytes"] == len(tokenizer().decode(TOKENS[first:]))
    for share in (0, 0.5, 1):
        expected = next_token_loss(model, TOKENS, first, round(share * first)) / result["tokens"]
        assert result["metrics"][f"r_bidir_{share}/loss"] == pytest.approx(expected, abs=1e-5)
    assert result["metrics"]["loss"] == result["metrics"]["r_bidir_0/loss"]


@pytest.mark.parametrize(
    ("length", "first", "window", "stride"), [*itertools.product((1, 8, 9, 30), (0, 7), (8,), (1, 3, 8))]
)
def test_windows_score_each_token_once(length, first, window, stride):
    passages = windows(np.arange(length), first, window, stride)
    assert [token for p in passages for token in p.tokens[p.first :]] == [*range(first, length)]
    assert all(len(p.tokens) == min(window, length) for p in passages)


def test_a_long_document_is_read_in_overlapping_windows(model_of, file_of):
    model, tokens = model_of("nxtuni"), encode(LONG)
    expected = next_token_loss(model, tokens[:20])
    for start in range(20, len(tokens), 15):
        stop = min(start + 15, len(tokens))
        expected += next_token_loss(model, tokens[stop - 20 : stop], 20 - (stop - start))
    result = measure(model, data=file_of(LONG), window=20, stride=15)
    assert (result["tokens"], total(result)) == (len(tokens), pytest.approx(expected, 1e-5))


def test_pseudo_likelihood_keeps_context_on_both_sides_in_a_long_document(model_of, file_of):
    model, text = model_of("mskbi"), " ".join(make_texts(2))
    tokens, expected = encode(text), 0
    for at, token in enumerate(tokens):  # Windows of 8 move by 4, and each scores its middle 4.
        start = min(max((at - 2) // 4 * 4, 0), len(tokens) - 8)
        expected -= moved_mask(model, tokens[start : start + 8], at - start, 1)[token].item()
    result = measure(model, data=file_of(text), window=8, kind="pseudo")
    assert (result["tokens"], total(result)) == (len(tokens), pytest.approx(expected, 1e-5))


@pytest.mark.parametrize("stride", [32, 10])
def test_a_stream_is_scored_as_transformers_guide_does(gpt2, tmp_path, stride):
    (folder, reference), lines = gpt2, [" = Title = \n", " \n", *(f" {text} \n" for text in make_texts(5))]
    (tmp_path / "wiki.raw").write_text("".join(lines))
    tokens = torch.tensor([encode("\n\n".join(line if line.strip() else "" for line in lines))])
    nats = count = done = 0
    while done < tokens.shape[1]:
        start = done + stride - 32 if done else 0
        inputs = tokens[:, start : start + 32]
        labels = inputs.clone()
        labels[:, : max(done - start, 1)] = -100
        scored = int((labels != -100).sum())
        nats += reference(inputs, labels=labels).loss.item() * scored if scored else 0
        count, done = count + scored, start + 32
    result = measure(folder, data=tmp_path / "wiki.raw", stream=True, stride=stride)
    assert (result["tokens"], result["tokens_read"]) == (count, tokens.shape[1])
    assert total(result) == pytest.approx(nats, 1e-5)


@pytest.mark.parametrize("stream", [False, True])
def test_every_objective_is_asked_about_the_same_tokens(model_of, file_of, stream):
    results = [
        measure(model_of(*presets), data=file_of(" ".join(make_texts(4))), stream=stream)
        for presets in (["nxtuni"], ["bert-base"], ["diffusion"], ["xlnet-base"], ["bert-base", "unilm"])
    ]
    assert len({(each["window"], each["tokens"], each["bytes"]) for each in results}) == 1


def test_the_window_stays_within_the_length_that_was_trained(tmp_path, data):
    source = checkpoint(tmp_path / "source", "gpt2-small", seq_len=16)
    result = measure(source, data=data)
    assert result["window"] == 13
    exported = measure(export(source, tmp_path / "out").path, data=data)
    assert exported["metrics"] == pytest.approx(result["metrics"], 1e-4)


@pytest.mark.parametrize("presets", GAPS)
def test_pseudo_likelihood_hides_one_token_at_a_time(model_of, file_of, presets):
    model = model_of(*presets.split())
    result = measure(model, data=file_of(TEXT), kind="pseudo")
    expected = -sum(GAPS[presets](model, TOKENS, at)[token].item() for at, token in enumerate(TOKENS))
    assert total(result) == pytest.approx(expected, 1e-5)
    assert [*result["metrics"]] == ["pseudo_perplexity", "pseudo_bits_per_byte", "pseudo_loss"]


@pytest.mark.parametrize(
    ("presets", "r_bidir", "next_token"),
    [
        ("bert-base unilm", (), lambda model, first, at: unilm_next(model, None, TOKENS[:at])),
        ("bert-base unilm", 1, lambda model, first, at: unilm_next(model, TOKENS[:first], TOKENS[first:at])),
        ("xlnet-base", (), lambda model, first, at: xlnet_next(model, TOKENS[:first], TOKENS[first:at])),
        ("xlnet-base", 0, lambda model, first, at: xlnet_next(model, [], TOKENS[:at])),
    ],
)
def test_unilm_and_xlnet_read_left_to_right(model_of, file_of, presets, r_bidir, next_token):
    model = model_of(*presets.split())
    result = measure(model, data=file_of(TEXT), suffix=0.5, r_bidir=r_bidir)
    first = len(TOKENS) - result["tokens"]
    expected = -sum(next_token(model, first, at)[TOKENS[at]].item() for at in range(first, len(TOKENS)))
    assert (result["kind"], total(result)) == ("exact", pytest.approx(expected, 1e-5))


def toy(tmp_path, *presets):
    """A model that predicts only three ids, and every text of three of them."""
    model = load(checkpoint(tmp_path, *presets, output_size=3))
    return model, [list(text) for text in itertools.product(range(3), repeat=3)]


@pytest.mark.parametrize("r_bidir", [0, 0.5, 1])
@pytest.mark.parametrize("preset", ["hybpre", "unilm", "xlnet"])
def test_an_exact_likelihood_adds_up_to_one(tmp_path, preset, r_bidir):
    model, texts = toy(tmp_path, preset)
    passages = [Passage(np.array([*TOKENS[:4], *text]), 4) for text in texts]
    scores = Scorer(model, model.builder, "exact", 4096, r_bidir).score(passages, "")
    assert sum(math.exp(-score.loss) for score in scores) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("given", [0, 2])
def test_the_diffusion_bound_equals_enumeration_and_is_a_bound(tmp_path, given):
    model, texts = toy(tmp_path, "diffusion")
    places = range(given, given + 3)

    def loss_in(order, text):
        tokens = [*TOKENS[:given], *text]
        steps = (
            dense(model, [END, *masked(tokens, *order[done:])], 99)[at + 1, :3].log_softmax(0)[tokens[at]]
            for done, at in enumerate(order)
        )
        return -sum(steps).item()

    # The model's own process unmasks in a uniformly random order.
    losses = np.array([[loss_in(order, text) for order in itertools.permutations(places)] for text in texts])
    true_loss, bound = -np.log(np.exp(-losses).mean(1)), losses.mean(1)
    assert np.exp(-true_loss).sum() == pytest.approx(1)
    assert (bound >= true_loss).all()

    scorer = Scorer(model, model.builder, "bound", 4096, samples=1)
    for index in np.argsort(bound - true_loss)[-2:]:
        passage = Passage(np.array([*TOKENS[:given], *texts[index]]), given)
        # The scorer's draws: the loss of each set of masks, and how often it is drawn.
        seeds = {}
        for seed in range(900):
            (example,) = replace(scorer, seed=seed).examples(passage)
            seeds.setdefault(tuple(example.targets["token"].at[:, 0]), []).append(seed)
        expected = 0.0
        for hidden, found in seeds.items():
            chance = 1 / 3 / math.comb(3, len(hidden))
            assert len(found) / 900 == pytest.approx(chance, abs=0.05)
            expected += chance * replace(scorer, seed=found[0]).score([passage], "")[0].loss
        assert expected == pytest.approx(bound[index], abs=1e-5)
        estimate = replace(scorer, samples=500).score([passage], "")[0].loss
        assert estimate == pytest.approx(bound[index], 0.03)


@pytest.mark.parametrize(
    ("preset", "kinds"),
    [
        *((preset, "exact") for preset in ("nxtuni", "nxtpre", "gpt2")),
        *((preset, "exact pseudo") for preset in ("hybuni", "hybpre", "gpt-bert", "unilm", "xlnet")),
        *((preset, "within_word pseudo") for preset in ("mskuni", "mskbi", "bert", "spanbert", "mntp")),
        ("diffusion", "bound pseudo"),
    ],
)
def test_a_score_is_named_for_its_kind_or_refused(model_of, file_of, preset, kinds):
    model, data, best = model_of(preset), file_of(TEXT), kinds.split()[0]
    assert measure(model, data=data)["kind"] == best
    for kind, name in (
        ("exact", "perplexity"),
        ("bound", "perplexity_bound"),
        ("pseudo", "pseudo_perplexity"),
    ):
        if kind in kinds:
            result = measure(model, data=data, kind=kind)
            assert (result["kind"], next(iter(result["metrics"]))) == (kind, name)
        else:
            with pytest.raises(UserError, match=f"Use --kind {best}"):
                measure(model, data=data, kind=kind)


@pytest.mark.parametrize(("step", "kind"), [(25, "exact"), (26, "within_word"), (100, "within_word")])
def test_a_checkpoint_in_a_schedule_is_scored_as_its_phase_taught(tmp_path, data, step, kind):
    phases = [{"objective": "nxtuni", "share": 0.25}, {"objective": "mskbi", "share": 0.75}]
    source = checkpoint(tmp_path, {"objective": {"name": "schedule", "phases": phases}}, step=step)
    result = measure(source, data=data, limit=1)
    assert (result["kind"], result["step"]) == (kind, step)


def test_a_corpus_gives_its_held_out_documents_whole_and_once(model_of, tmp_path, file_of):
    """Its rows are far shorter than its documents, and all of it is held in one shard."""
    corpus = make_corpus(tmp_path / "corpus", seq_len=16, documents=60, holdout=0.2)
    held = {tokenizer().decode(document.tokens) for document in Corpus.open(str(corpus)).documents("holdout")}
    texts = [text for text in make_texts(60) if text in held]
    found, expected = (measure(model_of("nxtuni"), data=each) for each in (corpus, file_of(*texts)))
    assert found["tokens"] == Corpus.open(str(corpus)).tokens("holdout")
    assert found["metrics"] == pytest.approx(expected["metrics"], 1e-5)


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("nxtuni", {"suffix": 0.2, "r_bidir": 1}, "never read a bidirectional prefix"),
        ("hybpre", {"r_bidir": 1}, "Add --suffix"),
        ("mskbi", {"suffix": 0.2, "r_bidir": 1}, "this one is given_length"),
        ("nxtuni", {"samples": 4}, "--samples is for"),
        ("nxtuni", {"window": 49}, "at most 48"),
        ("nxtuni", {"window": 8, "stride": 9}, "would skip text"),
        ("nxtuni", {"stream": True, "suffix": 0.2}, "a stream has no documents"),
        ("nxtuni", {"data": None}, "Give --data"),
        ("nxtuni", {"text_field": "body"}, "no field 'body'"),
    ],
)
def test_what_makes_no_sense_is_refused(model_of, data, preset, settings, message):
    with pytest.raises(UserError, match=message):
        measure(model_of(preset), **{"data": data} | settings)


def test_diverged_weights_give_no_number(tmp_path, data):
    model = load(checkpoint(tmp_path, "nxtuni"))
    model.transformer.final_norm.weight.data[0] = math.nan
    with pytest.raises(AmbilmError, match="not finite"):
        measure(model, data=data)


def test_the_validation_and_test_parts_divide_the_held_out_documents(model_of, corpus, data):
    """And a trial's validation loss reads the same half as its evaluation."""
    model = model_of("nxtuni")
    for source in (data, str(corpus)):
        whole, *parts = (measure(model, data=source, part=part) for part in ("all", "validation", "test"))
        assert sum(map(total, parts)) == pytest.approx(total(whole), rel=1e-6)
        assert [part["documents"] for part in parts] == [-(-whole["documents"] // 2), whole["documents"] // 2]
    masker = Masker(CorpusMix([(Corpus.open(corpus), 1.0)]), objective_from("nxtuni"))
    for name, result in zip(("validation", "test"), parts, strict=True):
        labels = pack(masker.holdout(1000, part=name)).targets["token"].label
        assert (labels != END).sum() == result["tokens"]

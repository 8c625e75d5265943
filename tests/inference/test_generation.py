"""Writing with the cache, against transformers' `generate` and against passes without a cache."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from ambilm.errors import UserError
from ambilm.inference.config import GenerationConfig
from ambilm.inference.model import load
from tests.evaluation.references import END, dense, encode, masked, stock, unilm_next, xlnet_next
from tests.runs.stored import checkpoint, tokenizer

PROMPTS = ("The old dog", "A", "The river and then the small red bird sees")
SPECIAL = [*tokenizer().vocabulary.special]
BANNED = [token for token in SPECIAL if token != END]


def written(model, texts, **settings):
    config = GenerationConfig.parse(settings)
    prompts = [model.prompt(tokenizer().encode(text), config.r_bidir) for text in texts]
    return [tokens.tolist() for tokens in model.complete(prompts, config)]


def stock_written(model, tokens, count, beams):
    options = {
        "num_beams": beams,
        "early_stopping": beams > 1,
        "suppress_tokens": BANNED,
        "pad_token_id": END,
    }
    inputs = torch.tensor([tokens])
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, **options)
    return [token for token in output[0, len(tokens) :].tolist() if token != END]


def best(chances, banned=BANNED):
    return int(chances.index_fill(0, torch.tensor(banned), -torch.inf).argmax())


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("presets", [["nxtuni"], ["modern", "hybuni"]])
def test_prompts_side_by_side_give_what_transformers_gives_each(model_of, presets, beams):
    model = model_of(*presets)
    expected = [stock_written(stock(model), [END, *encode(text)], 8, beams) for text in PROMPTS]
    assert written(model, PROMPTS, max_tokens=8, beams=beams) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_texts_that_end_early_compete_as_in_transformers(tmp_path, beams):
    """With five tokens to choose from, the end token comes up often."""
    model = load(checkpoint(tmp_path / "model", "bert-base", "nxtuni", output_size=7))
    texts = [f"{first} {second}" for first in ("The", "A", "Red") for second in ("cat", "dog", "old", "and")]
    reference = stock(model)
    for module in (model.transformer.heads["token"].decoder, reference.cls.predictions.decoder):
        module.bias.data[END] += 1
    expected = [stock_written(reference, [END, *encode(text)], 6, beams) for text in texts]
    assert len({*map(len, expected)}) > 1
    assert written(model, texts, max_tokens=6, beams=beams) == expected


def test_a_model_from_elsewhere_is_prompted_without_a_start_token(gpt2):
    folder, reference = gpt2
    tokens = encode(PROMPTS[0])
    expected = tokenizer().decode([*tokens, *stock_written(reference, tokens, 5, 1)])
    assert load(folder).generate(PROMPTS[0], max_tokens=5) == expected


def test_samples_follow_transformers_temperature_top_k_and_top_p(model_of):
    model, count = model_of("nxtuni"), 600
    scores = dense(model, [END, *encode("A")])[-1:].float()
    scores[:, BANNED] = -torch.inf
    for warper in (
        transformers.TemperatureLogitsWarper(0.5),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warper(None, scores)
    expected = {token: chance for token, chance in enumerate(scores[0].softmax(0).tolist()) if chance}
    assert 1 < len(expected) < 6
    settings = {"max_tokens": 1, "temperature": 0.5, "top_k": 6, "top_p": 0.8}
    drawn = Counter((*written(model, ["A"], seed=seed, **settings)[0], END)[0] for seed in range(count))
    assert {token: times / count for token, times in drawn.items()} == pytest.approx(expected, abs=0.06)


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(model_of):
    def sample(texts, seed):
        return written(model_of("nxtuni"), texts, max_tokens=6, temperature=1, seed=seed)

    assert sample(PROMPTS, 1) == [sample([text], 1)[0] for text in PROMPTS] != sample(PROMPTS, 2)


@pytest.mark.parametrize(
    ("presets", "r_bidir", "next_token"),
    [
        ("hybpre", 1, lambda model, prompt, new: dense(model, [END, *prompt, *new], len(prompt))[-1]),
        ("gpt-bert", None, lambda model, prompt, new: dense(model, [END, *prompt, *new])[-1]),
        ("bert-base unilm", None, lambda model, prompt, new: unilm_next(model, None, prompt + new)),
        ("bert-base unilm", 1, unilm_next),
        ("xlnet-base", None, xlnet_next),
    ],
)
def test_the_cache_serves_every_way_of_stepping(model_of, presets, r_bidir, next_token):
    """A beam's score shows errors that greedy choice could hide, so the search is redone without a cache."""
    model, expected = model_of(*presets.split()), []
    for text in PROMPTS:
        beams = [(0.0, [])]
        for _ in range(4):
            grown = [
                (score + chance, [*new, token])
                for score, new in beams
                for token, chance in enumerate(next_token(model, encode(text), new).tolist())
                if token not in BANNED
            ]
            beams = sorted(grown, reverse=True)[:2]
        expected.append(beams[0][1])
    assert written(model, PROMPTS, max_tokens=4, beams=2, r_bidir=r_bidir) == expected


@pytest.mark.parametrize(("steps", "shares"), [(None, [1] * 5), (2, [2, 3]), (1, [5])])
def test_diffusion_unmasks_the_surest_places_first(model_of, steps, shares):
    model, prompt = model_of("diffusion"), encode(PROMPTS[0])
    tokens, hidden = [*prompt, *[0] * 5], set(range(len(prompt), len(prompt) + 5))
    for share in shares:
        chances = dense(model, [END, *masked(tokens, *hidden)], 99)[1:]
        for at in sorted(hidden, key=lambda at: -chances[at, best(chances[at])])[:share]:
            tokens[at] = best(chances[at])
            hidden.remove(at)
    assert written(model, PROMPTS[:1], max_tokens=5, steps=steps) == [tokens[len(prompt) :]]


def test_diffusion_samples_from_the_process_that_its_bound_describes(tmp_path):
    model = load(checkpoint(tmp_path, "diffusion", output_size=6))
    words, expected = (4, 5), np.zeros((2, 2))

    def chance(tokens, at, *hidden):
        logits = dense(model, [END, *masked(tokens, at, *hidden)], 99)[at + 1, [END, *words]]
        return logits.softmax(0)[1 + words.index(tokens[at])].item()

    for first in words:
        for second in words:
            text = [first, second]
            both = chance(text, 0, 1) * chance(text, 1) + chance(text, 1, 0) * chance(text, 0)
            expected[first - 4, second - 4] = both / 2
    drawn = np.zeros((2, 2))
    for seed in range(400):
        if len(tokens := written(model, [""], max_tokens=2, temperature=1, seed=seed)[0]) == 2:
            drawn[tokens[0] - 4, tokens[1] - 4] += 1 / 400
    assert expected.sum() > 0.2
    assert drawn == pytest.approx(expected, abs=0.06)


def test_masks_are_filled_as_transformers_fills_them(model_of):
    model, text = model_of("bert-base"), "The <mask> dog sees a <mask>."
    stock(model)
    pipeline = transformers.pipeline("fill-mask", f"{model.stored.name}-export", device="cpu")
    for mine, theirs in zip(model.fill(text), pipeline(text), strict=True):
        assert [token for token, _ in mine] == [tokenizer().token(each["token"]) for each in theirs]
        assert [chance for _, chance in mine] == pytest.approx([each["score"] for each in theirs], abs=1e-5)


@pytest.mark.parametrize(("preset", "shift"), [("mskbi", 1), ("diffusion", 1), ("mntp", 0)])
def test_generate_fills_a_mask(model_of, preset, shift):
    model, tokens = model_of(preset), encode("The old dog sees")
    at = len(encode("The old"))
    tokens[at] = best(dense(model, [END, *masked(tokens, at)], 99)[at + shift], SPECIAL)
    assert model.generate("The old [MASK] sees") == tokenizer().decode(tokens)


def test_writing_stops_with_a_warning_at_the_last_position(model_of, capsys):
    assert len(written(model_of("gpt2-small"), ["A" + " dog" * 44])[0]) == 3
    model_of("gpt2-small").generate("A" + " dog" * 44)
    assert "stopped after 3 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("preset", "text", "settings", "message"),
    [
        ("mskbi", "The dog", {}, "write <mask> in the text"),
        ("nxtuni", "The <mask>", {}, "a text to continue"),
        ("nxtuni", "The dog", {"r_bidir": 1}, "Use --r-bidir 0"),
        ("nxtuni", "The dog", {"steps": 2}, "--steps is for filling masks"),
        ("nxtuni", "The dog", {"top_p": 0.9}, "Add --temperature"),
        ("nxtuni", "The dog", {"beams": 2, "temperature": 1}, "either --beams or --temperature"),
        ("nxtuni", "The dog", {"beam": 2}, "Did you mean 'beams'"),
        ("nxtuni", " dog" * 60, {}, "no room to write"),
        ("nxtuni", "\udce9", {}, "not valid Unicode"),
        ("mskbi", " dog" * 60 + " <mask>", {}, "Shorten it"),
        ("mskbi", "The <mask>", {"max_tokens": 3}, "leave out --beams and --max-tokens"),
        ("diffusion", "The dog", {"beams": 2}, "no beam search"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_a_model_cannot_write_is_refused(model_of, preset, text, settings, message):
    with pytest.raises(UserError, match=message):
        model_of(preset).generate(text, **settings)

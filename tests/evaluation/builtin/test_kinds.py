"""The within-word pseudo-likelihood, diffusion's exact likelihood, and BLiMP."""

import json
import math
import zipfile

import numpy as np
import pytest
import transformers

import ambilm
from ambilm.inference.scoring import Passage, Scorer
from tests.corpora import make_texts, write_jsonl
from tests.evaluation.references import CLS, END, SEP, dense, encode, masked, next_token_loss, stock
from tests.pipelines.test_tokenizer import KINDS, build
from tests.records.samples import unpack

TEXT = "The gardener's cats, unseen, like rivers."


def loss(model, folder, kind, **settings):
    data = write_jsonl(folder / "text.jsonl", [TEXT])
    result = ambilm.perplexity(model, ambilm.PerplexityConfig(data=data, kind=kind, **settings))
    name = next(name for name in result["metrics"] if "loss" in name)
    return result["kind"], name, result["metrics"][name] * result["tokens"]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_found_again_from_the_tokens_alone(kind):
    tokenizer = build(kind)
    for text in ("uncating the cat, thé unthe.", "the cat 我爱北京。 é!"):
        [document] = tokenizer.documents([text])
        assert tokenizer.word_starts(document.tokens).tolist() == document.word_start.tolist()


def test_within_word_masks_the_rest_of_the_word_as_transformers_divides_it(model_of, tmp_path):
    import torch

    model, tokens = model_of("bert-base"), encode("The gardeners unseen, liked rivers.")
    exported = transformers.AutoTokenizer.from_pretrained(stock(model).name_or_path)
    words = exported("The gardeners unseen, liked rivers.", add_special_tokens=False).word_ids()
    assert len(set(words)) == 7 < len(tokens)
    expected = 0.0
    for at, token in enumerate(tokens):
        hidden = [later for later in range(at, len(tokens)) if words[later] == words[at]]
        logits = stock(model)(torch.tensor([[CLS, *masked(tokens, *hidden), SEP]])).logits
        expected -= logits[0, at + 1].log_softmax(0)[token].item()
    for batch_tokens in (1, 4096):
        scorer = Scorer(model, model.builder, "within_word", batch_tokens)
        assert scorer.score([Passage(np.array(tokens), 0)], "")[0].loss == pytest.approx(expected, abs=1e-3)
    for kind in (None, "within-word"):
        assert loss(model, tmp_path, kind)[:2] == ("within_word", "within_word_pseudo_loss")


@pytest.mark.parametrize("presets", ["mskbi", "mskuni", "hybpre", "mntp", "diffusion", "xlnet-base"])
def test_within_word_differs_only_where_a_word_has_several_tokens(model_of, presets):
    model = model_of(presets)

    def both(text):
        passage = Passage(np.array(encode(text)), 0)
        scorers = (Scorer(model, model.builder, kind, 4096) for kind in ("pseudo", "within_word"))
        return [scorer.score([passage], "")[0].loss for scorer in scorers]

    assert len(encode(" the, the.")) == 4
    assert both(" the, the.")[0] == pytest.approx(both(" the, the.")[1], abs=1e-5)
    assert both(TEXT)[0] != pytest.approx(both(TEXT)[1], abs=1e-2)


def test_diffusions_exact_likelihood_reveals_the_text_from_the_left(model_of, tmp_path):
    model, tokens = model_of("diffusion"), encode(TEXT)
    steps = (dense(model, [END, *masked(tokens, *range(at, len(tokens)))], 99) for at in range(len(tokens)))
    expected = -sum(chances[at + 1, tokens[at]].item() for at, chances in enumerate(steps))
    for batch_tokens in (1, 4096):
        found = loss(model, tmp_path, "given_length", batch_tokens=batch_tokens)
        assert found == ("given_length", "loss_given_length", pytest.approx(expected, abs=1e-3))
    assert loss(model, tmp_path, None)[0] == "bound"


def test_it_is_a_distribution_over_the_texts_of_one_length(tmp_path):
    from tests.runs.stored import checkpoint

    model = ambilm.load(checkpoint(tmp_path, "diffusion", output_size=7))
    texts = [Passage(np.array(text), 0) for text in np.ndindex(7, 7, 7)]
    for kind, is_one in (("given_length", True), ("pseudo", False)):
        total = sum(math.exp(-s.loss) for s in Scorer(model, model.builder, kind, 4096).score(texts, ""))
        assert (total == pytest.approx(1, abs=1e-5)) == is_one


def test_of_several_kinds_a_model_gives_the_first_that_it_can(model_of, tmp_path):
    kinds = [
        loss(model_of(name), tmp_path, "exact,given_length,within_word")[0]
        for name in ("hybpre", "diffusion", "mskbi")
    ]
    assert kinds == ["exact", "given_length", "within_word"]
    with pytest.raises(ambilm.UserError, match="cannot give an exact likelihood conditioned on the length"):
        loss(model_of("mskbi"), tmp_path, "given_length")
    with pytest.raises(ambilm.UserError, match="Did you mean 'within_word'"):
        ambilm.PerplexityConfig.parse({"kind": "withinword"})


def minimal_pairs(task, count, seed):
    texts = [text.split(".")[0] + "." for text in make_texts(2 * count, seed)]
    return [
        {"sentence_good": a, "sentence_bad": b, "UID": task}
        for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]


@pytest.fixture
def blimp(tmp_path):
    """The publisher's archive with its clutter, the same unpacked, and the rows. One pair is a tie."""
    tasks = {"one": minimal_pairs("one", 9, 1), "two": minimal_pairs("two", 5, 2)}
    tasks["two"][0]["sentence_bad"] = tasks["two"][0]["sentence_good"]
    with zipfile.ZipFile(tmp_path / "BLiMP.zip", "w") as archive:
        archive.writestr("__MACOSX/data/._one.jsonl", b"\0\5\26\7")
        for name in ("two", "one"):
            archive.writestr(f"data/{name}.jsonl", "".join(json.dumps(row) + "\n" for row in tasks[name]))
        archive.extractall(tmp_path / "unpacked")
    return tmp_path / "BLiMP.zip", tmp_path / "unpacked", tasks


def test_blimp_as_one_file_an_archive_or_a_folder(model_of, blimp):
    model, (archive, folder, tasks) = model_of("nxtuni"), blimp

    def wins(row):
        good, bad = (next_token_loss(model, encode(row[key])) for key in ("sentence_good", "sentence_bad"))
        return good < bad

    def scored(data, **settings):
        return ambilm.zeroshot(model, ambilm.ZeroshotConfig(data=data, **settings))

    one, two = (np.mean([wins(row) for row in rows]) for rows in tasks.values())
    assert 0 < one < 1 and one != two
    assert scored(folder / "data/one.jsonl")["metrics"]["acc"] == pytest.approx(one)
    whole = scored(archive)
    expected = {"acc": (one + two) / 2, "centred_acc": one + two - 1, "one/acc": one, "two/acc": two}
    assert {name: whole["metrics"][name] for name in whole["higher_is_better"]} == pytest.approx(expected)
    assert whole["metrics"]["centred_acc_stderr"] == pytest.approx(2 * whole["metrics"]["acc_stderr"])
    assert [whole["baselines"][name]["value"] for name in ("acc", "centred_acc")] == [0.5, 0]
    assert len(unpack(whole, "centred_acc").counts) == 14
    assert scored(folder)["metrics"] == scored(folder / "data")["metrics"] == whole["metrics"]
    assert scored(archive, limit=3)["items"] == 6
    with pytest.raises(ambilm.UserError, match="Leave out --shots"):
        scored(archive, shots=1)


def test_the_centred_mean_uses_each_tasks_own_chance():
    from ambilm.evaluation.benchmarks.means import mean_accuracies

    def task(value, chance):
        return {"acc": ambilm.Metric(value, higher_is_better=True, baseline=chance)}

    tasks = {"two options": task(0.75, 0.5), "four": task(0.4, 0.25), "lambada": task(0.2, None)}
    assert mean_accuracies(tasks, ["lambada"])["centred_acc"].value == pytest.approx((0.5 + 0.2 + 0.2) / 3)
    assert "centred_acc" not in mean_accuracies(tasks)

"""Each baseline, against counts that are taken from the documents themselves."""

import json
import math
import shutil
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

import ambilm
from ambilm import Evaluation, InfillConfig, Metric, PerplexityConfig, Scores, UserError, ZeroshotConfig
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.runs.checkpoints import RECORD
from tests.corpora import make_corpus, write_jsonl
from tests.evaluation.references import encode
from tests.evaluation.test_commands import ambilm as command
from tests.finetuning.samples import write
from tests.records.samples import unpack
from tests.runs.stored import checkpoint, tokenizer

TEXTS = ["The old dog sees a bird and then the river. " * 7 + "Zoë", "A cat likes the small garden."]


def trained_on(folder, weights, preset="hybpre"):
    """A random model whose checkpoint says that it read these corpora."""
    mix = CorpusMix((Corpus.open(path), weight) for path, weight in weights.items())
    data = [asdict(each) for each in mix.identity()]
    record = json.loads((checkpoint(folder, preset, data=data) / RECORD).read_text())
    record["config"]["data"]["sources"] = [{"path": str(path), "weight": w} for path, w in weights.items()]
    (folder / RECORD).write_text(json.dumps(record))
    return folder


def counted(corpus):
    return Counter(token for each in Corpus.open(corpus).documents("train") for token in each.tokens.tolist())


def nats(counts, tokens):
    return -sum(math.log(max(counts[token], 1) / counts.total()) for token in tokens)


def values(result, name):
    assert {each["name"] for each in result["baselines"].values()} == {name}
    return {metric: each["value"] for metric, each in result["baselines"].items()}


@pytest.fixture(scope="module")
def model(corpus, tmp_path_factory):
    return ambilm.load(trained_on(tmp_path_factory.mktemp("model"), {corpus: 1}))


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "texts.jsonl", TEXTS)


@pytest.mark.parametrize(("kind", "prefix"), [("exact", ""), ("pseudo", "pseudo_")])
def test_each_scored_token_counts_once_by_its_training_frequency(model, corpus, file, kind, prefix):
    counts, tokens = counted(corpus), np.concatenate([encode(text) for text in TEXTS])
    assert len(encode(TEXTS[0])) > 48 and not all(counts[token] for token in tokens)
    loss = nats(counts, tokens) / len(tokens)
    bits = nats(counts, tokens) / math.log(2) / len("".join(TEXTS).encode())
    expected = {"perplexity": math.exp(loss), "bits_per_byte": bits, "loss": loss}
    found = values(ambilm.evaluate(model, PerplexityConfig(data=file, kind=kind)), "unigram")
    assert found == pytest.approx({prefix + name: value for name, value in expected.items()})


def test_a_sweep_of_suffixes_has_the_same_baselines_on_any_ranks_and_batch(model, corpus, file):
    tokens = np.concatenate([each[-round(len(each) * 0.2) :] for each in map(encode, TEXTS)])
    config = PerplexityConfig(data=file, suffix=0.2, r_bidir="0,1")
    found = values(result := ambilm.evaluate(model, config), "unigram")
    assert found.keys() == result["higher_is_better"].keys()
    assert (
        found["loss"] == found["r_bidir_1/loss"] == pytest.approx(nats(counted(corpus), tokens) / len(tokens))
    )
    divided = ambilm.evaluate(model.stored.name, config.model_copy(update={"batch_tokens": 1}), nproc=2)
    assert divided["baselines"] == result["baselines"]


def test_a_stream_leaves_out_the_first_token_of_each_window(model, corpus, tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXTS[0])
    tokens = [token for index, token in enumerate(encode(TEXTS[0])) if index % 10]
    result = ambilm.evaluate(model, PerplexityConfig(data=file, stream=True, window=10))
    assert values(result, "unigram")["loss"] == pytest.approx(nats(counted(corpus), tokens) / len(tokens))


def test_several_corpora_are_mixed_by_their_weights(corpus, file, tmp_path):
    other = make_corpus(tmp_path / "other", documents=20, seed=1)
    a, b, tokens = counted(corpus), counted(other), np.concatenate([encode(text) for text in TEXTS])
    shares = [max(a[t] / a.total() / 4 + b[t] / b.total() * 3 / 4, 1 / (a + b).total()) for t in tokens]
    result = ambilm.evaluate(trained_on(tmp_path / "m", {corpus: 1, other: 3}), PerplexityConfig(data=file))
    assert values(result, "unigram")["loss"] == pytest.approx(-np.log(shares).mean())


@pytest.mark.parametrize("fate", ["gone", "replaced", "damaged"])
def test_without_its_corpus_a_model_is_scored_beside_a_uniform_guess(corpus, file, tmp_path, capsys, fate):
    copy, config = shutil.copytree(corpus, tmp_path / "copy"), PerplexityConfig(data=file)
    before = ambilm.evaluate(folder := trained_on(tmp_path / "model", {copy: 1}), config)
    if fate == "damaged":
        (copy / "unigram.npy").unlink()
    else:
        shutil.rmtree(copy)
    if fate == "replaced":
        make_corpus(copy, documents=20, seed=1)
    after = ambilm.evaluate(folder, config)
    assert values(after, "chance")["perplexity"] == pytest.approx(301)
    assert "its baseline is a uniform guess" in capsys.readouterr().err
    of_the_corpus = dict.fromkeys(["baselines", "trained_on", "packed_scores"])
    assert after | of_the_corpus == before | of_the_corpus
    assert (unpack(after, "loss").totals == unpack(before, "loss").totals).all()
    assert values(ambilm.evaluate(folder, PerplexityConfig(data=corpus, limit=1)), "unigram")


def test_a_model_from_elsewhere_has_a_uniform_guess(gpt2, file):
    result = ambilm.evaluate(gpt2[0], PerplexityConfig(data=file))
    assert values(result, "chance")["perplexity"] == pytest.approx(gpt2[1].config.vocab_size)


def test_infilling_guesses_the_commonest_tokens(model, model_of, corpus, data, texts):
    answers = np.concatenate([encode(text) for text in texts])  # every token becomes a gap
    commonest = [token for token, _ in counted(corpus).most_common(3)]
    one, three = (np.isin(answers, commonest[:k]).mean() for k in (1, 3))
    assert 0 < one < three
    swept = ambilm.evaluate(model, InfillConfig(data=data, gaps=99, r_bidir="0,1"))
    names = ("accuracy", "r_bidir_0/accuracy", "r_bidir_1/accuracy")
    assert values(swept, "unigram") == pytest.approx(dict.fromkeys(names, one))
    full = InfillConfig(data=data, gaps=99, scoring="full", top_k=3)
    found = values(ambilm.evaluate(model, full), "unigram")
    assert found == pytest.approx({"accuracy": one, "candidate_recall": three})
    ordinary = 301 - len(tokenizer().vocabulary.special)
    found = values(ambilm.evaluate(model_of("hybpre"), full), "chance")
    assert found == pytest.approx({"accuracy": 1 / ordinary, "candidate_recall": 3 / ordinary})


def test_chance_is_the_mean_over_the_questions_that_were_asked(model, tmp_path):
    rows = [{"context": "The", "choices": [*"abcde"[:count]], "answer": 0} for count in (2, 4, 5)]
    file = write(tmp_path / "questions.jsonl", rows)
    result = ambilm.evaluate(model, ZeroshotConfig(data=file, limit=2))
    assert values(result, "chance") == {"acc": 0.375, "acc_norm": 0.375}
    out = command("eval", "zeroshot", model.stored.name, "--data", file, "--limit=2")[1]
    assert out.count("(chance baseline 0.3750)") == 2


def test_a_last_word_has_a_unigram_perplexity_and_no_chance(model, corpus, tmp_path):
    file = write_jsonl(tmp_path / "lambada.jsonl", ["The old dog", "A cat sees Zoë"])
    loss = nats(counted(corpus), [*encode(" dog"), *encode(" Zoë")]) / 2
    found = values(ambilm.evaluate(model, ZeroshotConfig(data=file)), "unigram")
    assert found == pytest.approx({"perplexity": math.exp(loss)}, rel=1e-5)


class Own(Evaluation):
    gives: bool = False
    detail: bool = False

    def score(self, model, inputs):
        metrics = {"plain": Metric(1.0, higher_is_better=True)}
        if self.gives:
            metrics["mean"] = Metric.mean([0, 1], higher_is_better=True, baseline=np.float32(0.25))
            metrics["error"] = Metric(3, higher_is_better=False, baseline=0, baseline_name="majority")
        return Scores(metrics, {"baselines": {"plain": "my own"}} if self.detail else {})


def test_a_users_evaluation_gives_baselines_only_through_its_metrics(model):
    assert json.loads(json.dumps(ambilm.evaluate(model, Own(gives=True))))["baselines"] == {
        "mean": {"value": 0.25, "name": "chance"},
        "error": {"value": 0.0, "name": "majority"},
    }
    assert ambilm.evaluate(model, Own())["baselines"] == {}
    with pytest.raises(UserError, match="itself stores 'baselines'"):
        ambilm.evaluate(model, Own(detail=True))


@pytest.mark.parametrize("bad", [{"baseline": math.nan}, {"baseline": [0.5]}, {"baseline_name": "random"}])
def test_a_bad_baseline_is_refused(bad):
    with pytest.raises(UserError, match="baseline"):
        Metric(1.0, higher_is_better=True, **bad)

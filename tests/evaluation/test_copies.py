"""Copies are one sample, lie in one split, and are no test of a model that was trained on them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import ambilm
from ambilm import InfillConfig, PerplexityConfig, UserError, ZeroshotConfig
from ambilm.evaluation.results import identified, with_copies_as_one
from ambilm.pipelines.corpus.copies import held_out
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.records.result import Result
from ambilm.stats.paired import estimate
from ambilm.stats.samples import cluster_of_items
from tests.corpora import WORDS, make_corpus, make_texts, write_jsonl
from tests.evaluation.builtin.test_zeroshot import ROWS, write
from tests.evaluation.references import encode
from tests.evaluation.test_baselines import trained_on
from tests.records.samples import unpack
from tests.runs.stored import tokenizer

TEXTS = [f"{first} {second} river" for first in WORDS for second in WORDS[:3]]


def prepared(folder, texts, holdout):
    source = write_jsonl(folder.with_suffix(".jsonl"), texts)
    ambilm.prepare(source, folder, tokenizer=tokenizer(), seq_len=32, holdout=holdout, workers=1, quiet=True)
    return Corpus.open(folder)


def stripped(documents):
    return [tokenizer().decode(each.tokens).strip() for each in documents]


def samples(result, metric):
    return len(set(cluster_of_items(unpack(result, metric))))


def test_no_text_of_a_corpus_lies_in_two_splits_or_two_parts(tmp_path):
    corpus = prepared(tmp_path / "data", [*TEXTS, *TEXTS, *(f" {text}\n" for text in TEXTS[::2])], 0.5)
    whole = list(corpus.documents("holdout"))
    assert set(stripped(whole)).isdisjoint(stripped(corpus.documents("train")))
    validation = stripped(held_out(corpus, "validation"))
    assert validation == stripped(whole[::2])
    others = stripped(whole[1::2])
    assert (
        others
        != stripped(held_out(corpus, "test"))
        == [each for each in others if each not in validation]
        != []
    )


def test_the_test_part_of_a_file_has_no_copy_of_the_validation_part(model_of, tmp_path):
    def documents(*texts):
        config = PerplexityConfig(data=write_jsonl(tmp_path / "texts.jsonl", texts), part="test")
        return ambilm.perplexity(model_of("nxtuni"), config)["tokens"]

    assert documents("A dog", "THE  river", "the river", "a small dog") == len(
        tokenizer().encode("a small dog")
    )
    with pytest.raises(UserError, match="Copies of validation documents do not count"):
        documents("A dog", "A dog")


@pytest.mark.parametrize(
    ("config", "metric"),
    [(PerplexityConfig, "loss"), (partial(InfillConfig, span=2), "perplexity_given_length")],
)
def test_copies_of_documents_add_no_precision(model_of, tmp_path, texts, config, metric):
    def scored(documents):
        return ambilm.evaluate(model_of("hybpre"), config(data=write_jsonl(tmp_path / "t.jsonl", documents)))

    once, thrice = scored(texts), scored(texts * 3)
    assert thrice["metrics"] == pytest.approx(once["metrics"], rel=1e-4)
    intervals = [estimate([unpack(result, metric)]) for result in (once, thrice)]
    assert intervals[0].high == pytest.approx(intervals[1].high, rel=1e-4)
    assert samples(scored([*texts, f"{texts[0].upper()}\n"]), metric) == len(texts)


def test_copies_of_a_question_are_one_sample_and_never_its_example(model_of, tmp_path):
    copy = {"context": ROWS[0]["context"].upper(), "choices": ROWS[0]["choices"][::-1], "answer": 2}
    data = write(tmp_path / "q.jsonl", *ROWS[:2], ROWS[1], copy)
    assert samples(ambilm.zeroshot(model_of("nxtuni"), ZeroshotConfig(data=data)), "acc") == 2
    _, questions = ZeroshotConfig(data=data, shots=2).read()
    assert all(each.options[0][0].lower().count(ROWS[0]["context"].lower()) == 1 for each in questions[::3])


def test_lm_evals_copies_are_one_sample_and_never_an_example(model_of, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval", reason="needs the zeroshot extra")
    from ambilm.evaluation.benchmarks.harness import Adapter

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = write(tmp_path / "rows.jsonl", *({"id": n, **ROWS[n % 2]} for n in range(8)))
    task = {
        "task": "twice",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"train": rows, "test": rows}, "cache_dir": str(tmp_path / "cache")},
        **{"training_split": "train", "test_split": "test", "output_type": "multiple_choice"},
        **{"doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    prompts, answer = [], Adapter.loglikelihood
    monkeypatch.setattr(
        Adapter,
        "loglikelihood",
        lambda self, asked: prompts.extend(r.args[0] for r in asked) or answer(self, asked),
    )
    result = ambilm.zeroshot(model_of("mskbi"), ZeroshotConfig(tasks=str(tmp_path / "task.yaml"), shots=4))
    too_long = sum(
        max(len(encode(f"{prompt} {each}")) for each in ROWS[0]["choices"]) > 45 for prompt in prompts[::3]
    )
    assert (samples(result, "acc"), result["truncated"]) == (2, too_long) and too_long
    for prompt in prompts:
        *examples, question = prompt.split("\n\n")
        assert len(examples) == 4 and not any(each.startswith(question) for each in examples)


def test_copies_of_pairs_and_of_queries_are_one_sample(model_of, tmp_path):
    pairs = [(*TEXTS[:2], 1), (TEXTS[1], TEXTS[0].upper(), 2), (*TEXTS[2:4], 3), (*TEXTS[4:6], 4)]
    rows = [dict(zip(("sentence1", "sentence2", "score"), pair, strict=True)) for pair in pairs]
    config = ambilm.SimilarityConfig(data=write(tmp_path / "pairs.jsonl", *rows))
    assert samples(ambilm.evaluate(model_of("nxtuni"), config), "spearman") == 3

    for name, texts in (("corpus", TEXTS[:3]), ("queries", ["A dog", "a  dog", "A river"])):
        write(
            tmp_path / f"{name}.jsonl", *({"_id": f"{name}{i}", "text": text} for i, text in enumerate(texts))
        )
    (tmp_path / "qrels").mkdir()
    judgments = "".join(f"queries{i}\tcorpus{i}\t1\n" for i in range(3))
    (tmp_path / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgments}")
    assert (
        samples(ambilm.evaluate(model_of("nxtuni"), ambilm.RetrievalConfig(data=tmp_path)), "ndcg_at_10") == 2
    )


@pytest.mark.parametrize("config", [PerplexityConfig, partial(PerplexityConfig, stream=True), InfillConfig])
def test_documents_that_were_trained_on_are_counted_and_earn_no_verdict(corpus, tmp_path, config):
    model = ambilm.load(trained_on(tmp_path / "model", {corpus: 1}))
    seen = stripped(Corpus.open(corpus).documents("train"))[:3]

    def scored(texts):
        return Result.from_dict(ambilm.evaluate(model, config(data=write_jsonl(tmp_path / "t.jsonl", texts))))

    unseen, mixed = scored(TEXTS[:5]), scored([*TEXTS[:5], *seen])
    assert (unseen.details["trained_on"], unseen.why_no_verdict) == (0, None)
    assert mixed.details["trained_on"] == 3 and "trained on" in mixed.why_no_verdict


def test_a_holdout_that_another_of_the_models_corpora_trains_on_is_refused(corpus, tmp_path):
    larger = prepared(tmp_path / "larger", [*make_texts(200), *TEXTS], holdout=0.5).location.path
    for weights in ({corpus: 1}, {corpus: 1, larger: 1}):
        model = trained_on(tmp_path / f"model{len(weights)}", weights)
        with pytest.raises(UserError, match=r"was trained on about \d+% of what .* holds out"):
            ambilm.perplexity(model, PerplexityConfig(data=larger))


def test_no_other_corpus_is_taken_while_the_models_own_is_lost(corpus, tmp_path):
    own, other = (
        shutil.copytree(corpus, tmp_path / "own"),
        make_corpus(tmp_path / "other", documents=30, seed=1),
    )
    model, config = trained_on(tmp_path / "model", {own: 1}), PerplexityConfig(data=other, limit=2)
    moved = own.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no longer at .* Put that corpus back"):
        ambilm.perplexity(model, config)
    assert ambilm.perplexity(model, PerplexityConfig(data=moved, limit=2))["documents"] == 2
    own.symlink_to(moved)
    assert ambilm.perplexity(model, config)["documents"] == 2


def test_a_baseline_keeps_its_score_on_each_item(corpus, tmp_path):
    model, data = (
        ambilm.load(trained_on(tmp_path / "model", {corpus: 1})),
        write_jsonl(tmp_path / "t.jsonl", TEXTS),
    )
    words = write(tmp_path / "q.jsonl", *({"context": "The", "continuation": word} for word in WORDS))
    for config in (PerplexityConfig(data=data), InfillConfig(data=data, span=2), ZeroshotConfig(data=words)):
        result = ambilm.evaluate(model, config)
        for metric, baseline in result["baselines"].items():
            items = unpack(result, metric).of_baseline()
            assert items.adds_up_to(baseline["value"]) and np.ptp(items.totals) > 0


def test_near_copies_with_ids_of_their_own_are_one_sample():
    metric = ambilm.Metric.mean([1, 1, 1, 1, 0, 0, 0, 0], higher_is_better=True)
    assert with_copies_as_one(identified(metric, np.arange(8), np.arange(8))).stderr == metric.stderr
    assert with_copies_as_one(identified(metric, np.arange(8), np.arange(8) // 4)).stderr == pytest.approx(
        0.5
    )

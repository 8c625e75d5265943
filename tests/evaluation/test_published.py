"""Imported models against published figures and against the libraries that they come from."""

import csv
import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import ambilm
from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, perplexity
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig, zeroshot
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.inference.model import load
from ambilm.inference.prompts import PromptScorer
from tests.evaluation.embeddings.test_scores import TREC
from tests.paths import PUBLIC_DATA

pytestmark = pytest.mark.slow

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def benchmark(name):
    if not (PUBLIC_DATA / name).exists():
        pytest.skip(f"{PUBLIC_DATA / name} is absent")
    return str(PUBLIC_DATA / name)


@pytest.fixture(scope="module")
def gpt2():
    return load(GPT2)


def test_gpt2_on_the_first_windows_of_wikitext(gpt2):
    result = perplexity(
        gpt2, PerplexityConfig(data=benchmark("wikitext-2/wiki.test.raw"), stream=True, limit=8)
    )
    assert result["metrics"]["perplexity"] == pytest.approx(33.644, abs=1e-3)


def test_gpt2_on_the_first_rows_of_piqa(gpt2):
    metrics = zeroshot(gpt2, ZeroshotConfig(data=benchmark("piqa"), limit=200))["metrics"]
    assert (metrics["acc"], metrics["acc_norm"]) == (0.6, 0.6)


def test_gpt2_scores_each_item_as_lm_evals_own_model_does(gpt2):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from ambilm.evaluation.benchmarks.harness import Adapter

    pairs = [
        (context, f" {continuation}")
        for name, count in (("piqa", 12), ("winogrande", 6), ("openbookqa", 3))
        for question in read_questions(benchmark(name))[1][:count]
        for context, continuation in question.options
    ]
    pairs += [("", "Hello there"), ("The United States of ", "America"), ("one two " * 520, "one")]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    theirs = HFLM(GPT2, device="cpu", dtype="float32").loglikelihood(requests)
    ours = Adapter(PromptScorer(ZeroshotConfig().scorer(gpt2))).loglikelihood(requests)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


@pytest.mark.parametrize("beams", [1, 3])
def test_gpt2_writes_what_transformers_writes(gpt2, beams):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(GPT2), "The old lighthouse keeper"
    theirs = AutoModelForCausalLM.from_pretrained(GPT2).generate(
        **tokenizer(text, return_tensors="pt"), max_new_tokens=10, num_beams=beams, early_stopping=beams > 1
    )
    assert gpt2.generate(text, max_tokens=10, beams=beams) == tokenizer.decode(theirs[0])


def test_roberta_fills_masks_as_transformers_does():
    from transformers import pipeline

    model, reference = load(ROBERTA), pipeline("fill-mask", ROBERTA, device="cpu")
    for text in ("The capital of France is <mask>.", "<mask> is a café in <mask>, near the river."):
        theirs = reference(text)
        for mine, expected in zip(
            model.fill(text), theirs if text.count("<mask>") > 1 else [theirs], strict=True
        ):
            assert [token for token, _ in mine] == [each["token_str"] for each in expected]
            assert [chance for _, chance in mine] == pytest.approx(
                [each["score"] for each in expected], abs=1e-4
            )
    assert model.generate("The capital of France is <mask>.") == "The capital of France is Paris."


@pytest.mark.parametrize(("kind", "published"), [("pseudo", 0.804), ("within_word", 0.766)])
def test_bert_on_blimps_causative(tmp_path, kind, published):
    with zipfile.ZipFile(benchmark("blimp/BLiMP.zip")) as archive:
        file = archive.extract("data/causative.jsonl", tmp_path)
    result = zeroshot("google-bert/bert-base-cased", ZeroshotConfig(data=file, kind=kind))
    assert result["metrics"]["acc"] == pytest.approx(published)


def test_the_scorer_on_the_winning_entry_of_wnut_17():
    read, f1 = ItemReader("tagging").read, TASKS["tagging"].metrics["f1"]
    given, right = (read(benchmark(f"wnut17/{name}")) for name in ("uh_ritual", "emerging.test.annotated"))
    value, _ = f1([each.answers for each in given], [each.answers for each in right])
    assert value == pytest.approx(2 * 355 / (617 + 1079)) and round(100 * value, 2) == 41.86


def test_minilm_on_the_sts_benchmark_as_in_sentence_transformers():
    with Path(file := benchmark("sts/stsb-en-test.csv")).open(encoding="utf-8", newline="") as lines:
        firsts, seconds, scores = zip(*csv.reader(lines), strict=True)
    theirs = SentenceTransformer(MINILM, device="cpu").encode([*firsts, *seconds])
    gap = np.abs(ambilm.embed(MINILM, [*firsts, *seconds]) - theirs).max()
    expected = spearmanr(np.prod(np.split(theirs, 2), 0).sum(1), np.array(scores, float)).statistic
    found = ambilm.evaluate(MINILM, ambilm.SimilarityConfig(data=file))["metrics"]
    print(f"embeddings differ by {gap:.1e}; ambilm {found}; the library and scipy {expected}")
    assert gap <= 1e-4 and found["spearman"] == pytest.approx(expected, abs=1e-5)


def test_minilm_on_scifact_as_in_sentence_transformers_and_trec_eval():
    folder, model = Path(benchmark("scifact")), SentenceTransformer(MINILM, device="cpu")
    corpus = [
        json.loads(line) for line in gzip.decompress((folder / "corpus.jsonl.gz").read_bytes()).splitlines()
    ]
    queries = {
        row["_id"]: row["text"]
        for row in map(json.loads, (folder / "queries.jsonl").read_bytes().splitlines())
    }
    qrels = {}
    for query, document, score in map(str.split, (folder / "qrels/test.tsv").read_text().splitlines()[1:]):
        qrels.setdefault(query, {})[document] = int(score)
    documents = model.encode([f"{row['title']} {row['text']}".strip() for row in corpus], batch_size=8)
    cosines, ids = (
        model.encode([queries[each] for each in qrels]) @ documents.T,
        [row["_id"] for row in corpus],
    )
    run = {
        query: dict(zip(ids, row.tolist(), strict=True)) for query, row in zip(qrels, cosines, strict=True)
    }
    by_query = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10,100"}).evaluate(run).values()
    found = ambilm.evaluate(MINILM, ambilm.RetrievalConfig(data=folder))["metrics"]
    expected = {ours: np.mean([each[theirs] for each in by_query]) for ours, theirs in TREC.items()}
    print(f"ambilm {found}; the library and trec_eval {expected}")
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)

"""Similarity against scipy, and retrieval against trec_eval."""

import csv
import json
import random

import numpy as np
import pytest
import pytrec_eval
from scipy.stats import pearsonr, spearmanr

import ambilm
from tests.corpora import make_texts
from tests.distributed.ranks import run_ranks
from tests.evaluation.test_commands import ambilm as command
from tests.finetuning.samples import write
from tests.records.samples import unpack

_TEXTS = make_texts(60, seed=3)
PAIRS = [(a, b, n * 7 % 11 / 2) for n, (a, b) in enumerate(zip(_TEXTS[::2], _TEXTS[1::2], strict=True))]
PAIRS += [('A "cat", then', 'A "cat", then', 5.0), ("Zoë", "Zoë", 4.5)]
TREC = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}


def table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def unit(name, texts):
    vectors = ambilm.embed(name, texts).astype(float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_similarity_is_scipys_however_the_pairs_were_saved(model_of, tmp_path):
    model, (firsts, seconds, scores) = model_of("hybpre"), zip(*PAIRS, strict=True)
    cosines = (unit(model.stored.name, firsts) * unit(model.stored.name, seconds)).sum(1).round(6)
    expected = [spearmanr(cosines, scores).statistic, pearsonr(cosines, scores).statistic]
    commas = [(a, b, str(score).replace(".", ",")) for a, b, score in PAIRS]
    published = "".join(
        f"genre\tfile\t2012\t{n}\t{s}\t{a}\t{b}" + "\tx" * (n % 3) + "\n" for n, (a, b, s) in enumerate(PAIRS)
    )
    (tmp_path / "sts-test.csv").write_text(published)
    files = [
        (tmp_path / "sts-test.csv", {}),
        (table(tmp_path / "bare.csv", PAIRS), {}),
        (table(tmp_path / "bare.tsv", PAIRS, delimiter="\t"), {"batch_tokens": 1}),
        (
            table(
                tmp_path / "excel.csv",
                [("Sentence1", "Sentence2", "Score"), *commas],
                "utf-8-sig",
                delimiter=";",
            ),
            {},
        ),
        (
            write(tmp_path / "own.jsonl", [dict(zip("abc", p, strict=True)) for p in PAIRS]),
            {"text_fields": "a,b", "label_field": "c"},
        ),
    ]
    ids = set()
    for file, settings in files:
        result = ambilm.evaluate(model, ambilm.SimilarityConfig(data=file, **settings))
        assert [result["metrics"][name] for name in ("spearman", "pearson")] == pytest.approx(
            expected, abs=1e-4
        )
        ids.add(unpack(result, "spearman").ids.tobytes())
    assert len(ids) == 1 and 0.1 < result["metrics"]["spearman_stderr"] < 0.25
    for other in run_ranks(2, ambilm.evaluate, model.stored.name, ambilm.SimilarityConfig(data=files[0][0])):
        assert other["metrics"] == pytest.approx(result["metrics"], abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([("left", "right", "gold"), *PAIRS], "line 1: there is no field 'sentence1'.*--text-fields"),
        ([(0, 1, 2), *PAIRS], "there is no field 'sentence1'"),
        ([*PAIRS[:2], ("a", "b", "high")], "line 3: 'high' is not a number"),
        ([*PAIRS[:2], ("a", "", 1)], "line 3: one of its texts is blank"),
        ([*PAIRS[:2], ("a", "b", "c", 1)], "line 3: it has 4 cells"),
        ([("a", "b", -1), ("c", "d", -1)], "has the score -1"),
        ([("sentence1", "sentence2", "score", "label"), ("a", "b", 1, 2)], "could be 'score' or 'label'"),
    ],
)
def test_bad_pairs_are_named(tmp_path, rows, problem):
    with pytest.raises(ambilm.UserError, match=problem):
        ambilm.SimilarityConfig(data=table(tmp_path / "pairs.csv", rows)).read()


def write_beir(folder):
    """Graded judgments, copies of relevant documents, one that is lost, and a query that is a document."""
    rng, texts = random.Random(0), list(dict.fromkeys(text[:60].strip() for text in make_texts(150, seed=4)))
    corpus = {f"d{n}": text for n, text in enumerate(texts[:130])}
    corpus |= {"a-copy": texts[1], "z-copy": texts[1], "q0": texts[0][:-3]}
    queries = {f"q{n}": texts[n][:-3].strip() for n in range(12)}
    corpus["q0"] = queries["q0"]
    qrels = {
        f"q{n}": {f"d{m}": rng.randint(0, 3) for m in rng.sample(range(130), 15)} | {f"d{n}": 2}
        for n in range(10)
    }
    qrels["q2"]["lost"], qrels["q10"] = 1, {"d5": 0}
    rows = [
        {"_id": id, "title": text.partition(" ")[0], "text": text.partition(" ")[2]}
        for id, text in corpus.items()
    ]
    rows[-1] = {"_id": "q0", "title": "", "text": corpus["q0"]}
    write(folder / "corpus.jsonl", rows)
    write(folder / "queries.jsonl", [{"_id": id, "text": text} for id, text in queries.items()])
    (folder / "qrels").mkdir()
    lines = [(query, *judged) for query, own in qrels.items() for judged in own.items()]
    table(folder / "qrels/test.tsv", [("query-id", "corpus-id", "score"), *lines], delimiter="\t")
    return corpus, queries, qrels


def test_retrieval_is_trec_evals_in_any_batch_and_on_any_ranks(model_of, tmp_path, capsys):
    (corpus, queries, qrels), name = write_beir(tmp_path), model_of("mskbi").stored.name
    vectors = dict(zip(corpus.values(), unit(name, list(corpus.values())), strict=True))
    asked = dict(zip(queries, unit(name, list(queries.values())), strict=True))
    run = {q: {d: float(asked[q] @ vectors[text]) for d, text in corpus.items() if d != q} for q in qrels}
    by_query = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10,100"}).evaluate(run)
    results = [
        ambilm.evaluate(name, ambilm.RetrievalConfig(data=tmp_path, batch_tokens=n)) for n in (1, 4096)
    ]
    assert "1 of" in capsys.readouterr().err
    for result in (*results, *run_ranks(2, ambilm.evaluate, name, ambilm.RetrievalConfig(data=tmp_path))):
        assert (result["items"], result["documents"]) == (11, 133)
        for ours, theirs in TREC.items():
            assert unpack(result, ours).totals[0] == pytest.approx([by_query[q][theirs] for q in qrels])

    rng, evaluator = (
        np.random.default_rng(0),
        pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10,100"}),
    )
    runs = (
        {q: dict(zip(corpus, rng.random(len(corpus)).tolist(), strict=True)) for q in qrels}
        for _ in range(300)
    )
    guesses = [each for run in runs for each in evaluator.evaluate(run).values()]
    for ours, theirs in TREC.items():
        assert result["baselines"][ours]["value"] == pytest.approx(
            np.mean([g[theirs] for g in guesses]), abs=0.006
        )


def test_two_models_are_compared_query_by_query(model_of, tmp_path):
    write_beir(tmp_path)
    for presets in ("nxtuni", "mskbi"):
        code, out, _ = command(
            "eval", "retrieval", model_of(presets).stored.name, "--data", tmp_path, "--json"
        )
        assert code == 0
        (tmp_path / f"{presets}.json").write_text(out)
    [first, *_] = ambilm.compare(tmp_path / "nxtuni.json", tmp_path / "mskbi.json")
    assert (first["metric"], first["items"], first["b"]) == (
        "ndcg_at_10",
        11,
        json.loads(out)["metrics"]["ndcg_at_10"],
    )


@pytest.mark.parametrize(
    ("file", "line", "problem"),
    [
        ("qrels/test.tsv", "q99\td1\t1", r"test.tsv, line \d+: the query 'q99' is not in"),
        ("qrels/test.tsv", "q1\td2\t0.5", r"line \d+: the score '0.5' is not a whole number"),
        ("qrels/test.tsv", "q1\td1\t1", r"line \d+: an earlier line gives this query and document another"),
        ("corpus.jsonl", '{"_id": "d1", "text": "again"}', "line 134: an earlier document has the id 'd1'"),
        ("corpus.jsonl", '{"_id": "new"}', "line 134: there is no field 'text'"),
        ("queries.jsonl", '{"_id": "q1", "text": "again"}', "line 13: the id 'q1' is also that of"),
        ("corpus.tsv", "", "has both corpus.jsonl and corpus.tsv"),
    ],
)
def test_a_bad_collection_is_named(tmp_path, file, line, problem):
    write_beir(tmp_path)
    with (tmp_path / file).open("a") as opened:
        opened.write(line + "\n")
    with pytest.raises(ambilm.UserError, match=problem):
        ambilm.RetrievalConfig(data=tmp_path).read()


def test_a_split_that_is_not_there_lists_those_that_are(tmp_path):
    write_beir(tmp_path)
    with pytest.raises(ambilm.UserError, match=r"no file called dev.*It holds test.tsv"):
        ambilm.RetrievalConfig(data=tmp_path, split="dev").read()

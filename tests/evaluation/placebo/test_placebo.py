"""By default, every scorer gives every kind of model chance on a placebo, and near 1 on what it knows.

Each placebo asks about all four answers after one cue, so a fair scorer gives chance exactly or less.
"""

import json
import math
from functools import cache

import numpy as np
import pytest

import ambilm
from ambilm.evaluation.builtin.infill import draw_gaps
from ambilm.evaluation.texts import Text
from ambilm.inference.methods import kinds
from ambilm.objectives import objective_from
from tests.corpora import write_jsonl
from tests.evaluation.placebo.task import CHANCE, OBJECTIVES, PHRASE, TOKEN, WORD, trained_model
from tests.evaluation.references import encode
from tests.records.samples import unpack

ABILITIES = {name: objective_from(values).abilities() for name, values in OBJECTIVES.items()}
SCORE_TEXT = [name for name, each in ABILITIES.items() if kinds(each, "text")]
FILL_GAPS = [name for name, each in ABILITIES.items() if each.filling or each.gap]
READ_IN_ORDER = [name for name, each in ABILITIES.items() if "exact" in kinds(each, "text")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return cache(lambda name: trained_model(name, tmp_path_factory.mktemp("model")))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def last_words(learnt):
    return [{"context": cue, "continuation": word} for cue, word in WORD.questions(learnt)]


def choices(learnt):
    return [
        {"context": cue, "choices": PHRASE.answers, "answer": index}
        for index, (cue, _) in enumerate(PHRASE.questions(learnt))
    ]


def minimal_pairs(learnt):
    return [
        {"sentence_good": f"{cue} {right}", "sentence_bad": f"{cue} {wrong}", "UID": "cues"}
        for cue, right in WORD.questions(learnt)
        for wrong in WORD.answers
        if wrong != right
    ]


def chance_of_the_answer(result, metric):
    """The geometric mean over the questions or documents, from the losses that make up a perplexity."""
    return math.exp(-unpack(result, metric).totals.mean())


def test_each_answer_has_the_tokens_that_its_form_says():
    for form in (TOKEN, WORD, PHRASE):
        assert {len(encode(text)) for learnt in (0, 1) for text in form.texts(learnt)} == {1 + form.tokens}


@pytest.mark.parametrize("name", SCORE_TEXT)
def test_the_last_word(trained, tmp_path, name):
    placebo, learnt = (
        ambilm.zeroshot(
            trained(name), ambilm.ZeroshotConfig(data=write(tmp_path / "q.jsonl", last_words(each)))
        )
        for each in (False, True)
    )
    assert (placebo["metrics"]["acc"], learnt["metrics"]["acc"]) == (CHANCE, 1)
    assert CHANCE / 2 < chance_of_the_answer(placebo, "perplexity") <= CHANCE
    assert chance_of_the_answer(learnt, "perplexity") > 0.8


@pytest.mark.parametrize("name", SCORE_TEXT)
@pytest.mark.parametrize(("rows", "chance"), [(choices, CHANCE), (minimal_pairs, 0.5)])
def test_options_and_minimal_pairs(trained, tmp_path, name, rows, chance):
    for learnt, expected in ((False, chance), (True, 1)):
        config = ambilm.ZeroshotConfig(data=write(tmp_path / "q.jsonl", rows(learnt)))
        result = ambilm.zeroshot(trained(name), config)
        assert (result["metrics"]["acc"], result["told"]) == (expected, [])


class Chances(ambilm.LikelihoodEvaluation):
    learnt: bool

    def score(self, model, inputs):
        pairs = [(cue, f" {answer}") for cue, answer in PHRASE.questions(self.learnt)]
        chances = np.exp(self.log_likelihoods(model, pairs))
        return ambilm.Scores({"chance": ambilm.Metric.mean(chances, higher_is_better=True)})


@pytest.mark.parametrize("name", SCORE_TEXT)
def test_log_likelihoods_in_python(trained, name):
    placebo, learnt = (ambilm.evaluate(trained(name), Chances(learnt=each)) for each in (False, True))
    assert CHANCE / 2 < placebo["metrics"]["chance"] <= CHANCE + 1e-6
    assert learnt["metrics"]["chance"] > 0.8


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """lm-eval's tasks, loaded once, as the files of the other tests but through its own requests."""
    pytest.importorskip("lm_eval", reason="needs the zeroshot extra")
    folder, files = tmp_path_factory.mktemp("tasks"), []
    layouts = {
        last_words: {"output_type": "loglikelihood", "doc_to_target": " {{continuation}}"},
        choices: {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    }
    for rows, layout in layouts.items():
        for learnt in (False, True):
            name = f"{rows.__name__}_{'learnt' if learnt else 'placebo'}"
            source = {"data_files": {"test": write(folder / f"{name}.jsonl", rows(learnt))}}
            task = {
                "task": name,
                "dataset_path": "json",
                "dataset_kwargs": {**source, "cache_dir": str(folder / "cache")},
                "test_split": "test",
                "doc_to_text": "context",
                "metric_list": [{"metric": "acc"}],
                **layout,
            }
            files.append(write(folder / f"{name}.yaml", [task]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would tell the hub
        return ambilm.ZeroshotConfig(tasks=files).load_tasks()


@pytest.mark.parametrize("name", SCORE_TEXT)
def test_lm_evals_requests(trained, tasks, name):
    metrics = ambilm.ZeroshotConfig().score_sweep(trained(name), tasks).metrics
    found = {task: metrics[f"{task}/acc"].value for task in tasks["tasks"]}
    assert found == {task: 1 if task.endswith("learnt") else CHANCE for task in tasks["tasks"]}


@pytest.mark.parametrize("name", SCORE_TEXT)
def test_the_perplexity_of_a_suffix(trained, tmp_path, name):
    def chance(learnt):
        data = write_jsonl(tmp_path / "texts.jsonl", PHRASE.texts(learnt))
        result = ambilm.perplexity(trained(name), ambilm.PerplexityConfig(data=data, suffix=0.75))
        return chance_of_the_answer(result, next(iter(result["metrics"])))

    # A diffusion model's bound is estimated from random masks, so it alone can be a little above chance.
    most = 1.2 * CHANCE if name == "diffusion" else CHANCE
    assert CHANCE / 2 < chance(learnt=False) <= most
    assert chance(learnt=True) > 0.8


@pytest.mark.parametrize("name", SCORE_TEXT)
def test_the_perplexity_of_whole_documents(trained, tmp_path, name):
    """A cue cannot be predicted, so a learnt document is held against its cue with each answer."""

    def chances(texts):
        data = write_jsonl(tmp_path / "texts.jsonl", texts)
        result = ambilm.perplexity(trained(name), ambilm.PerplexityConfig(data=data))
        return np.exp(-unpack(result, next(iter(result["metrics"]))).totals[0])

    # Even a model that knows the answer and its length can give the placebo's cue no more than a half.
    assert chances(WORD.texts(learnt=False)).mean() < 1.2 * CHANCE / 2
    crossed = chances([f"{cue} {answer}" for cue in WORD.cues for answer in WORD.answers]).reshape(4, 4)
    assert (crossed.diagonal() / crossed.sum(1)).min() > 0.8


def restored(model, folder, form, learnt, **settings):
    """The share of the answers that infilling restores whole, leaving aside the gaps at other places."""
    texts = form.texts(learnt)
    config = ambilm.InfillConfig(
        data=write_jsonl(folder / "t.jsonl", texts), span=form.tokens, gaps=9, **settings
    )
    scores = unpack(ambilm.infill(model, config), "accuracy")
    gaps = draw_gaps([Text(np.array(encode(text)), None) for text in texts], 9, 9, 0, form.tokens)
    return (scores.totals[0] == form.tokens)[[gap.at == 1 for gap in gaps]].mean()


@pytest.mark.parametrize("name", FILL_GAPS)
@pytest.mark.parametrize("form", [TOKEN, WORD], ids=["token", "span"])
def test_infilling(trained, tmp_path, name, form):
    assert [restored(trained(name), tmp_path, form, learnt) for learnt in (False, True)] == [CHANCE, 1]


@pytest.mark.parametrize("name", READ_IN_ORDER)
def test_infilling_among_candidates(trained, model_of, tmp_path, name):
    """Every token is a candidate, so the choice is the model's alone."""
    full = {"scoring": "full", "candidates": model_of("mskbi").stored.name, "top_k": 301, "batch_tokens": 256}
    assert [restored(trained(name), tmp_path, TOKEN, each, **full) for each in (False, True)] == [CHANCE, 1]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_similarity(trained, tmp_path, name):
    """In the placebo, each pair of texts has both scores."""
    texts = PHRASE.texts(learnt=True)
    same = [(text, text) for text in texts]
    different = list(zip(texts, [*texts[1:], texts[0]], strict=True))

    def correlation(alike, unlike):
        rows = [
            {"sentence1": first, "sentence2": second, "score": score}
            for score, pairs in enumerate((unlike, alike))
            for first, second in pairs
        ]
        config = ambilm.SimilarityConfig(data=write(tmp_path / "pairs.jsonl", rows))
        return ambilm.evaluate(trained(name), config)["metrics"]["spearman"]

    assert correlation(same + different, same + different) == pytest.approx(0, abs=1e-6)
    assert correlation(same, different) > 0.85  # two scores among eight ranks allow at most 0.93


@pytest.mark.parametrize("name", OBJECTIVES)
def test_retrieval(trained, tmp_path, name):
    """Query i is to find document i. In the placebo, all the queries are one text."""
    texts = PHRASE.texts(learnt=True)
    write(tmp_path / "corpus.jsonl", [{"_id": f"d{i}", "text": text} for i, text in enumerate(texts)])
    (tmp_path / "qrels").mkdir()
    judgments = "".join(f"q{i}\td{i}\t1\n" for i in range(4))
    (tmp_path / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgments}")

    def retrieve(queries):
        write(tmp_path / "queries.jsonl", [{"_id": f"q{i}", "text": text} for i, text in enumerate(queries)])
        return ambilm.evaluate(trained(name), ambilm.RetrievalConfig(data=str(tmp_path)))

    placebo = retrieve([PHRASE.placebo_cue] * 4)
    assert placebo["metrics"]["ndcg_at_10"] == pytest.approx(placebo["baselines"]["ndcg_at_10"]["value"])
    assert retrieve(texts)["metrics"]["ndcg_at_10"] == pytest.approx(1)

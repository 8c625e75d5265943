"""Which runs a report's laws take, what they know of their data and items, and when they name the better."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ambilm
from ambilm.evaluation.results import Metric, identified, perplexity_of
from ambilm.io.yaml import dump_yaml
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.loader.order import CorpusShape, Order
from ambilm.records.provenance import Provenance
from ambilm.runs import checkpoints
from ambilm.settings import read_yaml
from ambilm.stats.laws import words
from ambilm.stats.laws.repeats import Source
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.design import Obstacle
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_scores
from ambilm.studies.report.laws import law_metrics
from ambilm.studies.report.scores import Amounts, EvaluationLabel, ScoreTable, scores_in
from ambilm.studies.study import load_study
from tests.corpora import make_corpus
from tests.records.samples import result_of
from tests.stats.laws.simulation import SIZES, TOKENS, TRUTH, true_loss, worth
from tests.studies.report.simulation import run_of
from tests.studies.report.test_answers import DIFFICULTY, record
from tests.studies.samples import pretend_trained, write_study

DOCUMENTS = 40


def table(seed=0, multiplier=1.0, seeds=3, taste=0.05, tokens=TOKENS[:1], unique=1e12):
    """Two objectives, of which b needs `multiplier` times a's size. Each suits some documents better."""
    rng = np.random.default_rng(seed)
    lengths, hardness = np.ceil(500 * np.exp(rng.normal(size=DOCUMENTS))), rng.normal(0, 0.3, DOCUMENTS)
    runs = {}
    for objective, handicap in (("a", 1), ("b", multiplier)):
        suits = rng.normal(0, taste, DOCUMENTS)
        for n, d, own in np.ndindex(len(SIZES), len(tokens), seeds):
            n, d = SIZES[n], tokens[d]
            losses = true_loss(TRUTH, n / handicap, worth(d, unique, 15)) + hardness + suits
            losses += rng.normal(0, 0.003)
            order = rng.permutation(DOCUMENTS)
            loss = Metric.mean((losses * lengths)[order], lengths[order], higher_is_better=False)
            amounts = Amounts(int(n), int(d), int(6 * n * d), (Source(1, unique),))
            runs[run_of(objective, own, f"{n:g}-{d:g}")] = perplexity_of(identified(loss, order)), amounts

    label = EvaluationLabel("test", "test", 1.0, (), frozenset(run.name for run in runs))
    scores = []
    for run, (metric, amounts) in runs.items():
        result = result_of("test", 1, {"perplexity": metric}, provenance=Provenance(run.name, {}, None, 1))
        scores += scores_in(result, run, label, amounts)
    return ScoreTable(list(runs), [label], scores)


def laws_of(scores, target=()):
    [found] = analyse(scores, dict(target)).laws
    return found


def sentences(found):
    return " ".join(
        words.describe_comparison("a", "b", found.comparisons["a", "b"], found.no_verdict["a", "b"])
    )


def changed(scores, change, which):
    return replace(scores, scores=[change(each) if which(each) else each for each in scores.scores])


def is_largest_of_a(score):
    return score.run.objective == "a" and score.amounts.parameters == SIZES[-1]


def test_documents_that_happen_to_suit_one_objective_give_it_no_lead():
    every = [laws_of(table(seed)) for seed in range(10)]
    compared = [found.comparisons["a", "b"] for found in every]
    leaders = [each.leader for each in compared if not isinstance(each, Unfit)]
    assert len(leaders) >= 8 and leaders.count(None) >= len(leaders) - 1
    assert sum(found.no_verdict["a", "b"] is None for found in every) <= 1
    far = [found.laws["a"].predict(1e10).loss for found in every]
    assert sum(each.low < true_loss(TRUTH, 1e10, 1e9) < each.high for each in far if each.low) >= 8


def test_a_real_multiplier_is_a_verdict_only_where_the_runs_earn_one():
    real = table(1, multiplier=1.5, taste=0.01)
    found = laws_of(real)
    multiplier = found.comparisons["a", "b"].multiplier
    assert 1.3 < multiplier.low < 1.5 < multiplier.high < 1.8 and "So a needs fewer." in sentences(found)

    untuned = Obstacle("tuning", "They were not tuned alike.", "Tune both.", 1, None, None, None)
    for barred in (
        laws_of(replace(real, design_obstacles=lambda first, second: [untuned])),
        laws_of(table(1, multiplier=2, taste=0.01, seeds=1), {"flops": 6e17}),
    ):
        assert barred.comparisons["a", "b"].leader == "a"
        assert "That is no verdict: the runs at" in sentences(barred) and "So a" not in sentences(barred)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda score: replace(score, stuck=score.run.seed == 0), "stuck at the unigram loss"),
        (lambda score: replace(score, run=replace(score.run, inherits_tuning=True)), "tuned at another size"),
        (lambda score: replace(score, run=replace(score.run, earlier_rules=True, superseded=True)), "0.1.0"),
        (lambda score: replace(score, result=replace(score.result, model="leaked")), "outdated"),
    ],
    ids=["stuck", "inherited", "earlier settings", "outdated"],
)
def test_a_size_that_had_no_fair_run_is_left_out_with_all_its_seeds(change, reason, monkeypatch):
    monkeypatch.setattr(
        "ambilm.records.result.Result.outdated",
        property(lambda result: "a leak" if result.model == "leaked" else None),
    )
    laws = laws_of(changed(table(), change, is_largest_of_a)).laws
    assert (len(laws["a"].runs), len(laws["b"].runs)) == (12, 15)
    assert "leaves out 3 runs" in laws["a"].notes[0] and reason in laws["a"].notes[0]


def test_repeats_reach_the_law_its_predictions_and_mlflow():
    repeated = table(seeds=2, taste=0, tokens=TOKENS, unique=6e9)
    repeated = replace(repeated, scores=[each for each in repeated.scores if each.run.objective == "a"])
    found = laws_of(repeated, {"parameters": 1e9, "tokens": 1e11, "unique_tokens": 2e10})
    loss, metrics = found.predictions["a"].loss, dict(law_metrics([found]))
    assert loss.low < true_loss(TRUTH, 1e9, worth(1e11, 2e10, 15)) < loss.high
    assert metrics["test-perplexity/a/R_star_low"] < 15 < metrics["test-perplexity/a/R_star_high"]
    assert metrics["test-perplexity/a/passes"] == pytest.approx(1e11 / 6e9)

    lost = changed(repeated, lambda each: replace(each, amounts=replace(each.amounts, corpora=None)), bool)
    assert "how often they repeated it is unknown" in laws_of(lost).refused["a"]


def test_a_runs_passes_over_each_corpus_are_those_of_the_data_order(corpus, tmp_path):
    corpora = [Corpus.open(corpus), Corpus.open(make_corpus(tmp_path / "small", documents=40, seed=1))]
    sources = [{"path": each.name, "weight": weight} for each, weight in zip(corpora, (3, 1), strict=True)]
    file = write_study(tmp_path, evaluations=["perplexity"])
    file.write_text(dump_yaml(read_yaml(file) | {"data": sources}))
    study = load_study(file)
    [cell] = study.cells
    pretend_trained(study, cell, tokens=1200)
    record(study, cell, "perplexity", "perplexity", 3 + DIFFICULTY)
    file = checkpoints.checkpoint_path(cell.run, 10) / checkpoints.RECORD
    data = [
        {"fingerprint": each.fingerprint[:16], "share": share}
        for each, share in zip(corpora, (0.75, 0.25), strict=True)
    ]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data": data}))

    # The run has 30 tokens in a row. Follow a long run of the same batch, and count the rows that differ.
    shapes = [
        CorpusShape(each.blocks("train"), each.rows_per_block, w)
        for each, w in zip(corpora, (3, 1), strict=True)
    ]
    rows = set()
    for turn in Order(shapes, 0, 4).turns(range(200), range(4)):
        rows |= set(zip(turn.corpus.ravel(), turn.block.ravel(), turn.row.ravel(), strict=True))
    unique = [30 * sum(row[0] == number for row in rows) for number in (0, 1)]
    [score] = read_scores(study).scores
    assert score.amounts.corpora == (Source(0.75, unique[0]), Source(0.25, unique[1]))
    assert ambilm.results(study).unique_tokens[0] == f"75% from {unique[0]} and 25% from {unique[1]}"

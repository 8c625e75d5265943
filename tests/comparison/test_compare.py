"""`ambilm compare`, on results that the evaluations really made."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import ambilm
from tests.corpora import WORDS, make_texts, make_tokenizer, write_jsonl
from tests.evaluation.test_commands import ambilm as command
from tests.finetuning.samples import write
from tests.records.samples import unpack
from tests.runs.stored import checkpoint
from tests.stats.reference import jackknife_interval
from tests.training.runs import small, trained

LEARNS = {"optimizer__lr": 5e-3, "model__init_std": 0.1}  # enough to leave the unigram loss behind


class Lengths(ambilm.LikelihoodEvaluation):
    """A user's evaluation, which does not even declare its file."""

    data: str
    skip: int = 0

    def score(self, model, inputs):
        rows = list(ambilm.read_records(self.data))[self.skip :][:8]
        found = np.array(self.log_likelihoods(model, [("The", f" {row.text('text')}") for row in rows]))
        mean = ambilm.Metric.mean(found, higher_is_better=True)
        metrics = {"mean": mean, "likely": ambilm.Metric.mean(found > -40, higher_is_better=True)}
        return ambilm.Scores(metrics | {"percent": replace(mean, value=100 * mean.value)})


class Hits(ambilm.Evaluation):
    """So many of 100 questions are right. The setting is `samples`, which does not decide the items."""

    samples: int

    def score(self, model, inputs):
        hits = np.arange(100) < self.samples
        accuracy = ambilm.Metric.mean(hits, higher_is_better=True, baseline=0.5)
        return ambilm.Scores(
            {"acc": accuracy, "error": ambilm.Metric.mean(~hits, higher_is_better=False, baseline=0.5)}
        )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("files"), make_texts(24)
    rows = [
        {"context": f"The {word}", "choices": ["sees", "hears"], "answer": len(word) % 2} for word in WORDS
    ]
    return {
        "texts": write_jsonl(folder / "texts.jsonl", texts[:12]),
        "others": write_jsonl(folder / "others.jsonl", [*texts[:11], texts[23] + " cat"]),
        "reversed": write_jsonl(folder / "reversed.jsonl", texts[11::-1]),
        "questions": write(folder / "questions.jsonl", rows),
        "relabelled": write(folder / "relabelled.jsonl", [row | {"answer": 0} for row in rows]),
    }


@pytest.fixture
def saved(tmp_path, files):
    """Runs `ambilm eval ... --json > FILE`."""

    def save(evaluation, model, data, *flags):
        name = model.stored.name if isinstance(model, ambilm.LanguageModel) else model
        code, out, err = command("eval", evaluation, name, "--data", files.get(data, data), "--json", *flags)
        assert code == 0, err
        (file := tmp_path / f"{len(list(tmp_path.iterdir()))}.json").write_text(out)
        return file

    return save


def by_metric(a, b):
    return {entry["metric"]: entry for entry in ambilm.compare(a, b)}


def test_perplexities_are_compared_by_document_in_any_order(model_of, saved, files, tmp_path):
    models = model_of("nxtuni"), model_of("nxtuni", "modern")
    a, b = saved("perplexity", models[0], "texts"), saved("perplexity", models[1], "reversed")
    found = by_metric(a, b)
    for name, entry in found.items():
        values = [json.loads(file.read_text())["metrics"][name] for file in (a, b)]
        assert entry["difference"] == pytest.approx(values[0] - values[1]) and not entry["higher_is_better"]

    def alone(model, line):
        (file := tmp_path / "one.jsonl").write_text(line)
        result = ambilm.perplexity(model, ambilm.PerplexityConfig(data=file))
        return result["metrics"]["loss"], result["tokens"]

    # The jackknife's interval, from each document's own evaluation.
    each = np.array([[alone(m, line) for line in files["texts"].read_text().splitlines()] for m in models])
    gaps, tokens = each[0, :, 0] - each[1, :, 0], each[0, :, 1]
    expected = jackknife_interval(gaps * tokens, tokens)
    assert (found["loss"]["low"], found["loss"]["high"]) == pytest.approx(expected, abs=1e-5)


def test_across_tokenizers_only_bits_per_byte_compare(model_of, saved, tmp_path, monkeypatch):
    a = saved("perplexity", model_of("nxtuni"), "texts")
    monkeypatch.setattr("tests.runs.stored.tokenizer", cache(lambda: make_tokenizer(270)))
    b = saved("perplexity", checkpoint(tmp_path / "model", "nxtuni"), "texts")
    code, out, err = command("compare", a, b, "--json")
    assert code == 0 and [entry["metric"] for entry in json.loads(out)] == ["bits_per_byte"]
    assert "(perplexity, loss): they are on different items" in err and "not the objectives" in err


@pytest.mark.parametrize(
    ("evaluation", "data", "other"),
    [
        ("perplexity", "texts", ["others"]),
        ("perplexity", "texts", ["texts", "--suffix=0.5"]),
        ("infill", "texts", ["others"]),
        ("infill", "texts", ["texts", "--seed=1"]),
        ("zeroshot", "questions", ["relabelled"]),
        (f"{__name__}:Lengths", "texts", ["reversed"]),
        (f"{__name__}:Lengths", "texts", ["texts", "--skip=1"]),
    ],
)
def test_as_many_items_are_not_the_same_items(model_of, saved, evaluation, data, other):
    model = model_of("hybpre")
    code, out, err = command("compare", saved(evaluation, model, data), saved(evaluation, model, *other))
    assert (code, out) == (2, "") and "different items" in err


def test_accuracies_compare_across_kinds_and_likelihoods_do_not(model_of, saved):
    causal, masked = model_of("nxtuni"), model_of("mskbi")
    a, b = saved("zeroshot", causal, "questions", "--shots=1"), saved("zeroshot", masked, "questions")
    assert {(name, e["kind_a"], e["kind_b"]) for name, e in by_metric(a, b).items()} == {
        ("acc", "exact", "given_length"),
        ("acc_norm", "exact", "given_length"),
    }
    full = saved(
        "infill", model_of("hybpre"), "texts", "--gaps=3", "--scoring=full", "--top-k=2", "--window=8"
    )
    assert list(by_metric(full, saved("infill", masked, "texts", "--gaps=3"))) == ["accuracy"]
    assert len(set(unpack(json.loads(full.read_text()), "accuracy").clusters)) == 12
    with pytest.raises(
        ambilm.UserError, match="different kinds, an exact likelihood and a within-word pseudo-likelihood"
    ):
        ambilm.compare(*(saved("perplexity", model, "texts", "--limit=2") for model in (causal, masked)))


def test_a_users_evaluation_compares_wherever_its_file_lies(model_of, gpt2, saved, files, tmp_path, capsys):
    name, moved = f"{__name__}:Lengths", shutil.copy(files["texts"], tmp_path / "moved.jsonl")
    a = saved(name, model_of("nxtuni"), "texts")
    assert list(by_metric(a, saved(name, gpt2[0], moved))) == ["mean", "likely"]
    assert "(percent): it is not made of a score for each item" in capsys.readouterr().err
    assert list(by_metric(a, saved(name, model_of("mskbi"), "texts"))) == ["likely"]


def test_a_model_that_does_not_clearly_beat_the_baseline_never_wins(model_of, tmp_path):
    def stored(hits, **changes):
        result = ambilm.evaluate(model_of("nxtuni"), Hits(samples=hits, name="hits")) | changes
        (file := tmp_path / f"{hits}{len(changes)}.json").write_text(json.dumps(result))
        return file

    def verdicts(a, b):
        return {entry["verdict"] for entry in ambilm.compare(a, b)}

    # The 95% interval of 59 hits is 0.59 ± 0.098, and that of 60 is 0.60 ± 0.098.
    worst, near, clear = stored(10), stored(59), stored(60)
    assert (verdicts(clear, worst), verdicts(worst, clear)) == ({"a"}, {"b"})
    assert verdicts(near, worst) == verdicts(worst, near) == verdicts(stored(30), worst) == {"undecided"}
    why = "undecided (B is ahead, but does not clearly beat the chance baseline of 0.5000)"
    assert command("compare", worst, near)[1].count(why) == 2
    # Either side's baseline counts. What a plugin keeps under that key is none.
    assert verdicts(stored(59, baselines={}), worst) == {"undecided"}
    assert verdicts(stored(59, format=1, baselines=[1]), stored(10, format=1, baselines={"acc": 0.5})) == {
        "a"
    }


def test_runs_and_checkpoints_are_compared_at_their_own_step(corpus, tmp_path, model_of, saved):
    configs = {n: small(corpus, "nxtuni", train__steps=n, **LEARNS) for n in (1, 150)}
    short, long = (trained(config, tmp_path / f"run{n}") for n, config in configs.items())
    assert "no results at step 1. Run `ambilm eval`" in command("compare", short.path, long.path)[2]
    for run in (short, long):
        code, out, _ = command("eval", "perplexity", run.path)
        assert code == 0 and len(out) < 400
    long.record_evaluation(replace(short.evaluation("perplexity", 1), step=3))
    found = ambilm.compare(short.path, long.path)
    assert [(e["evaluation"], e["verdict"], e["low"] > 0) for e in found] == [("perplexity", "b", True)] * 3
    assert ambilm.compare(short.result_file("perplexity", 1), max(long.checkpoints.glob("step-*"))) == found
    code, out, _ = command("compare", long.path, short.path)
    assert code == 0 and out.count("A is better") == 3 and "ranks these runs and not the objectives" in out

    short.record_evaluation(replace(short.evaluation("perplexity", 1), items=None))
    (tmp_path / "other.json").write_text("{}")
    for other, message in [
        (short.path, "B was stored without item scores. Evaluate again"),
        (
            saved("zeroshot", model_of("nxtuni"), "questions"),
            "different evaluations, perplexity and zeroshot",
        ),
        (tmp_path / "other.json", "is not a result"),
        (tmp_path, "is no run"),
        ("openai-community/gpt2", "--json > a.json"),
    ]:
        code, _, err = command("compare", long.path, other)
        assert code == 2 and message in err

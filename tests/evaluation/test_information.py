"""What a result says of all that its model was told or not given, and which stored results are outdated."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import ambilm
from ambilm import InfillConfig, Metric, PerplexityConfig, ZeroshotConfig
from ambilm.evaluation.provenance import wanted_by
from ambilm.inference.prompts import PromptScorer
from ambilm.inference.scoring import Passage, Scorer
from ambilm.records.result import Result
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from tests.evaluation.builtin.test_zeroshot import write
from tests.evaluation.references import END, dense, encode, masked
from tests.evaluation.test_commands import ambilm as command
from tests.records.samples import result_of, store

LENGTH, REST = "length", "rest_of_answer"


def question(context, *choices):
    return {"context": context, "choices": choices, "answer": 0}


@pytest.mark.parametrize(
    ("preset", "kind", "row", "told"),
    [
        ("mskbi", None, question("The", "old dog", "small river"), []),
        ("mskbi", None, question("The", "old dog", "river"), [LENGTH]),
        ("diffusion", None, question("The", "old dog", "river"), [LENGTH]),
        ("mskuni", None, question("The", "old dog", "river"), []),
        ("hybpre", None, question("The", "old dog", "river"), []),
        ("mskbi", None, {"context": "The", "continuation": "dog"}, [LENGTH]),
        ("mskbi", None, {"sentence_good": "A old dog", "sentence_bad": "A dog"}, [LENGTH]),
        ("mskbi", "within_word", question("The", "dogs", "rivers"), []),
        ("mskbi", "within_word", question("The", "old dog", "small river"), [REST]),
        ("mskbi", "pseudo", question("The", "dogs", "rivers"), [REST]),
    ],
)
def test_a_result_says_what_the_masks_told(model_of, tmp_path, preset, kind, row, told):
    config = ZeroshotConfig(data=write(tmp_path / "q.jsonl", row), kind=kind)
    result = Result.from_dict(ambilm.zeroshot(model_of(preset), config))
    assert (list(result.told), result.outdated) == (told, None)
    assert (result.why_no_verdict is not None) == (REST in told)


def test_only_models_that_write_into_a_gap_are_not_told_its_length(model_of, data):
    def information(preset, **settings):
        result = ambilm.infill(model_of(preset), InfillConfig(data=data, window=40, **settings))
        return Result.from_dict(result).information

    for span in (1, 2):
        assert information("fim", span=span) == information("ul2", span=span) == ()
        assert information("mskuni", span=span) == information("hybpre", span=span) != ()
    config = InfillConfig()
    assert config.scored_as(model_of("fim").abilities) != config.scored_as(model_of("hybpre").abilities)
    proposed = information("nxtuni", scoring="full", top_k=2, candidates=model_of("mskbi").stored.name)
    assert proposed == ("given another model's candidates", "told the answer's length")


@pytest.mark.parametrize("kind", ["pseudo", "within_word", "bound"])
def test_a_greedy_match_sees_no_later_token_under_any_kind(tmp_path, kind):
    from tests.runs.stored import checkpoint

    model = ambilm.load(checkpoint(tmp_path, "diffusion", output_size=3))
    context, answer = encode("The old"), []
    for at in range(len(context), len(context) + 3):
        slots = [END, *masked([*context, *answer, *[0] * (3 - len(answer))], *range(at, len(context) + 3))]
        answer.append(int(dense(model, slots, 99)[at + 1, :3].argmax()))
    answers = list(np.ndindex(3, 3, 3))
    passages = [Passage(np.array([*context, *each]), len(context), is_answer=True) for each in answers]
    scores = Scorer(model, model.builder, kind, 4096).score(passages, "", greedy=True)
    assert [list(each) for each, score in zip(answers, scores, strict=True) if score.greedy] == [answer]


def test_no_seed_moves_a_diffusion_models_options(model_of):
    pairs = [("The", " old dog likes the river"), ("", "A small dog hears the river")]
    found = [
        PromptScorer(ZeroshotConfig(seed=seed).scorer(model_of("diffusion"))).score(pairs) for seed in (0, 1)
    ]
    assert found[0] == found[1]


def test_a_bound_that_is_asked_for_masks_all_options_alike(model_of, monkeypatch):
    masks, examples = [], Scorer.examples

    def recorded(scorer, passage):
        made = list(examples(scorer, passage))
        masks.append([each.targets["token"].at.tolist() for each in made])
        return made

    monkeypatch.setattr(Scorer, "examples", recorded)
    scorer = PromptScorer(ZeroshotConfig(kind="bound").scorer(model_of("diffusion")))
    scorer.score([("", "A old dog likes the river"), ("", "A old dog hears the river")])
    assert masks[0] == masks[1]


def test_cut_prompts_are_counted_and_shown_and_all_kinds_are_cut_alike(model_of, tmp_path):
    fits, just_over = "A" + " dog" * 43, "A" + " dog" * 44
    rows = [question(context, "old", "river") for context in (fits, just_over, just_over * 3)]
    config = ZeroshotConfig(data=write(tmp_path / "q.jsonl", *rows))
    for presets in (
        ["nxtuni"],
        ["mskbi"],
        ["diffusion"],
        ["bert-base"],
        ["bert-base", "unilm"],
        ["xlnet-base"],
    ):
        result = ambilm.zeroshot(model_of(*presets), config)
        assert (result["truncated"], result["window"]) == (2, 45)
        assert Result.from_dict(result).information == ("given texts cut to 45 tokens",)
    printed = command("eval", "zeroshot", model_of("nxtuni").stored.name, "--data", config.data)[1]
    assert "2 cut to 45 tokens" in printed.splitlines()[0]


def test_embeddings_that_were_cut_at_other_lengths_had_other_information(model_of, tmp_path):
    rows = [{"sentence1": "A" + " dog" * n, "sentence2": "A river", "score": n} for n in (5, 8, 9)]

    def information(preset, max_length):
        config = ambilm.SimilarityConfig(data=write(tmp_path / "pairs.jsonl", *rows), max_length=max_length)
        return Result.from_dict(ambilm.evaluate(model_of(preset), config)).information

    assert information("nxtuni", 8) == information("bert-base", 8) == ("given texts cut to 8 tokens",)
    assert information("nxtuni", 20) == ()


@pytest.mark.parametrize(
    ("evaluation", "kind", "settings", "metric", "is_outdated"),
    [
        ("perplexity", "exact", {}, "perplexity", False),
        ("perplexity", "bound", {}, "perplexity_bound", False),
        ("perplexity", "pseudo", {}, "pseudo_perplexity", True),
        ("perplexity", "pseudo", {"kind": "pseudo"}, "pseudo_perplexity", False),
        ("perplexity", "within_word", {"kind": ["exact", "within_word"]}, "within_word_pseudo_loss", False),
        ("zeroshot", "exact", {}, "acc", False),
        ("zeroshot", "given_length", {"kind": "given_length"}, "acc", False),
        ("zeroshot", "pseudo", {}, "acc", True),
        ("zeroshot", "pseudo", {"kind": "pseudo"}, "perplexity", True),
        ("zeroshot", "within_word", {"kind": ["given_length", "within_word"]}, "acc_norm", True),
        ("zeroshot", "bound", {}, "acc", True),
        ("mine:Brier", "pseudo", {}, "brier", True),
        ("infill", "none", {}, "accuracy", False),
    ],
)
def test_only_what_a_correction_moves_is_outdated(tmp_path, evaluation, kind, settings, metric, is_outdated):
    values = {"evaluation": evaluation, "kind": kind, "settings": settings, "metrics": {metric: 0.5}}
    store(run := Run(tmp_path), "old", 1, values)
    old = run.evaluation("old", 1)
    assert (old.metrics[metric].value, old.outdated is not None) == (0.5, is_outdated)
    assert Result.from_dict(json.loads(json.dumps(old.as_dict()))).outdated == old.outdated
    new = result_of("new", 1, {metric: Metric(0.5, higher_is_better=True)}, evaluation=evaluation, kind=kind)
    assert new.outdated is None


def test_an_outdated_result_is_stale_for_its_method_only_if_nothing_else_differs(tmp_path):
    store(run := Run(tmp_path), "perplexity", 1, {"kind": "pseudo", "settings": {}, "metrics": {"loss": 1}})
    old = run.evaluation("perplexity", 1)
    assert old.why_stale(wanted_by(PerplexityConfig())).cause == "method"
    assert old.why_stale(wanted_by(PerplexityConfig(limit=3))).cause == "settings"


@pytest.mark.parametrize(("preset", "told"), [("fim", ()), ("ul2", ()), ("hybpre", (LENGTH,))])
def test_the_run_says_whether_an_old_infilling_was_told_the_length(tmp_path, preset, told):
    run = Run(tmp_path)
    run.config_file.write_text(
        json.dumps({"format": 1, **load_config("tiny", preset).model_dump(mode="json")})
    )
    store(run, "infill", 1, {"settings": {}, "metrics": {"accuracy": 0.5}})
    assert run.evaluation("infill", 1).told == told


def test_a_result_holds_likelihoods_of_one_kind(model_of):
    class Mixed(ambilm.LikelihoodEvaluation):
        def score(self, model, inputs):
            found = self.log_likelihoods(model, [("", "A dog"), ("The", " cat")])
            return ambilm.Scores({"likelihood": Metric.mean(found, higher_is_better=True)})

    assert Mixed().score_sweep(model_of("diffusion"), None).kind == "given_length"
    with pytest.raises(ambilm.UserError, match="one result cannot hold both"):
        Mixed().score_sweep(model_of("mskbi"), None)


def test_a_masked_model_is_refused_rolling_and_choice_tasks_before_it_scores(model_of):
    pytest.importorskip("lm_eval", reason="needs the zeroshot extra")
    tasks = {name: SimpleNamespace(OUTPUT_TYPE=name) for name in ("loglikelihood_rolling", "multiple_choice")}
    with pytest.raises(ambilm.UserError, match="in a command or a study's entry of their own"):
        ZeroshotConfig().score(model_of("mskbi"), {"tasks": tasks})

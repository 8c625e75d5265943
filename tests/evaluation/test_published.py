"""Imported models against published figures and against the libraries that they come from."""

import pytest

from ambilm.evaluation.benchmarks.files import read_questions
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, perplexity
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig, zeroshot
from ambilm.inference.model import load
from ambilm.inference.prompts import PromptScorer
from tests.paths import PUBLIC_DATA

pytestmark = pytest.mark.slow

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"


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
    assert result["perplexity"] == pytest.approx(33.644, abs=1e-3)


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

"""Evaluation, embedding, generation and export on a GPU, against a CPU."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ambilm
from ambilm.evaluation.base import EVALUATIONS
from ambilm.example import Example, Targets
from tests.corpora import WORDS, make_texts, write_jsonl
from tests.evaluation.benchmarks.questions import write_benchmark
from tests.finetuning.samples import write
from tests.runs.stored import checkpoint

pytestmark = pytest.mark.usefixtures("uncompiled")

TEXTS = [text[:60].strip() for text in make_texts(24, seed=3)]
# Each is a model, and the config of an evaluation given the folder of `files`.
SCORES = {
    "exact perplexity": ("hybpre", lambda at: ambilm.PerplexityConfig(data=at / "texts.jsonl", limit=6)),
    "perplexity of a suffix": (
        "hybpre",
        lambda at: ambilm.PerplexityConfig(data=at / "texts.jsonl", limit=6, suffix=0.3, r_bidir=1),
    ),
    "pseudo-perplexity": ("mskbi", lambda at: ambilm.PerplexityConfig(data=at / "texts.jsonl", limit=2)),
    "a diffusion bound": ("diffusion", lambda at: ambilm.PerplexityConfig(data=at / "texts.jsonl", limit=2)),
    "XLNet's perplexity": (
        "xlnet-base",
        lambda at: ambilm.PerplexityConfig(data=at / "texts.jsonl", limit=3),
    ),
    "infilling": ("mskbi", lambda at: ambilm.InfillConfig(data=at / "texts.jsonl", limit=4)),
    "infilling by a hybrid": ("hybuni", lambda at: ambilm.InfillConfig(data=at / "texts.jsonl", limit=2)),
    "questions": ("hybpre", lambda at: ambilm.ZeroshotConfig(data=at / "questions.jsonl")),
    "a benchmark": ("mskbi", lambda at: ambilm.ZeroshotConfig(data=at / "piqa.jsonl", limit=4)),
    "similarity": ("hybpre", lambda at: ambilm.SimilarityConfig(data=at / "pairs.jsonl")),
    "retrieval": ("mskbi", lambda at: ambilm.RetrievalConfig(data=at / "beir")),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), random.Random(0)
    write_jsonl(folder / "texts.jsonl", TEXTS)
    questions = [
        {"context": f"The {word} sees", "choices": ["a cat", "the river"], "answer": rng.randrange(2)}
        for word in WORDS[:8]
    ]
    write(folder / "questions.jsonl", questions)
    write_benchmark(folder, "piqa")
    pairs = zip(TEXTS[::2], TEXTS[1::2], strict=True)
    write(folder / "pairs.jsonl", [{"sentence1": a, "sentence2": b, "score": rng.random()} for a, b in pairs])
    write(folder / "beir/corpus.jsonl", [{"_id": f"d{n}", "text": text} for n, text in enumerate(TEXTS)])
    write(folder / "beir/queries.jsonl", [{"_id": f"q{n}", "text": TEXTS[n][:20]} for n in range(4)])
    (folder / "beir/qrels").mkdir()
    judgments = "".join(f"q{n}\td{n}\t1\n" for n in range(4))
    (folder / "beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + judgments)
    return folder


def model(folder, *presets):
    """Its heads are just wide enough for FlexAttention, which relative positions do not use."""
    heads = {} if "xlnet-base" in presets else {"model": {"head_dim": 16}}
    return checkpoint(folder / "model", *presets, heads)


def test_no_evaluation_is_left_out(files):
    covered = {type(config(files)) for _, config in SCORES.values()}
    assert covered == set(EVALUATIONS.built_in.values())


@pytest.mark.parametrize("score", SCORES)
def test_each_evaluation(cpu, files, tmp_path, capsys, score):
    objective, config = SCORES[score]
    path, launches = model(tmp_path, objective), torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    found = ambilm.evaluate(path, config(files))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > launches
    assert "going on without" not in capsys.readouterr().err
    expected = cpu.submit(ambilm.evaluate, path, config(files)).result()
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-3, abs=1e-4, nan_ok=True)


def test_perplexity_in_bf16(cpu, files, tmp_path):
    path, config = model(tmp_path, "hybpre"), SCORES["exact perplexity"][1](files)
    found = ambilm.evaluate(path, config.model_copy(update={"precision": "bf16"}))
    expected = cpu.submit(ambilm.evaluate, path, config).result()
    assert found["metrics"]["perplexity"] == pytest.approx(expected["metrics"]["perplexity"], rel=2e-2)
    assert found["metrics"]["perplexity"] != expected["metrics"]["perplexity"]


@pytest.mark.parametrize("objective", ["nxtuni", "bert", "xlnet-base"])
def test_embeddings(cpu, tmp_path, objective):
    path = model(tmp_path, objective)
    expected = cpu.submit(ambilm.embed, path, TEXTS)
    np.testing.assert_allclose(ambilm.embed(path, TEXTS), expected.result(), atol=1e-4)


def generated(path, text, settings):
    return ambilm.load(path).generate(text, **settings)


@pytest.mark.parametrize(
    ("presets", "text", "settings"),
    [
        (["hybpre"], "The cat", {"max_tokens": 5}),
        (["nxtuni", "modern"], "The cat", {"max_tokens": 4, "beams": 2}),
        (["nxtuni"], "The cat", {"max_tokens": 5, "temperature": 1, "top_p": 0.9, "top_k": 40}),
        (["mskbi"], "The <mask> sees a <mask>", {}),
        (["diffusion"], "The cat", {"max_tokens": 4, "steps": 2}),
        (["xlnet-base"], "The cat", {"max_tokens": 3}),
        (["fim"], "The <gap> cat", {"max_tokens": 3}),
    ],
    ids=["greedy", "beams", "sampled", "masks", "diffusion", "xlnet", "gap"],
)
def test_generation(cpu, tmp_path, presets, text, settings):
    arguments = model(tmp_path, *presets), text, settings
    expected = cpu.submit(generated, *arguments)
    assert generated(*arguments) == expected.result() != text


@pytest.mark.parametrize("presets", [["gpt2-small"], ["nxtuni", "modern"]], ids=["gpt2", "llama"])
def test_an_export_gives_transformers_on_a_cpu_the_gpus_loss(tmp_path, presets):
    path = checkpoint(tmp_path / "model", *presets)
    exported, ours = ambilm.export(path, tmp_path / "exported"), ambilm.load(path)
    tokens = ours.tokenizer.encode(TEXTS[0]).astype(np.int64)
    targets = {"token": Targets.of(range(len(tokens) - 1), tokens[1:])}
    losses = ours.transformer.losses(Example.of(tokens, targets))
    assert losses["token"].is_cuda
    ids = torch.tensor(tokens)[None]
    expected = AutoModelForCausalLM.from_pretrained(exported.path)(ids, labels=ids).loss
    assert losses["token"].mean().item() == pytest.approx(expected.item(), rel=1e-4)

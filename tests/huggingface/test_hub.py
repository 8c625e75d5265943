"""Published checkpoints give transformers' logits on real text."""

import numpy as np
import pytest
import torch
import transformers

from ambilm.example import Example, Targets
from ambilm.exporting.export import export
from ambilm.models.transformer import Transformer
from ambilm.runs.presets import load_config
from ambilm.runs.stored_model import open_model

TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in "
    "Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great "
    "civil war, testing whether that nation, or any nation so conceived and so dedicated, can long endure."
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "heads"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", {"token"}),
        ("google-bert/bert-base-cased", "AutoModelForMaskedLM", {"token", "sentence"}),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM", {"token"}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", {"token"}),
    ],
)
def test_published_model_gives_transformers_logits(name, auto, heads):
    stored = open_model(name)
    abilities = stored.objective.abilities()
    tokens, _, _ = abilities.framing.lay_out(stored.tokenizer.vocabulary, stored.tokenizer.encode(TEXT))
    everywhere = {"token": Targets.of(np.arange(len(tokens)), tokens)}
    example = Example.of(tokens, everywhere, reveal=None if abilities.attention == "causal" else 0)
    model = Transformer.whole(stored.spec, stored.weights())
    reference = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    ours, theirs = model.logits(example)["token"], reference(torch.tensor(tokens)[None]).logits[0]
    exact = reference.double()(torch.tensor(tokens)[None]).logits[0]
    gaps = {
        "fp32": ours - theirs,
        "fp64": model.double().logits(example)["token"] - exact,
        "transformers' own rounding": theirs - exact,
    }
    gaps = {kind: gap.abs().max().item() for kind, gap in gaps.items()}
    print(f"{name}, logits up to {theirs.abs().max():.0f}:", *(f"{k} {gap:.1e};" for k, gap in gaps.items()))

    assert set(stored.spec.heads) == heads
    assert gaps["fp64"] <= 1e-4
    if 1e-4 < gaps["fp32"] <= 2 * (rounding := gaps["transformers' own rounding"]) and rounding > 1e-4:
        pytest.xfail("GPT-2's logits pass 200, where fp32 takes transformers itself further than 1e-4 off")
    assert gaps["fp32"] <= 1e-4


@pytest.mark.slow
def test_modernbert_beyond_its_window_before_and_after_export(tmp_path):
    name, auto = "answerdotai/ModernBERT-base", transformers.AutoModelForMaskedLM
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join([TEXT] * 4), return_tensors="pt"
    ).input_ids
    stored, tokens = open_model(name), ids[0].numpy()
    assert len(tokens) > 3 * stored.spec.config.window
    example = Example.of(tokens, {"token": Targets.of(np.arange(len(tokens)), tokens)}, reveal=0)
    ours = Transformer.whole(stored.spec, stored.weights()).logits(example)["token"]
    with torch.no_grad():
        exported = auto.from_pretrained(export(name, tmp_path).path)(ids).logits[0]
        theirs = (reference := auto.from_pretrained(name))(ids).logits[0]
        exact = reference.double()(ids).logits[0]
    gaps = [
        (a - b).abs().max().item()
        for a, b in ((ours, theirs), (exported, theirs), (theirs, exact), (ours, exact))
    ]
    print(
        f"{len(tokens)} tokens. ambilm, its export, transformers' own rounding, ambilm's:",
        *(f"{gap:.1e}" for gap in gaps),
    )
    assert max(gaps[:2]) <= 2 * gaps[2]
    preset = load_config("modernbert-base").model
    assert preset == stored.spec.config

"""Exports, loaded by transformers, against the model that they came from."""

import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from ambilm.cli.main import app
from ambilm.errors import AmbilmError, UserError
from ambilm.example import NEVER, QUERY, Example, Targets
from ambilm.exporting.export import export
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks import Setup, task_class
from ambilm.huggingface.families import bert
from ambilm.models.transformer import Transformer
from ambilm.objectives.rearrangement import Choice, rearrange
from ambilm.runs.checkpoints import RECORD
from ambilm.runs.presets import load_config
from ambilm.runs.stored_model import open_model
from tests.models.samples import LLAMA3, MODERNBERT, QWEN2, QWEN3, WINDOWED
from tests.runs.stored import checkpoint, tokenizer
from tests.training.runs import small, tensors, trained

TEXTS = ("The old dog sees a bird.", "A cat hears the river and then the garden.")
MUP = {"model": {"mup": {"base_width": 16, "base_layers": 1, "embedding_multiplier": 1.5}}}
GROUPED = {"model": {"kv_heads": 2}}


def our_logits(model, *texts, head="token", at=slice(None)):
    stored = open_model(model)
    abilities = stored.objective.abilities()
    tokens, types, _ = abilities.framing.lay_out(
        stored.tokenizer.vocabulary, *map(stored.tokenizer.encode, texts)
    )
    slots = np.arange(len(tokens))[at]
    reveal = None if abilities.attention == "causal" else 0
    example = Example.of(tokens, {head: Targets.of(slots, 0 * slots)}, reveal=reveal, types=types)
    return Transformer.whole(stored.spec, stored.weights()).logits(example)[head]


def load_hf(folder, auto=None, **options):
    name = auto or json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, **options).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def run_card(folder):
    """Run the card's code. Returns its variables."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL))
    variables = {}
    exec(code.replace("path/to/this/folder", str(folder)), variables)
    return variables


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def case(architecture, *layers, lacks=()):
    return pytest.param(
        architecture, layers, lacks, id=re.sub(r"[^\w.-]+", "-", str(layers)).strip("-")[-120:]
    )


@pytest.mark.parametrize(
    ("architecture", "layers", "lacks"),
    [
        *(case("GPT2LMHeadModel", name) for name in ("nxtuni", "gpt2", "mskuni", "hybuni")),
        *(case("GPT2LMHeadModel", name, lacks=["prefix"]) for name in ("nxtpre", "hybpre")),
        *(case("MegatronBertForMaskedLM", name) for name in ("mskbi", "bert", "diffusion", "mntp")),
        *(case("MegatronBertForMaskedLM", name, lacks=["left to right"]) for name in ("unilm", "gpt-bert")),
        case("MegatronBertForMaskedLM", "spanbert", lacks=["boundary head"]),
        case("GPT2LMHeadModel", "gpt2-small"),
        case("GPT2LMHeadModel", "gpt2-small", "mntp"),
        case("MegatronBertForMaskedLM", "gpt2-small", "bert"),
        case("BertForMaskedLM", "bert-base"),
        case("BertForMaskedLM", "bert-base", {"model": {"tied_output": False, "head_transform": False}}),
        case("BertLMHeadModel", "bert-base", "hybuni"),
        case("XLNetLMHeadModel", "xlnet-base"),
        case("XLNetLMHeadModel", "xlnet-base", "bert", lacks=["sentence head"]),
        case("LlamaForCausalLM", "modern", "nxtuni"),
        case("LlamaForCausalLM", "modern", GROUPED, "hybuni"),
        case("EuroBertForMaskedLM", "modern", GROUPED, "diffusion"),
        case("EuroBertForMaskedLM", "modern", "mntp", {"model": {"output_bias": True}}),
        case("EuroBertForMaskedLM", "modern", "bert", lacks=["sentence head", "Segment types"]),
        case("GPT2LMHeadModel", {"model": {"kv_heads": 2, "bias": "none", "tied_output": False}}),
        case(
            "GPT2LMHeadModel", {"model": {"segment_types": 2, "activation": "relu"}}, lacks=["Segment types"]
        ),
        case("MegatronBertForCausalLM", {"model": {"head_transform": True}}),
        case("GPT2LMHeadModel", "fim"),
        case("GPT2LMHeadModel", "ul2", lacks=["bidirectional prompt"]),
        case("LlamaForCausalLM", LLAMA3, {"model": {"head_dim": 12}}),
        case("EuroBertForMaskedLM", LLAMA3, "mntp"),
        case("MistralForCausalLM", WINDOWED),
        case("MistralForCausalLM", WINDOWED, "mntp"),
        case("MistralForCausalLM", WINDOWED, "hybuni", lacks=["Filling in masks"]),
        case("LlamaForCausalLM", QWEN2),
        case("Qwen3ForCausalLM", QWEN3, "diffusion", {"model": {"window": 3, "global_every": 2}}),
        case("Qwen3ForCausalLM", QWEN3, MUP),
        case("Qwen3ForCausalLM", QWEN3, "mskbi"),
        case("ModernBertForMaskedLM", MODERNBERT, "mskbi"),
        case("ModernBertDecoderForCausalLM", MODERNBERT, "nxtuni"),
        case("MegatronBertForMaskedLM", "mskbi", {"model": {"norm_bias": False, "bias": "qkv"}}),
        case("GPT2LMHeadModel", MUP, GROUPED),
        case("GPT2LMHeadModel", MUP, "gpt2-small", {"model": {"tied_output": False}}),
        case("MegatronBertForMaskedLM", MUP, "bert"),
        case("BertForMaskedLM", MUP, "bert-base"),
        case("XLNetLMHeadModel", MUP, "xlnet-base"),
        case("LlamaForCausalLM", MUP, "modern"),
        case("EuroBertForMaskedLM", MUP, "modern", "bert", lacks=["sentence head", "Segment types"]),
    ],
)
def test_round_trip(tmp_path, architecture, layers, lacks):
    source, out = checkpoint(tmp_path / "source", *layers), tmp_path / "out"
    result = export(source, out)
    assert result.architecture == architecture
    assert len(result.left_out) == len(lacks)
    card = (out / "README.md").read_text()
    assert all(word in line and line in card for word, line in zip(lacks, result.left_out, strict=True))

    expected = our_logits(source, TEXTS[0])
    for attention in (None, "eager"):  # the default is sdpa, in a class that has it
        model, hf_tokenizer = load_hf(out, attn_implementation=attention)
        alone = hf_tokenizer(TEXTS[0], return_tensors="pt")
        del alone["attention_mask"]
        assert_close(model(**alone).logits[0], expected)
        padded = hf_tokenizer(list(TEXTS), return_tensors="pt", padding=True)
        assert not padded["attention_mask"][0].all()
        assert_close(model(**padded).logits[0, padded["attention_mask"][0].bool()], expected)
    assert run_card(out)["model"].config.architectures == [architecture]

    assert_close(our_logits(out, TEXTS[0]), expected)
    assert open_model(out).objective.abilities() == open_model(source).objective.abilities()
    assert open_model(out).tokenizer.fingerprint == tokenizer().fingerprint


@pytest.mark.parametrize("preset", ["hybpre", "mskbi", "bert", "mntp", "xlnet-base"])
def test_the_card_fills_a_mask_as_training_did(tmp_path, preset):
    source = checkpoint(tmp_path / "source", preset)
    export(source, tmp_path / "out")
    stored, vocabulary = open_model(source), tokenizer().vocabulary
    (document,) = tokenizer().documents([TEXTS[0]])
    tokens, types, text = stored.objective.abilities().framing.lay_out(vocabulary, document.tokens)
    at, n = text[len(tokenizer().encode("The old"))], len(tokens)
    assert tokenizer().token(tokens[at]) == " dog"
    if preset in ("hybpre", "mskbi"):
        example = rearrange(
            [document], vocabulary, [Choice(np.array([at]), n if preset == "mskbi" else 0, 1)]
        )
    elif preset == "xlnet-base":
        order = np.isin(np.arange(n), [at, n - 2, n - 1]).astype(int)
        targets = {"token": Targets.of([n], [0])}
        example = Example.of(
            [*tokens, QUERY], targets, reveal=[*order, NEVER], horizon=[*order, 0], types=[*types, 0]
        )
        example = replace(example, positions=np.array([*range(n), at]))
    else:
        tokens[at] = vocabulary.mask
        example = Example.of(tokens, {"token": Targets.of([at - (preset == "mntp")], [0])}, reveal=0)
    expected = Transformer.whole(stored.spec, stored.weights()).logits(example)["token"]
    assert_close(run_card(tmp_path / "out")["logits"], expected)


def test_an_encoder_has_its_sentence_head_and_fills_masks_in_the_pipeline(tmp_path):
    source, out = checkpoint(tmp_path / "source", "bert"), tmp_path / "out"
    export(source, out)
    model, hf_tokenizer = load_hf(out, "AutoModelForNextSentencePrediction")
    expected = our_logits(source, *TEXTS, head="sentence", at=slice(1))
    assert_close(model(**hf_tokenizer(*TEXTS, return_tensors="pt")).logits, expected)
    best = transformers.pipeline("fill-mask", str(out), device="cpu")("The old <mask> sees a bird.")[0]
    assert best["token"] == run_card(out)["logits"].argmax()


def test_generation_with_transformers_cache_follows_the_model(tmp_path):
    source, out = checkpoint(tmp_path / "source", "nxtuni"), tmp_path / "out"
    export(source, out)
    model, hf_tokenizer = load_hf(out, "AutoModelForCausalLM")
    prompt = hf_tokenizer(TEXTS[0], return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=5)[0].numpy()
    stored, slots = open_model(source), np.arange(prompt["input_ids"].shape[1] - 1, len(tokens) - 1)
    example = Example.of(tokens, {"token": Targets.of(slots, tokens[slots + 1])})
    chosen = Transformer.whole(stored.spec, stored.weights()).logits(example)["token"].argmax(1)
    assert chosen.tolist() == tokens[slots + 1].tolist()


@pytest.mark.parametrize(
    ("layers", "tied"), [(["gpt2-small"], True), (["gpt2-small", "hybuni"], False), (["bert-base"], True)]
)
def test_an_added_token_takes_no_probability(tmp_path, layers, tied):
    source, out = checkpoint(tmp_path / "source", *layers, output_size=300), tmp_path / "out"
    export(source, out)
    model, hf_tokenizer = load_hf(out)
    logits = model(**hf_tokenizer(TEXTS[0], return_tensors="pt")).logits[0]
    assert_close(logits[:, :300], our_logits(source, TEXTS[0]))
    assert logits.softmax(1)[:, 300].max() < 1 / 301
    assert model.config.tie_word_embeddings == tied
    assert open_model(out).spec.output_size == 300


LABELS = ("no", "maybe", "yes")


def fine_tuned(folder, preset, name, attention, texts=TEXTS):
    """A checkpoint for a task, and its logits for `texts` as fine-tuning itself lays them out."""
    labels = LABELS if name == "classification" else ()
    setup = Setup(task=name, texts=len(texts), max_length=48, labels=labels, max_answer=4)
    task = task_class(name)(setup, tokenizer(), load_config("tiny", preset).objective.abilities())
    section = {"attention": attention, "setup": setup.model_dump()}
    stored = open_model(checkpoint(folder, preset, heads=task.heads(), finetuned=section))
    (row,) = task.rows(Item("", texts, answers=(labels[0] if labels else "1",)), Counter())
    example = task.example(row, attention, np.random.default_rng(0))
    (logits,) = Transformer.whole(stored.spec, stored.weights()).logits(example).values()
    return folder, logits[:1]


@pytest.mark.parametrize(
    ("preset", "task"),
    [("bert", "classification"), ("bert-base", "regression"), ("xlnet-base", "classification")],
)
def test_a_fine_tuned_classifier_keeps_its_head_and_labels(tmp_path, preset, task):
    source, expected = fine_tuned(tmp_path / "source", preset, task, "bidirectional")
    assert export(source, tmp_path / "out").left_out == ()
    export(tmp_path / "out", tmp_path / "again")
    for out in (tmp_path / "out", tmp_path / "again"):
        model, hf_tokenizer = load_hf(out, "AutoModelForSequenceClassification")
        pairs = hf_tokenizer([*TEXTS], [TEXTS[1], TEXTS[1]], return_tensors="pt", padding=True)
        assert_close(model(**pairs).logits[:1], expected)
        assert task == "regression" or model.config.id2label == dict(enumerate(LABELS))


@pytest.mark.parametrize(
    ("preset", "attention", "architecture"),
    [
        ("nxtuni", "causal", "GPT2Model"),
        ("nxtuni", "bidirectional", "MegatronBertModel"),
        ("mskbi", "causal", "GPT2Model"),
        ("bert-base", "causal", "BertModel"),
        ("modern", "bidirectional", "EuroBertModel"),
    ],
)
def test_any_other_classifier_keeps_its_backbone_and_its_attention(tmp_path, preset, attention, architecture):
    source, expected = fine_tuned(tmp_path / "source", preset, "classification", attention)
    result = export(source, tmp_path / "out")
    assert (result.architecture, result.attention) == (architecture, attention)
    assert result.left_out == ("The classifier head.",)
    model, hf_tokenizer = load_hf(tmp_path / "out", "AutoModel")
    last = model(**hf_tokenizer(*TEXTS, return_tensors="pt")).last_hidden_state[:, -1]
    head = {name.removeprefix("heads.classifier."): w for name, w in open_model(source).weights().items()}
    pooled = (last @ head["pooler.weight"].T + head["pooler.bias"]).tanh()
    assert_close(pooled @ head["output.weight"].T + head["output.bias"], expected)


def test_a_seq2seq_model_exports_only_if_it_is_a_plain_decoder(tmp_path):
    source, expected = fine_tuned(tmp_path / "source", "hybpre", "seq2seq", "causal", TEXTS[:1])
    export(source, tmp_path / "out")
    model, hf_tokenizer = load_hf(tmp_path / "out", "AutoModelForCausalLM")
    assert_close(model(**hf_tokenizer(TEXTS[0], return_tensors="pt")).logits[:, -1], expected)
    for preset, attention in (("hybpre", "bidirectional"), ("unilm", "causal")):
        source, _ = fine_tuned(tmp_path / preset, preset, "seq2seq", attention, TEXTS[:1])
        with pytest.raises(UserError, match="ambilm predict"):
            export(source, tmp_path / "refused")


@pytest.mark.parametrize(
    ("step", "attention"), [(25, "causal"), (26, "bidirectional"), (100, "bidirectional")]
)
def test_a_schedule_exports_as_its_last_step_was_trained(tmp_path, step, attention):
    phases = [{"objective": "nxtuni", "share": 0.25}, {"objective": "mskbi", "share": 0.75}]
    source = checkpoint(tmp_path / "source", {"objective": {"name": "schedule", "phases": phases}}, step=step)
    assert export(source, tmp_path / "out").attention == attention
    assert open_model(tmp_path / "out").objective.abilities().attention == attention


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (["xlnet"], "second stream"),
        (["xlnet-base", "nxtuni"], "left to right with XLNet's attention"),
        ([{"model": {"norm": "rms"}}], "model.norm=rms"),
        ([{"model": {"positions": "rotary"}}], "model.norm=layer, model.activation=gelu"),
        ([{"model": {"norm_placement": "post"}}], "model.embedding_norm=false"),
        (["modern", {"model": {"output_bias": True}}], "model.output_bias=true"),
    ],
)
def test_what_no_transformers_class_computes_is_refused(tmp_path, layers, reason):
    with pytest.raises(UserError, match=reason):
        export(checkpoint(tmp_path / "source", *layers), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_failed_check_leaves_everything_as_it_was(tmp_path, monkeypatch):
    source, out = checkpoint(tmp_path / "source", "bert-base"), tmp_path / "out"
    export(source, out)
    before, write = contents(out), bert.BERT.write_config
    monkeypatch.setattr(
        bert.BERT, "write_config", lambda self, config, causal: write(self, config, not causal)
    )
    for folder in (out, tmp_path / "new"):
        with pytest.raises(AmbilmError, match=r"failed its check.*differ by"):
            export(source, folder, overwrite=True)
    assert contents(out) == before
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten_unasked(tmp_path, monkeypatch):
    source, out = checkpoint(tmp_path / "source", "nxtuni"), tmp_path / "out"
    for taken, message in ((source, "not an earlier export"), (source / RECORD, "is a file")):
        with pytest.raises(UserError, match=message):
            export(source, taken, overwrite=True)
    with pytest.raises(UserError, match="Cannot write"):
        export(source, source / RECORD / "below")

    export(checkpoint(tmp_path / "other", "bert"), out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        export(source, out)
    monkeypatch.setattr("ambilm.exporting.weights.SHARD_BYTES", 50_000)
    done = CliRunner().invoke(app, ["export", str(source), "--out", str(out), "--overwrite", "--json"])
    assert json.loads(done.stdout)["architecture"] == "GPT2LMHeadModel"
    assert {"notes.txt", "model.safetensors.index.json"} <= contents(out).keys()
    assert "model.safetensors" not in contents(out)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert_close(our_logits(out, TEXTS[0]), our_logits(source, TEXTS[0]))


_ELSEWHERE = """
import json, sys
sys.modules["ambilm"] = None  # importing it now fails
import transformers
found = []
for folder, auto in zip(sys.argv[2::2], sys.argv[3::2]):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    found.append(getattr(transformers, auto).from_pretrained(folder)(**inputs).logits[0].tolist())
print(json.dumps(found))
"""


def test_runs_trained_with_tensor_parallelism_load_without_ambilm(tmp_path, corpus):
    modern = ["modern", {"model": {"kv_heads": 2, "bias": "all"}}]
    runs = [(["hybpre"], "Causal"), (["bert"], "Masked"), (modern, "Causal")]
    arguments, expected = [], []
    for index, (layers, kind) in enumerate(runs):
        config = small(corpus, *layers, parallel__tensor=2, optimizer__lr=0.03)
        run = trained(config, tmp_path / f"run-{index}", ranks=2)
        biases = [value for name, value in tensors(run).items() if re.fullmatch(r"model\..*\.bias", name)]
        assert min(bias.abs().max() for bias in biases) > 1e-3
        export(run.path, tmp_path / f"out-{index}")
        arguments += [tmp_path / f"out-{index}", f"AutoModelFor{kind}LM"]
        expected.append(our_logits(run.path, TEXTS[0]))
    done = subprocess.run(
        [sys.executable, "-c", _ELSEWHERE, TEXTS[0], *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_close([torch.tensor(logits) for logits in json.loads(done.stdout)], expected)

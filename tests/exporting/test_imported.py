"""An imported model behaves as it does in transformers: when it generates, trains on and is exported."""

import json

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

import ambilm
from ambilm.pipelines.tokenizer import Tokenizer
from tests.corpora import make_texts, write_jsonl
from tests.huggingface.samples import save_hf_model
from tests.runs.stored import checkpoint, tokenizer
from tests.training.runs import trained

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_end|>"]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
TEXT = "The old dog sees a bird."


def bpe():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(make_texts(), trainer)
    return backend


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("llama"), bpe()
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 1)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    ids = {"bos_token_id": 1, "eos_token_id": [2, 3]}
    save_hf_model(folder, "LlamaForCausalLM", vocab_size=300, max_position_embeddings=64, **ids)
    transformers.GenerationConfig(do_sample=True, temperature=0.6, **ids).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """One step that changes nothing, on one document."""
    folder = tmp_path_factory.mktemp("trained")
    source = write_jsonl(folder / "text.jsonl", [TEXT])
    ambilm.prepare(source, folder / "data", tokenizer=llama, seq_len=32, holdout=0, workers=1, quiet=True)
    settings = {"train": {"steps": 1, "global_batch": 1, "precision": "fp32"}, "optimizer": {"lr": 1e-12}}
    overrides = {"init_from": str(llama), "data.workers": 0, "tracking.enabled": False}
    return trained(ambilm.load_config(settings, data=folder / "data", overrides=overrides), folder / "run")


def loss(folder, end=()):
    ids = torch.tensor([[*transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids, *end]])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, :-1, :300]
    return ids.tolist(), pytest.approx(torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item(), abs=1e-4)


def test_training_starts_a_text_with_the_models_own_token(llama, run):
    assert run.metrics()[0]["loss"] == loss(llama, end=[2])[1]


@pytest.mark.parametrize("route", ["directly", "after training"])
def test_an_export_keeps_the_start_the_ends_and_the_chat_template(llama, run, tmp_path, route):
    out = ambilm.export(llama if route == "directly" else run.path, tmp_path / "out").path
    (ids, found), (expected, wanted) = loss(out), loss(llama)
    assert ids == expected and found.expected == wanted
    generation, config = (
        transformers.GenerationConfig.from_pretrained(out),
        transformers.AutoConfig.from_pretrained(out),
    )
    assert (config.bos_token_id, config.eos_token_id, generation.eos_token_id) == (1, [2, 3], [2, 3])
    assert (
        generation.temperature == 0.6
        and transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    )
    assert ambilm.load(out).spec.imported.start_token == 1


def test_generation_reads_markers_and_stops_as_transformers_does(llama, capsys):
    stock, prompt = transformers.AutoTokenizer.from_pretrained(llama), "The cat<|im_end|>A dog"
    reference, inputs = (
        transformers.AutoModelForCausalLM.from_pretrained(llama),
        stock(prompt, return_tensors="pt"),
    )
    written = reference.generate(**inputs, max_new_tokens=4, do_sample=False)[
        0, inputs.input_ids.shape[1] :
    ].tolist()
    model = ambilm.load(llama)
    assert model.generate(prompt, max_tokens=4) == prompt + stock.decode(written)
    assert "not the model's own do_sample, temperature" in capsys.readouterr().err
    model.spec.imported.generation["eos_token_id"].append(written[2])
    assert model.generate(prompt, max_tokens=4) == prompt + stock.decode(written[: written.index(written[2])])


def test_a_rotary_model_can_train_on_with_a_larger_base(llama, run, tmp_path):
    longer = {"model.rotary_base": 5e5, "model.max_positions": 256}
    config = ambilm.load_config(run.record().values, overrides=longer)
    assert ambilm.load(trained(config, tmp_path / "run").path).spec.config.rotary_base == 5e5


def test_an_export_serves_the_usual_recipes_for_tagging_and_classifying(tmp_path):
    out = ambilm.export(checkpoint(tmp_path, "nxtuni"), tmp_path / "out").path
    stock = transformers.AutoTokenizer.from_pretrained(out, add_prefix_space=True)
    assert stock(["the", "cat"], is_split_into_words=True).input_ids == stock(" the cat").input_ids
    assert stock.tokenize("cat")[0].startswith("Ġ")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(out).eval()
    together = classifier(**stock(["the cat", "the old dog sees"], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(together[0], classifier(**stock("the cat", return_tensors="pt")).logits[0])


def test_an_added_mask_takes_no_words_id_where_an_id_is_unused(tmp_path):
    spec = json.loads(bpe().to_str())
    spec["model"]["vocab"] = vocabulary = {
        word: id + (id >= 100) for word, id in spec["model"]["vocab"].items()
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    Tokenizer.load(tmp_path).save(tmp_path / "saved")
    tokenizer = Tokenizer.load(tmp_path / "saved")
    assert tokenizer.vocabulary.mask == max(vocabulary.values()) + 1
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in make_texts(50))


def test_a_tokenizer_in_the_older_files_is_read_as_transformers_reads_it(tmp_path):
    bpe().model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert Tokenizer.load(tmp_path).encode(TEXT).tolist() == expected


@pytest.mark.parametrize("objective", ["nxtuni", "mntp"])
@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Mistral"])
def test_a_decoder_keeps_its_class_and_attends_as_it_was_trained_on(corpus, tmp_path, family, objective):
    """`export` compares its logits with transformers', padded and alone."""
    tokenizer().save(tmp_path / "hf")
    size = {"vocab_size": 320, "num_key_value_heads": 2, "head_dim": 6}  # with Qwen's unused rows
    save_hf_model(tmp_path / "hf", f"{family}ForCausalLM", **size)
    settings = {
        "init_from": str(tmp_path / "hf"),
        "train.steps": 1,
        "train.global_batch": 2,
        "data.workers": 0,
    }
    config = ambilm.load_config(objective, data=corpus, overrides=settings | {"tracking.enabled": False})
    exported = ambilm.export(trained(config, tmp_path / "run").path, tmp_path / "out")
    assert exported.architecture == f"{family}ForCausalLM"
    model, ids = transformers.AutoModel.from_pretrained(exported.path), torch.tensor([[5, 6, 7], [5, 6, 8]])
    first = model(ids).last_hidden_state[:, 0]
    assert torch.allclose(first[0], first[1]) == (objective == "nxtuni")

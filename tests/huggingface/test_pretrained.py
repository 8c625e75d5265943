"""Opening checkpoints as they are really stored, and refusing those that would give wrong numbers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from ambilm.errors import UserError
from ambilm.huggingface import open_pretrained
from ambilm.objectives import objective_from
from tests.huggingface.samples import VOCAB, save_hf_model


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def pickle_instead(folder, state, **options):
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin", **options)


def everything(folder):
    return {name: tensor.clone() for name, tensor in open_pretrained(folder).weights().items()}


@pytest.mark.parametrize(
    ("architecture", "heads", "attention"),
    [
        ("GPT2LMHeadModel", {"token"}, "causal"),
        ("GPT2Model", {"token"}, "causal"),
        ("LlamaForCausalLM", {"token"}, "causal"),
        ("LlamaModel", set(), "causal"),
        ("BertForPreTraining", {"token", "sentence"}, "bidirectional"),
        ("BertForMaskedLM", {"token"}, "bidirectional"),
        ("BertModel", set(), "bidirectional"),
        ("BertForTokenClassification", set(), "bidirectional"),
        ("RobertaForMaskedLM", {"token"}, "bidirectional"),
        ("XLNetLMHeadModel", {"token"}, "bidirectional"),
    ],
)
def test_heads_are_those_of_the_checkpoint(tmp_path, capsys, architecture, heads, attention):
    save_hf_model(tmp_path, architecture)
    pretrained = open_pretrained(tmp_path)
    assert set(pretrained.spec.heads) == heads
    assert pretrained.spec.output_size == VOCAB
    assert objective_from(pretrained.objective).abilities().attention == attention
    pretrained.weights()
    said = capsys.readouterr().err
    assert ("has no token head" in said) == ("token" not in heads)
    assert ("has no sentence head" in said) == (architecture.startswith("Bert") and "sentence" not in heads)
    assert ("does not use: classifier" in said) == (architecture == "BertForTokenClassification")


@pytest.mark.parametrize("storage", ["shards", "pickle", "old pickle", "old names"])
def test_every_storage_gives_the_same_weights(tmp_path, capsys, storage):
    model = save_hf_model(tmp_path, "BertForPreTraining")
    expected = everything(tmp_path)
    if storage == "shards":
        (tmp_path / "model.safetensors").unlink()
        model.save_pretrained(tmp_path, max_shard_size="10KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    elif storage == "old names":

        def old(name):
            return (
                name.removeprefix("bert.")
                .replace("Norm.weight", "Norm.gamma")
                .replace("Norm.bias", "Norm.beta")
            )

        edit_tensors(tmp_path, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    else:
        pickle_instead(tmp_path, model.state_dict(), _use_new_zipfile_serialization=storage == "pickle")
    torch.testing.assert_close(everything(tmp_path), expected, atol=0, rtol=0)
    assert "warning" not in capsys.readouterr().err


def test_half_precision_is_read_as_fp32(tmp_path):
    model = save_hf_model(tmp_path, "LlamaForCausalLM").bfloat16()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        everything(tmp_path)["output.weight"], model.lm_head.weight.float(), atol=0, rtol=0
    )


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(tmp_path):
    model = save_hf_model(tmp_path, "GPT2LMHeadModel")
    pickle_instead(tmp_path, {**model.state_dict(), "extra": Touch(tmp_path / "ran")})
    with pytest.raises(UserError, match="runs no code"):
        everything(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_opening_imports_neither_torch_nor_transformers(tmp_path):
    model = save_hf_model(tmp_path / "safe", "GPT2LMHeadModel")
    pickle_instead(shutil.copytree(tmp_path / "safe", tmp_path / "pickled"), model.state_dict())
    script = (
        "import sys; from ambilm.huggingface import open_pretrained\n"
        "print([open_pretrained(name).spec.config.layers for name in ('safe', 'pickled')])\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[2, 2]", "set()"], done.stderr


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("LlamaModel", "rope_scaling", {"type": "yarn", "factor": 2.0}),
        ("LlamaModel", "rope_parameters", {"rope_type": "llama3", "rope_theta": 5e5}),
        ("Qwen3Model", "attention_bias", True),
        ("MistralModel", "layer_types", ["full_attention"] * 2),
        ("LlamaModel", "hidden_act", "gelu"),
        ("LlamaModel", "attention_bias", True),
        ("LlamaModel", "is_causal", False),
        ("LlamaModel", "quantization_config", {"bits": 4}),
        ("LlamaModel", "auto_map", {"AutoModel": "custom.Model"}),
        ("GPT2Model", "scale_attn_by_inverse_layer_idx", True),
        ("GPT2Model", "activation_function", "silu"),
        ("GPT2Model", "model_type", "t5"),
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "is_decoder", True),
        ("RobertaModel", "pad_token_id", 0),
        ("XLNetModel", "clamp_len", 4),
        ("XLNetModel", "attn_type", "uni"),
    ],
)
def test_options_that_are_not_computed_are_refused_by_name(tmp_path, architecture, key, value):
    save_hf_model(tmp_path, architecture)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(UserError, match=f"(sets|has the) {key}"):
        open_pretrained(tmp_path)


def test_the_older_key_for_the_rotary_base_is_read(tmp_path):
    save_hf_model(tmp_path, "LlamaModel")
    edit_config(tmp_path, rope_parameters=None, rope_scaling=None, rope_theta=123.0)
    assert open_pretrained(tmp_path).spec.config.rotary_base == 123


@pytest.mark.parametrize(
    "name",
    ["bert.encoder.layer.1.attention.self.key.bias", "cls.predictions.bias", "bert.pooler.dense.weight"],
)
def test_a_missing_tensor_is_never_left_random(tmp_path, name):
    save_hf_model(tmp_path, "BertForPreTraining")
    edit_tensors(tmp_path, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(UserError, match=f"lacks weights.*{name}"):
        open_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": VOCAB + 1}, "does not fit"),
        ({"num_key_value_heads": 1}, "does not fit"),
        ({"num_hidden_layers": 3}, "lacks weights"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"tie_word_embeddings": True}, "the two differ"),
        ({"hidden_size": "wide"}, "config.json|head_dim"),
        ({"rope_parameters": 5}, "malformed"),
    ],
)
def test_a_config_that_belies_its_weights_is_refused(tmp_path, change, message):
    save_hf_model(tmp_path, "LlamaForCausalLM")
    edit_config(tmp_path, **change)
    with pytest.raises(UserError, match=message):
        everything(tmp_path)


def test_what_is_no_model_is_refused(tmp_path):
    def refuses(path, message):
        with pytest.raises(UserError, match=message):
            open_pretrained(path)

    refuses(tmp_path, "has no config.json")
    refuses(tmp_path / "absent", "There is no model at")
    save_hf_model(tmp_path, "GPT2Model")
    weights = tmp_path / "model.safetensors"
    refuses(weights, "There is no model at")
    weights.write_bytes(weights.read_bytes()[:-10])
    refuses(tmp_path, "is damaged")
    weights.unlink()
    refuses(tmp_path, "has neither")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "absent.safetensors"}}')
    refuses(tmp_path, "names the shard absent")
    (tmp_path / "config.json").write_text("{")
    refuses(tmp_path, "not valid JSON")


def test_a_hub_that_is_out_of_reach_gives_advice(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "ambilm", "export", "someone/model", "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Check the name and the connection" in done.stderr
    assert "Traceback" not in done.stderr

"""`model.attention_dropout`, and the kernels that SDPA may choose."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ambilm.example import pack
from ambilm.huggingface import open_pretrained
from ambilm.huggingface.family import FAMILIES
from ambilm.models.attention import relative, sdpa
from ambilm.models.batch import Batch
from ambilm.runs.presets import load_config
from tests.huggingface.samples import save_hf_model
from tests.models.small import small_model, text

EXAMPLE = pack([text(9), text(7, reveal=0)])


def loss(model, seed=0):
    return model.train()(Batch(EXAMPLE, model.spec, model.placement, model.device, seed=(seed,)))[0]


@pytest.mark.parametrize("architecture", ["shared", "xlnet"])
def test_dropout_in_attention_alone_is_a_function_of_the_seed(architecture):
    model = small_model(architecture, attention_dropout=0.3)
    assert loss(model) == loss(model) != loss(model, seed=1)


@pytest.fixture
def calls(monkeypatch):
    """Of each call of SDPA: its dropout, and whether cuDNN was allowed."""
    seen = []

    def watched(query, key, value, mask, dropout, *more, **options):
        seen.append((dropout, torch.backends.cuda.cudnn_sdp_enabled()))
        return scaled_dot_product_attention(query, key, value, mask, dropout, *more, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watched)
    return seen


@pytest.mark.parametrize(("given", "rate"), [(None, 0.2), (0.0, 0.0), (0.4, 0.4)])
def test_it_follows_dropout_unless_it_is_set(calls, given, rate):
    loss(small_model(dropout=0.2, attention_dropout=given))
    assert {dropout for dropout, _ in calls} == {rate}


@pytest.mark.parametrize(("architecture", "passes"), [("shared", 1), ("xlnet", 2)])
def test_cudnn_is_excluded_from_every_call_and_from_nothing_else(calls, monkeypatch, architecture, passes):
    """Relative attention calls SDPA again in the backward pass."""
    monkeypatch.setattr(relative, "_FUSES_A_BIAS", {"cpu"})
    loss(small_model(architecture, dropout=0.1)).backward()
    assert calls == [(0.1, False)] * passes * 3 * 2  # layers, documents
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("architecture", "family", "key", "usual"),
    [
        ("GPT2LMHeadModel", "gpt2", "attn_pdrop", 0.1),
        ("BertForMaskedLM", "bert", "attention_probs_dropout_prob", 0.1),
        ("LlamaForCausalLM", "llama", "attention_dropout", 0.0),
    ],
)
def test_it_is_imported_and_exported(tmp_path, architecture, family, key, usual):
    for rate, stored in ((usual, None), (0.25, 0.25)):
        save_hf_model(tmp_path / str(rate), architecture, **{key: rate})
        config = open_pretrained(tmp_path / str(rate)).spec.config
        assert config.attention_dropout == stored
        assert FAMILIES.built_in[family]().write_config(config, causal=True)[key] == rate


def test_a_config_stored_without_it_does_not_need_its_starting_model(tmp_path):
    stored = load_config("tiny").model_dump(mode="json") | {"init_from": str(tmp_path / "gone")}
    del stored["model"]["attention_dropout"]
    assert load_config(stored).model.attention_dropout is None

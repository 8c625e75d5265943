"""The family of docs/guides/extending/model-family.md, added as one file."""

import numpy as np
import pytest
import torch

from ambilm.errors import UserError
from ambilm.example import Example, Targets
from ambilm.exporting.export import export
from ambilm.huggingface import open_pretrained
from ambilm.models.transformer import Transformer
from tests.extending import installed
from tests.huggingface.samples import save_hf_model
from tests.runs.stored import checkpoint


def test_it_imports(tmp_path):
    theirs = save_hf_model(
        tmp_path / "a", "StableLmForCausalLM", num_key_value_heads=2, partial_rotary_factor=1.0
    )
    save_hf_model(tmp_path / "partial", "StableLmForCausalLM", num_key_value_heads=2)
    with installed("model-family", tmp_path):
        model, tokens = open_pretrained(tmp_path / "a"), np.arange(5, 20)
        example = Example.of(tokens, {"token": Targets.of(np.arange(15), tokens)})
        logits = Transformer.whole(model.spec, model.weights()).logits(example)["token"]
        torch.testing.assert_close(logits, theirs(torch.tensor(tokens)[None]).logits[0], atol=1e-5, rtol=0)
        with pytest.raises(UserError, match="partial_rotary_factor"):
            open_pretrained(tmp_path / "partial")


def test_it_exports_what_was_refused_and_nothing_else(tmp_path):
    source = checkpoint(tmp_path / "source", "modern", {"model": {"norm": "layer"}})
    with pytest.raises(UserError, match=r"model\.norm=layer"):
        export(source, tmp_path / "out")
    with installed("model-family", tmp_path):
        result = export(source, tmp_path / "out")
        assert result.architecture == "StableLmForCausalLM" and result.logit_difference < 1e-4
        assert (
            export(checkpoint(tmp_path / "llama", "modern"), tmp_path / "b").architecture
            == "LlamaForCausalLM"
        )

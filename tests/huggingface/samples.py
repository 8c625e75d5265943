"""Small random models of transformers' own, saved as a user would save them."""

import torch
import transformers

VOCAB = 101
_SIZE = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4, "intermediate_size": 40}
_SIZES = {
    "GPT2": {"n_layer": 2, "n_embd": 24, "n_head": 4, "n_positions": 32},
    "XLNet": {"n_layer": 3, "d_model": 24, "n_head": 4, "d_inner": 40},
}


def save_hf_model(folder, architecture, saving=None, **config):
    """Every weight is random, biases and gains included, and large enough for attention to be sharp."""
    kind = getattr(transformers, architecture)
    size = _SIZES.get(kind.config_class.__name__.removesuffix("Config"), _SIZE)
    torch.manual_seed(0)
    model = kind(kind.config_class(**{"vocab_size": VOCAB, **size, **config})).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model

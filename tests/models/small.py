"""Small models with weights large enough that every term matters."""

import numpy as np
import torch

from ambilm.document import Document, Vocabulary
from ambilm.example import Example, Targets
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import pretraining_heads
from ambilm.models.parameters import parameter_specs
from ambilm.models.transformer import Transformer

VOCABULARY = Vocabulary(size=101, end=0, mask=1, cls=2, sep=3, special=(0, 1, 2, 3))
ARCHITECTURES = {
    "shared": {"segment_types": 6},
    "bert": {
        "norm_placement": "post",
        "positions": "learned",
        "segment_types": 6,
        "embedding_norm": True,
        "head_transform": True,
        "output_bias": True,
    },
    "xlnet": {"norm_placement": "post", "positions": "relative", "bias": "mlp", "output_bias": True},
    "modern": {
        "positions": "rotary",
        "norm": "rms",
        "activation": "swiglu",
        "bias": "none",
        "kv_heads": 2,
        "tied_output": False,
    },
}


def small_spec(architecture="shared", **changes):
    settings = {"layers": 3, "width": 32, "heads": 4, "max_positions": 64, **ARCHITECTURES[architecture]}
    config = ModelConfig(**settings | changes)
    return ModelSpec(
        config=config, vocab_size=101, output_size=101, heads=pretraining_heads(), query_stream=True
    )


def random_weights(spec):
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(entry.shape, generator=generator) + name.endswith("norm.weight")
        for name, entry in parameter_specs(spec).items()
    }


def small_model(architecture="shared", **changes):
    spec = small_spec(architecture, **changes)
    return Transformer.whole(spec, random_weights(spec))


def text(length, seed=0, targets=None, **layout):
    rng = np.random.default_rng(seed)
    at = np.arange(length) if targets is None else np.asarray(targets)
    return Example.of(
        rng.integers(101, size=length), {"token": Targets.of(at, rng.integers(101, size=len(at)))}, **layout
    )


def document_of(tokens, id=0):
    index = np.arange(len(tokens))
    return Document(id, np.asarray(tokens), word_start=index % 3 != 1, sentence_start=index % 6 == 0)

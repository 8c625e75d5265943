"""Checkpoints of small random models, written without training."""

import json
from functools import cache

import torch

from ambilm.models.weights import initial_weights
from ambilm.runs.checkpoints import FORMAT, RECORD, describe_file
from ambilm.runs.presets import load_config
from ambilm.runs.tensor_store import join_parts, write_part
from tests.corpora import make_tokenizer

tokenizer = cache(make_tokenizer)


def checkpoint(folder, *layers, heads=None, output_size=None, step=100, seq_len=48, depth=2, **sections):
    """A checkpoint in which no weight is at its initial value, biases and gains included."""
    size = {"model": {"layers": depth, "width": 32, "heads": 4, "max_positions": 48}, "train": {"steps": 100}}
    config = load_config(*layers, size)
    if (longest := config.longest_row(seq_len)) > seq_len:
        config = load_config(*layers, size, {"model": {"max_positions": longest}})
    spec = config.model_spec(tokenizer().vocabulary.size, seq_len, output_size)
    spec = spec if heads is None else spec.model_copy(update={"heads": heads})
    torch.manual_seed(0)
    state = {f"model.{name}": w + 0.2 * torch.randn_like(w) for name, w in initial_weights(spec, 0).items()}
    tokenizer().save(folder / "tokenizer")
    join_parts(folder, [write_part(folder, "model", state)])
    record = {
        "format": FORMAT,
        "step": step,
        "seq_len": seq_len,
        "config": config.model_dump(mode="json"),
        "model": spec.model_dump(),
        "files": {"model.distcp": describe_file(folder / "model.distcp")},
    }
    (folder / RECORD).write_text(json.dumps(record | sections))
    return folder

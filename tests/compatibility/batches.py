"""The runs whose batches are compared with the release's, and the hash that compares them."""

import hashlib

import numpy as np

import ambilm
from tests.compatibility.private import held_out_rows, training_batches
from tests.compatibility.programs import GAP, SMALL

STEPS = 12

_NAMES = (
    *("nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre"),
    *("gpt2", "bert", "unilm", "spanbert", "xlnet", "diffusion", "mntp"),
)
_MEMORY = {"name": "xlnet", "memory": True, "memory_length": 24}
_PHASES = [
    {"objective": "nxtuni", "share": 0.25},
    {"objective": {"name": "mskbi", "mask_rate": 0.4, "final_mask_rate": 0.1}, "share": 0.5},
    {"objective": "unilm", "share": 0.25},
]


def _case(objective, corpora=None, **sections):
    return corpora or {"documents": 1}, {"objective": objective, **sections}


CASES = {
    **{name: _case(name) for name in _NAMES},
    "bert-whole-words": _case({"name": "bert", "whole_words": True, "sentence_task": False}),
    "spanbert-single-tokens": _case({"name": "spanbert", "spans": False}),
    "xlnet-single-tokens": _case({"name": "xlnet", "spans": False}),
    "xlnet-bidirectional-data": _case({"name": "xlnet", "bidirectional_data": True}, {"stream": 1}),
    "xlnet-memory": _case(_MEMORY, {"stream": 1}, model={"positions": "relative"}),
    "xlnet-memory-bidirectional-data": _case(
        _MEMORY | {"bidirectional_data": True}, {"stream": 1}, model={"positions": "relative"}
    ),
    "gpt-bert": ({"documents": 1}, "gpt-bert"),
    "schedule": _case({"name": "schedule", "phases": _PHASES}),
    "custom": _case(GAP),
    "stream": _case("hybpre", {"stream": 1}),
    "long-blocks": _case("bert", {"long-blocks": 1}),
    "mixed-corpora": _case("hybpre", {"documents": 2, "long-blocks": 1}),
    "documents-not-isolated": _case("hybpre", data={"isolate_documents": False}),
    "another-seed": _case("hybpre", train={"seed": 2**32 - 1}),
    "batch-larger-than-the-corpus": _case("hybpre", train={"global_batch": 70}),
}
"""The weight of each corpus, and a preset or run settings."""


def prepare_long_blocks(root):
    """A corpus with more rows in a block than the stored ones have, which is too large to store."""
    source = root / "repeated.jsonl"
    source.write_bytes((root / "texts.jsonl").read_bytes() * 16)
    options = {"seq_len": 32, "holdout": 0.2, "workers": 1, "quiet": True}
    ambilm.prepare(source, root / "long-blocks", tokenizer=root / "documents" / "tokenizer", **options)


def config_of(root, case):
    corpora, settings = CASES[case]
    shared = {
        "data": {"sources": [{"path": str(root / name), "weight": each} for name, each in corpora.items()]},
        "train": {"steps": STEPS, "global_batch": 6, "seed": 7, "validate_rows": 9},
    }
    return ambilm.load_config(SMALL, shared, settings)


def hashes(root, case):
    config = config_of(root, case)
    return {
        "steps": [digest(rows) for rows in training_batches(config)],
        "held_out": [digest(held_out_rows(config, progress)) for progress in (0.0, 0.5, 0.9)],
    }


def digest(examples):
    """Covers the values, dtype and shape of every field of the examples and of their targets."""
    state = hashlib.sha256()

    def add(name, value):
        array = np.asarray(value)
        state.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())

    for example in examples:
        for field in ("tokens", "positions", "types", "document", "reveal", "horizon", "keep"):
            add(field, getattr(example, field))
        for term in sorted(example.targets):
            for field in ("at", "label", "offset", "weight", "normaliser"):
                add(f"{term}.{field}", getattr(example.targets[term], field))
    return state.hexdigest()[:16]

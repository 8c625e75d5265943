"""Layers of config for the architectures of today's published models."""

from ambilm.runs.presets import load_config

_ROTARY = {"positions": "rotary", "norm": "rms", "activation": "swiglu", "bias": "none"}
_SIZES = {"layers", "width", "heads", "mlp_width", "max_positions"}

WINDOWED = {"model": _ROTARY | {"window": 3}}
QWEN2 = {"model": _ROTARY | {"bias": "qkv", "kv_heads": 2}}
QWEN3 = {"model": _ROTARY | {"qk_norm": True, "head_dim": 12, "kv_heads": 2}}
LLAMA3 = {"model": _ROTARY | {"rotary_scaling": {"factor": 8, "original_positions": 64}}}
MODERNBERT = {
    "model": load_config("modernbert-base").model.model_dump(exclude=_SIZES, exclude_defaults=True)
    | {"window": 3}
}

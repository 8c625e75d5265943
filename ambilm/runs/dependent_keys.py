"""The keys of a preset that a later setting undoes, as `model.positions` does `model.rotary_base`.

A config refuses a key that has no effect. That is right for one which the user wrote, but a preset's key
would then keep the user from changing the setting that it depends on.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ambilm.settings import flatten


def without_outdone_keys(values: Mapping[str, Any], from_presets: Collection[str]) -> dict[str, Any]:
    """Drop the keys of merged settings that came `from_presets`, and cannot stand beside the others."""
    kept = dict(values)
    for key in _outdone_keys(flatten(values), from_presets):
        section, name = key.split(".")
        if key in from_presets and isinstance(kept[section], Mapping):
            kept[section] = {each: value for each, value in kept[section].items() if each != name}
    return kept


def _outdone_keys(flat: Mapping[str, Any], from_presets: Collection[str]) -> Iterator[str]:
    is_sizes_own = {"model.positions", "model.rotary_base"}.issubset(from_presets)  # and not `modern`'s
    if is_sizes_own and flat.get("model.positions") == "rotary" and _has_odd_heads(flat):
        yield from ("model.positions", "model.rotary_base", "model.window_rotary_base")
    if flat.get("model.positions") != "rotary":
        yield from ("model.rotary_base", "model.window_rotary_base")
    if flat.get("model.init") == "fairseq":
        yield "model.init_std"
    if flat.get("model.norm") == "rms" and flat.get("model.norm_bias") is False:
        yield "model.norm_bias" if "model.norm_bias" in from_presets else "model.norm"
    if "model.window" in flat and not flat["model.window"]:
        yield from ("model.global_every", "model.window_rotary_base")
    if "model.global_every" in flat and not flat["model.global_every"]:
        yield "model.window_rotary_base"
    if flat.get("model.head_transform") is False:
        yield "model.transform_bias"

    if flat.get("optimizer.schedule") != "wsd":
        yield "optimizer.decay"
    if flat.get("optimizer.schedule") == "constant":
        yield "optimizer.final_lr"
    warmup, decay = flat.get("optimizer.warmup"), flat.get("optimizer.decay")
    if isinstance(warmup, int | float) and isinstance(decay, int | float) and warmup + decay > 1:
        if "optimizer.decay" in from_presets:  # no plateau is left, which is the linear schedule
            yield from ("optimizer.schedule", "optimizer.decay")
        else:
            yield "optimizer.warmup"


def _has_odd_heads(flat: Mapping[str, Any]) -> bool:
    """Rotary positions turn pairs of a head's numbers, so they cannot serve a head of odd width."""
    width, heads, head_width = (flat.get(f"model.{key}") for key in ("width", "heads", "head_dim"))
    if head_width is None and isinstance(width, int) and isinstance(heads, int) and heads > 0:
        head_width = width // heads
    return isinstance(head_width, int) and head_width % 2 == 1

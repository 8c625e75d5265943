"""Qwen3: Qwen2 without biases, with normalised queries and keys, and with heads of a width of their own."""

from collections.abc import Iterator
from typing import ClassVar

from ambilm.huggingface.families.qwen2 import Qwen2
from ambilm.huggingface.family import FAMILIES, Link, affine
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("qwen3")
class Qwen3(Qwen2):
    traits: ClassVar = {**Qwen2.traits, "bias": "none", "qk_norm": True}
    only: ClassVar = {**Qwen2.only, "attention_bias": False}
    head_dim = 128
    classes: ClassVar = {
        "causal": "Qwen3ForCausalLM",
        "tag": "Qwen3ForTokenClassification",
        "backbone": "Qwen3Model",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary"

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        yield from super().layer(config, ours, index)
        for part in ("query", "key"):
            theirs = f"model.layers.{index}.self_attn.{part[0]}_norm"
            yield from affine(f"{ours}.self_attention.core_attention.{part}_norm", theirs)

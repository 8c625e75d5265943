"""Mistral: Llama's layer without biases, with one sliding window in every layer or in none."""

from typing import Any, ClassVar

from ambilm.huggingface.families.llama import Llama
from ambilm.huggingface.family import FAMILIES, Json, Unsupported
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("mistral")
class Mistral(Llama):
    keys: ClassVar = {
        **Llama.keys,
        "kv_heads": ("num_key_value_heads", 8),
        "mlp_width": ("intermediate_size", 14336),
        "max_positions": ("max_position_embeddings", 131072),
    }
    traits: ClassVar = {**Llama.traits, "bias": "none"}
    chooses = (*Llama.chooses, "window")
    classes: ClassVar = {
        "causal": "MistralForCausalLM",
        "tag": "MistralForTokenClassification",
        "backbone": "MistralModel",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary"

    def read_config(self, values: Json) -> dict[str, Any]:
        if values.get("layer_types"):  # transformers then loads another class, which obeys them
            raise Unsupported("layer_types", values["layer_types"])
        # transformers' causal window counts the slot itself, and its bidirectional one does not.
        size = values.get("sliding_window", 4096)
        return super().read_config(values) | {"window": size and size - values.get("is_causal", True)}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        return super().write_config(config, causal) | {
            "sliding_window": config.window and config.window + causal
        }

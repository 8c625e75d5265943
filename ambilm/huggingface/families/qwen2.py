"""Qwen2 and Qwen2.5: Llama's layer with a bias on query, key and value."""

from typing import Any, ClassVar

from ambilm.huggingface.families.llama import Llama
from ambilm.huggingface.family import FAMILIES, Json
from ambilm.huggingface.layer_types import FULL, SLIDING, layer_types, read_layer_types
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("qwen2")
class Qwen2(Llama):
    keys: ClassVar = {
        **Llama.keys,
        "kv_heads": ("num_key_value_heads", 32),
        "mlp_width": ("intermediate_size", 22016),
        "max_positions": ("max_position_embeddings", 32768),
    }
    traits: ClassVar = {**Llama.traits, "bias": "qkv"}
    chooses = (*Llama.chooses, "window", "global_every")
    vocab_size = 151936
    classes: ClassVar = {
        "causal": "Qwen2ForCausalLM",
        "tag": "Qwen2ForTokenClassification",
        "backbone": "Qwen2Model",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        """Under this `model_type`, transformers divides a text in Qwen's way, whatever is stored."""
        return spec.imported is not None and spec.imported.family == "qwen2"

    def read_config(self, values: Json) -> dict[str, Any]:
        fields = super().read_config(values)
        if not (size := values.get("use_sliding_window") and values.get("sliding_window", 4096)):
            return fields
        from_layer = values.get("max_window_layers", 28)
        kinds = values.get("layer_types") or [
            SLIDING if i >= from_layer else FULL for i in range(fields["layers"])
        ]
        return fields | read_layer_types(kinds, size - values.get("is_causal", True))  # as in Mistral

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        values = super().write_config(config, causal)
        if config.window:
            values |= {"use_sliding_window": True, "sliding_window": config.window + causal}
            values |= {
                "layer_types": layer_types(config),
                "max_window_layers": int(bool(config.global_every)),
            }
        return values

"""Llama, and EuroBERT, which is the same layer as an encoder."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ambilm.huggingface.family import FAMILIES, Family, Json, Link, Unsupported, affine
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("llama")
class Llama(Family):
    prefix = "model."
    keys: ClassVar = {
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "mlp_width": ("intermediate_size", 11008),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "max_positions": ("max_position_embeddings", 2048),
        "rotary_base": ("rope_theta", 10_000.0),
        "tied_output": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    traits: ClassVar = {"positions": "rotary", "norm": "rms", "activation": "swiglu"}
    only: ClassVar = {"partial_rotary_factor": 1.0}
    vocab_size = 32000
    tagger = "score"
    classes: ClassVar = {
        "causal": "LlamaForCausalLM",
        "tag": "LlamaForTokenClassification",
        "backbone": "LlamaModel",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary" and causal

    def read_config(self, values: Json) -> dict[str, Any]:
        fields = super().read_config(values)
        for key in ("rope_parameters", "rope_scaling"):
            rope = values.get(key) or {}
            plain = rope.get("rope_type", rope.get("type", "default")) == "default"
            if not plain or rope.get("partial_rotary_factor", 1.0) != 1.0:
                raise Unsupported(key, rope)
            fields["rotary_base"] = rope.get("rope_theta", fields["rotary_base"])
        if values.get("head_dim") and values["head_dim"] * fields["heads"] != fields["width"]:
            raise Unsupported("head_dim", values["head_dim"])
        attention, mlp = values.get("attention_bias"), values.get("mlp_bias")
        if attention and not mlp:
            raise Unsupported("attention_bias, without mlp_bias,", attention)
        return fields | {"bias": "all" if attention else "mlp" if mlp else "none"}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        return super().write_config(config, causal) | {
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rotary_base},
            "attention_bias": config.bias == "all",
            "mlp_bias": config.bias != "none",
        }

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "nxtuni"}

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        yield Link("words.weight", ("model.embed_tokens.weight",))
        yield from affine("final_norm", "model.norm")

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        theirs = f"model.layers.{index}"
        projections = (f"{theirs}.self_attn.{part}_proj" for part in "qkv")
        yield from affine(f"{ours}.input_layernorm", f"{theirs}.input_layernorm")
        yield from affine(f"{ours}.self_attention.linear_qkv", *projections)
        yield from affine(f"{ours}.self_attention.linear_proj", f"{theirs}.self_attn.o_proj")
        yield from affine(f"{ours}.pre_mlp_layernorm", f"{theirs}.post_attention_layernorm")
        yield from affine(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj")
        yield from affine(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.down_proj")


@FAMILIES.register("eurobert")
class EuroBERT(Llama):
    keys: ClassVar = {
        **Llama.keys,
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "mlp_width": ("intermediate_size", 3072),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "max_positions": ("max_position_embeddings", 8192),
    }
    vocab_size = 128256
    tagger = "classifier"
    classes: ClassVar = {
        "masked": "EuroBertForMaskedLM",
        "tag": "EuroBertForTokenClassification",
        "backbone": "EuroBertModel",
    }
    needs_mask_token_id = True

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary" and not causal

    def unsupported(self, spec: ModelSpec, causal: bool) -> list[str]:
        """It can have an output bias, which `mlp_bias` switches on."""
        return [key for key in super().unsupported(spec, causal) if key != "output_bias"]

    def read_config(self, values: Json) -> dict[str, Any]:
        return super().read_config(values) | {"output_bias": bool(values.get("mlp_bias"))}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        values = super().write_config(config, causal)
        return values | {"mlp_bias": values["mlp_bias"] or config.output_bias}

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "bert", "sentence_task": False}

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        if name == "token" and config.output_bias:
            yield Link("heads.token.decoder.bias", ("lm_head.bias",))

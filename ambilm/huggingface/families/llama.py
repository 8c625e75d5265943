"""Llama, and EuroBERT, which is the same layer as an encoder."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ambilm.huggingface.family import FAMILIES, Family, Json, Link, Unsupported, affine
from ambilm.models.config import ModelConfig, ModelSpec, RotaryScaling

_LLAMA3 = {
    "factor": "factor",
    "original_max_position_embeddings": "original_positions",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}


def read_scaling(key: str, rope: Json) -> dict[str, Any] | None:
    """`model.rotary_scaling`, from the section `key` of a config.json."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    needed = {"default": {}, "linear": {"factor": "factor"}, "llama3": _LLAMA3}.get(kind)
    if needed is None or not needed.keys() <= rope.keys() or rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise Unsupported(key, rope)
    return {ours: rope[theirs] for theirs, ours in needed.items()} or None


def write_scaling(scaling: RotaryScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {}
    if not scaling.original_positions:
        return {"rope_type": "linear", "factor": scaling.factor}
    return {"rope_type": "llama3", **{theirs: getattr(scaling, ours) for theirs, ours in _LLAMA3.items()}}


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
    chooses: ClassVar[tuple[str, ...]] = ("head_dim", "rotary_scaling")
    head_dim: ClassVar[int | None] = None
    """transformers' default."""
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
            if rope := values.get(key):
                fields["rotary_base"] = rope.get("rope_theta", fields["rotary_base"])
                fields["rotary_scaling"] = read_scaling(key, rope)
        head_dim = values.get("head_dim", self.head_dim)
        fields["head_dim"] = head_dim if head_dim and head_dim * fields["heads"] != fields["width"] else None
        if "bias" in self.traits:
            return fields
        attention, mlp = values.get("attention_bias"), values.get("mlp_bias")
        if attention and not mlp:
            raise Unsupported("attention_bias, without mlp_bias,", attention)
        return fields | {"bias": "all" if attention else "mlp" if mlp else "none"}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        values = super().write_config(config, causal) | {"head_dim": config.head_width}
        scaling = write_scaling(config.rotary_scaling)
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": config.rotary_base, **scaling}
        if scaling:  # for readers of transformers 4's layout, which would otherwise ignore it
            values["rope_scaling"] = values["rope_parameters"]
        if "bias" not in self.traits:
            values |= {"attention_bias": "qkv" in config.biased, "mlp_bias": config.bias != "none"}
        if not causal and "masked" not in self.classes:
            values |= {"is_causal": False, "use_cache": False}
        return values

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
    token_roles = ("mask",)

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

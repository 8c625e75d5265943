"""ModernBERT, and the same layers as a decoder. Ettin's encoders and decoders are these two."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ambilm.huggingface.family import FAMILIES, Family, Json, Link, Unsupported, affine
from ambilm.huggingface.layer_types import FULL, SLIDING, layer_types, read_layer_types
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.kinds.tag import TAG

_BASES = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}


@FAMILIES.register("modernbert")
class ModernBERT(Family):
    prefix = "model."
    keys: ClassVar = {
        "layers": ("num_hidden_layers", 22),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "mlp_width": ("intermediate_size", 1152),
        "activation": ("hidden_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "norm_bias": ("norm_bias", False),
        "transform_bias": ("classifier_bias", False),
        "output_bias": ("decoder_bias", True),
        "max_positions": ("max_position_embeddings", 8192),
        "tied_output": ("tie_word_embeddings", True),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    traits: ClassVar = {
        "positions": "rotary",
        "activation": "geglu",
        "embedding_norm": True,
        "first_norm": False,
        "head_transform": True,
    }
    chooses = ("window", "global_every", "window_rotary_base", "output_bias")
    only: ClassVar = {"rope_scaling": None}
    vocab_size = 50368
    output = "decoder.weight"
    classes: ClassVar = {
        "masked": "ModernBertForMaskedLM",
        "tag": "ModernBertForTokenClassification",
        "backbone": "ModernBertModel",
    }
    token_roles = ("cls", "sep")
    shares_transform = True
    _transform: ClassVar[str] = "head"
    _own_slot: ClassVar[int] = 0
    """1 where transformers counts a slot itself into its window."""

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary" and not causal

    def unsupported(self, spec: ModelSpec, causal: bool) -> list[str]:
        config = spec.config
        lacks = {"head_transform": bool(spec.heads.keys() & {"token", TAG}) and not config.head_transform}
        return [*super().unsupported(spec, causal), *(key for key in lacks if lacks[key])]

    def read_config(self, values: Json) -> dict[str, Any]:
        is_bare = all(name.endswith("Model") for name in values.get("architectures") or ["unknown"])
        if values.get("classifier_activation", "gelu") != "gelu" and not is_bare:
            raise Unsupported("classifier_activation", values["classifier_activation"])
        fields, every = super().read_config(values), values.get("global_attn_every_n_layers", 3)
        kinds = values.get("layer_types") or [SLIDING if i % every else FULL for i in range(fields["layers"])]
        fields |= read_layer_types(kinds, values.get("local_attention", 128) // 2 - self._own_slot)
        bases = {}
        for kind, (key, default) in _BASES.items():
            rope = (values.get("rope_parameters") or {}).get(kind) or {}
            if rope.get("rope_type", "default") != "default":
                raise Unsupported("rope_parameters", values["rope_parameters"])
            bases[kind] = rope.get("rope_theta") or values.get(key, default)
        fields["rotary_base"] = bases[FULL if FULL in kinds else SLIDING]
        if fields.get("global_every") and bases[SLIDING] not in (None, bases[FULL]):
            fields["window_rotary_base"] = bases[SLIDING]
        attention, mlp = values.get("attention_bias"), values.get("mlp_bias")
        if attention and not mlp:
            raise Unsupported("attention_bias, without mlp_bias,", attention)
        return fields | {"bias": "all" if attention else "mlp" if mlp else "none"}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        bases = {FULL: config.rotary_base, SLIDING: config.window_rotary_base or config.rotary_base}
        values = super().write_config(config, causal) | {
            "attention_bias": "qkv" in config.biased,
            "mlp_bias": bool(config.biased),
            "embedding_dropout": config.dropout,
            "layer_types": layer_types(config),
            "local_attention": 2 * ((config.window or 64) + self._own_slot),
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
            },
        }
        if (
            config.global_every or not config.window
        ):  # the same in transformers 4's keys, where they can say it
            values["global_attn_every_n_layers"] = config.global_every or 1
        return values | {key: bases[kind] for kind, (key, _) in _BASES.items()}

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "bert", "sentence_task": False}

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        if name in ("token", TAG):
            yield from affine(f"heads.{name}.transform.dense", f"{self._transform}.dense")
            yield from affine(f"heads.{name}.transform.norm", f"{self._transform}.norm")
        if name == "token":
            yield Link("heads.token.decoder.bias", ("decoder.bias",))

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        twin = self.output if config.tied_output else None
        yield Link("words.weight", ("model.embeddings.tok_embeddings.weight",), twin=twin)
        yield from affine("embedding.norm", "model.embeddings.norm")
        yield from affine("final_norm", "model.final_norm")

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        theirs = f"model.layers.{index}"
        yield from affine(f"{ours}.input_layernorm", f"{theirs}.attn_norm")
        yield from self._query_key_value(f"{ours}.self_attention.linear_qkv", f"{theirs}.attn")
        yield from affine(f"{ours}.self_attention.linear_proj", f"{theirs}.attn.Wo")
        yield from affine(f"{ours}.pre_mlp_layernorm", f"{theirs}.mlp_norm")
        yield from affine(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.Wi")
        yield from affine(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.Wo")

    def _query_key_value(self, ours: str, theirs: str) -> Iterator[Link]:
        return affine(ours, f"{theirs}.Wqkv", fused=True)


@FAMILIES.register("modernbert-decoder")
class ModernBERTDecoder(ModernBERT):
    classes: ClassVar = {"causal": "ModernBertDecoderForCausalLM", "backbone": "ModernBertDecoderModel"}
    _transform, _own_slot = "lm_head", 1

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "rotary" and causal

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "nxtuni"}

    def _query_key_value(self, ours: str, theirs: str) -> Iterator[Link]:
        return affine(ours, *(f"{theirs}.{part}_proj" for part in "qkv"))

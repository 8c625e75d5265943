"""GPT-2, which also computes the shared backbone under causal attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ambilm.huggingface.family import FAMILIES, Family, Json, Link, affine
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import predicts_tokens


@FAMILIES.register("gpt2")
class GPT2(Family):
    prefix = "transformer."
    keys: ClassVar = {
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "max_positions": ("n_positions", 1024),
        "tied_output": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
    }
    traits: ClassVar = {"positions": "learned"}
    only: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    vocab_size = 50257
    classes: ClassVar = {
        "causal": "GPT2LMHeadModel",
        "tag": "GPT2ForTokenClassification",
        "backbone": "GPT2Model",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        config, has_lm_head = spec.config, predicts_tokens(spec)
        if config.positions not in ("learned", "sinusoidal") or config.norm_placement == "post":
            return False
        if has_lm_head and (config.head_transform or config.output_bias):
            return False
        # A GPT-2 that went on to train bidirectionally stays one, with `is_causal` off.
        return causal or (has_lm_head and config.positions == "learned" and not config.segment_types)

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        values = super().write_config(config, causal)
        values |= {"embd_pdrop": config.dropout}
        return values if causal else values | {"is_causal": False, "use_cache": False}

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "gpt2"}

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        yield Link("words.weight", ("transformer.wte.weight",))
        yield Link("embedding.positions.weight", ("transformer.wpe.weight",))
        yield from affine("final_norm", "transformer.ln_f")

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        theirs, attention = f"transformer.h.{index}", f"{ours}.self_attention"
        yield from affine(f"{ours}.input_layernorm", f"{theirs}.ln_1")
        yield from affine(f"{attention}.linear_qkv", f"{theirs}.attn.c_attn", transposed=True, fused=True)
        yield from affine(f"{attention}.linear_proj", f"{theirs}.attn.c_proj", transposed=True)
        yield from affine(f"{ours}.pre_mlp_layernorm", f"{theirs}.ln_2")
        yield from affine(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.c_fc", transposed=True)
        yield from affine(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.c_proj", transposed=True)

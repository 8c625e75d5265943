"""XLNet, whose attention weights are stored per head: [width, heads, head width]."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ambilm.errors import UserError
from ambilm.huggingface.family import FAMILIES, Family, Json, Link, Unsupported, affine
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("xlnet")
class XLNet(Family):
    prefix = "transformer."
    keys: ClassVar = {
        "layers": ("n_layer", 24),
        "width": ("d_model", 1024),
        "heads": ("n_head", 16),
        "mlp_width": ("d_inner", 4096),
        "activation": ("ff_activation", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "max_positions": ("ambilm_max_positions", 512),  # XLNet has no limit, and was pre-trained at 512
        "tied_output": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.1),
    }
    traits: ClassVar = {"positions": "relative", "norm_placement": "post", "bias": "mlp", "output_bias": True}
    only: ClassVar = {
        "attn_type": "bi",
        "bi_data": False,
        "summary_type": "last",
        "summary_activation": "tanh",
    }
    vocab_size = 32000
    output = "lm_loss.weight"
    pools = "last"
    classes: ClassVar = {
        "causal": "XLNetLMHeadModel",
        "class": "XLNetForSequenceClassification",
        "tag": "XLNetForTokenClassification",
        "backbone": "XLNetModel",
    }

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions == "relative"

    def unsupported(self, spec: ModelSpec, causal: bool) -> list[str]:
        if causal:
            raise UserError(
                "The model reads left to right with XLNet's attention, but transformers' XLNet generates "
                "only through a second stream, which this model never trained."
            )
        return super().unsupported(spec, causal)

    def read_config(self, values: Json) -> dict[str, Any]:
        if (values.get("clamp_len") or 0) > 0:
            raise Unsupported("clamp_len", values["clamp_len"])
        return super().read_config(values)

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        more = {"d_head": config.head_width, "summary_last_dropout": config.dropout}
        return super().write_config(config, causal) | more

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "xlnet"}

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        if name == "token":
            yield Link("heads.token.decoder.bias", ("lm_loss.bias",))
        elif name != "sentence":
            yield from affine(f"heads.{name}.pooler", "sequence_summary.summary")
            yield from affine(f"heads.{name}.output", "logits_proj")

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        yield Link("words.weight", ("transformer.word_embedding.weight",))
        yield Link("embedding.query", ("transformer.mask_emb",), shape=(1, 1, config.width))

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        theirs, mlp = f"transformer.layer.{index}.rel_attn", f"transformer.layer.{index}.ff"
        attention, core = f"{ours}.self_attention", f"{ours}.self_attention.core_attention"
        by_head = (config.width, config.heads, config.head_width)
        projections = tuple(f"{theirs}.{part}" for part in "qkv")
        yield Link(f"{attention}.linear_qkv.weight", projections, transposed=True, shape=by_head)
        yield Link(f"{attention}.linear_proj.weight", (f"{theirs}.o",), shape=by_head)
        yield Link(f"{core}.position_weight", (f"{theirs}.r",), transposed=True, shape=by_head)
        yield Link(f"{core}.segment_weight", (f"{theirs}.seg_embed",), transposed=True)
        for term, letter in (("content", "w"), ("position", "r"), ("segment", "s")):
            yield Link(f"{core}.{term}_bias", (f"{theirs}.r_{letter}_bias",))
        yield from affine(f"{ours}.input_layernorm", f"{theirs}.layer_norm")
        yield from affine(f"{ours}.mlp.linear_fc1", f"{mlp}.layer_1")
        yield from affine(f"{ours}.mlp.linear_fc2", f"{mlp}.layer_2")
        yield from affine(f"{ours}.pre_mlp_layernorm", f"{mlp}.layer_norm")

"""BERT, RoBERTa, and Megatron's pre-norm BERT, which computes the shared backbone as an encoder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from ambilm.huggingface.families.gpt2 import GPT2
from ambilm.huggingface.family import FAMILIES, Family, Json, Link, affine
from ambilm.models.config import ModelConfig, ModelSpec


@FAMILIES.register("bert")
class BERT(Family):
    prefix = "bert."
    keys: ClassVar = {
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "mlp_width": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "max_positions": ("max_position_embeddings", 512),
        "segment_types": ("type_vocab_size", 2),
        "tied_output": ("tie_word_embeddings", True),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    }
    traits: ClassVar = {
        "positions": "learned",
        "norm_placement": "post",
        "embedding_norm": True,
        "head_transform": True,
        "output_bias": True,
    }
    only: ClassVar = {"position_embedding_type": "absolute", "add_cross_attention": False}
    vocab_size = 30522
    output = "cls.predictions.decoder.weight"
    pools = "first"
    classes: ClassVar = {
        "causal": "BertLMHeadModel",
        "masked": "BertForMaskedLM",
        "class": "BertForSequenceClassification",
        "tag": "BertForTokenClassification",
        "backbone": "BertModel",
    }
    _norms: ClassVar[tuple[str, str]] = ("attention.output.LayerNorm", "output.LayerNorm")

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        return spec.config.positions in ("learned", "sinusoidal") and spec.config.norm_placement == "post"

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        return super().write_config(config, causal) | {
            "type_vocab_size": max(config.segment_types, 1),
            "is_decoder": causal,
        }

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "bert", "sentence_task": config.segment_types > 1}

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        if name == "token":
            yield from affine("heads.token.transform.dense", "cls.predictions.transform.dense")
            yield from affine("heads.token.transform.norm", "cls.predictions.transform.LayerNorm")
            yield _output_bias("cls.predictions", config)
        else:
            output = "cls.seq_relationship" if name == "sentence" else "classifier"
            yield from affine(f"heads.{name}.pooler", "bert.pooler.dense")
            yield from affine(f"heads.{name}.output", output)

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        theirs = f"{self.prefix}embeddings"
        yield Link("words.weight", (f"{theirs}.word_embeddings.weight",))
        yield Link("embedding.positions.weight", (f"{theirs}.position_embeddings.weight",))
        yield Link("embedding.types.weight", (f"{theirs}.token_type_embeddings.weight",))
        yield from affine("embedding.norm", f"{theirs}.LayerNorm")
        yield from affine("final_norm", f"{self.prefix}encoder.ln")

    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        theirs = f"{self.prefix}encoder.layer.{index}"
        projections = (f"{theirs}.attention.self.{part}" for part in ("query", "key", "value"))
        yield from affine(f"{ours}.self_attention.linear_qkv", *projections)
        yield from affine(f"{ours}.self_attention.linear_proj", f"{theirs}.attention.output.dense")
        yield from affine(f"{ours}.input_layernorm", f"{theirs}.{self._norms[0]}")
        yield from affine(f"{ours}.mlp.linear_fc1", f"{theirs}.intermediate.dense")
        yield from affine(f"{ours}.mlp.linear_fc2", f"{theirs}.output.dense")
        yield from affine(f"{ours}.pre_mlp_layernorm", f"{theirs}.{self._norms[1]}")


@FAMILIES.register("megatron-bert")
class MegatronBERT(BERT):
    keys: ClassVar = {
        **BERT.keys,
        "layers": ("num_hidden_layers", 24),
        "width": ("hidden_size", 1024),
        "heads": ("num_attention_heads", 16),
        "mlp_width": ("intermediate_size", 4096),
    }
    traits: ClassVar = {"positions": "learned", "head_transform": True, "output_bias": True}
    vocab_size = 29056
    classes: ClassVar = {
        "causal": "MegatronBertForCausalLM",
        "masked": "MegatronBertForMaskedLM",
        "class": "MegatronBertForSequenceClassification",
        "tag": "MegatronBertForTokenClassification",
        "backbone": "MegatronBertModel",
    }
    _norms = ("attention.ln", "ln")

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        absolute = spec.config.positions in ("learned", "sinusoidal")
        return absolute and spec.config.norm_placement == "pre" and not GPT2().exports(spec, causal)


@FAMILIES.register("roberta")
class RoBERTa(BERT):
    """Import only. Without its two unused position rows it is a BERT, and it is exported as one."""

    prefix = "roberta."
    # Its head has GELU whatever the config says, and it counts positions from the one after the padding id.
    only: ClassVar = {**BERT.only, "hidden_act": "gelu", "pad_token_id": 1}
    vocab_size = 50265
    output = "lm_head.decoder.weight"
    _UNUSED_POSITIONS = 2

    def read_config(self, values: Json) -> dict[str, Any]:
        fields = super().read_config(values)
        return fields | {"max_positions": fields["max_positions"] - self._UNUSED_POSITIONS}

    def objective(self, config: ModelConfig) -> Json:
        return {"name": "bert", "sentence_task": False}

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        if name == "token":
            yield from affine("heads.token.transform.dense", "lm_head.dense")
            yield from affine("heads.token.transform.norm", "lm_head.layer_norm")
            yield _output_bias("lm_head", config)
        elif name != "sentence":
            yield from affine(f"heads.{name}.pooler", "classifier.dense")
            yield from affine(f"heads.{name}.output", "classifier.out_proj")

    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        for link in super().backbone(config):
            yield replace(link, first_row=self._UNUSED_POSITIONS) if "positions" in link.ours else link


def _output_bias(head: str, config: ModelConfig) -> Link:
    """transformers stores this bias twice and uses the decoder's. Only tied embeddings make the two one."""
    shared, used = f"{head}.bias", f"{head}.decoder.bias"
    name, twin = (shared, used) if config.tied_output else (used, shared)
    return Link("heads.token.decoder.bias", (name,), twin=twin)

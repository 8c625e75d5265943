"""Which stock class computes one of ambilm's models, and what it has no place for."""

from dataclasses import dataclass
from typing import Any

from ambilm.errors import UserError
from ambilm.huggingface.families.bert import BERT, MegatronBERT
from ambilm.huggingface.families.gpt2 import GPT2
from ambilm.huggingface.families.llama import EuroBERT, Llama
from ambilm.huggingface.families.xlnet import XLNet
from ambilm.huggingface.family import Family
from ambilm.models.config import ModelConfig, ModelSpec


@dataclass(frozen=True)
class Usage:
    """What the objective decides about a model's inputs."""

    causal: bool
    segment: int
    """The type of a single text. A class without segment types gets this one built in."""
    summary: str
    """The slot that a classifier reads."""
    masks: bool
    """Whether inputs hold the mask token."""


@dataclass(frozen=True)
class ExportTarget:
    family: Family
    usage: Usage
    source: ModelSpec
    """The model, with only the heads that are exported, the main one first."""
    spec: ModelSpec
    """The stock model, in ambilm's terms."""
    task: str
    """A key of `family.classes`."""
    left_out: tuple[str, ...]

    @property
    def architecture(self) -> str:
        return self.family.classes[self.task]

    @property
    def keeps_types(self) -> bool:
        return self.spec.config.segment_types > 1 or self.spec.config.positions == "relative"

    @property
    def idle_transform(self) -> bool:
        """Whether the stock head has a dense layer that the model lacks, and that must undo itself."""
        added = self.spec.config.head_transform and not self.source.config.head_transform
        return added and self.spec.predicts_tokens

    def config(self) -> dict[str, Any]:
        values = self.family.write_config(self.spec.config, self.usage.causal)
        return {"architectures": [self.architecture], **values, "vocab_size": self.spec.vocab_size}


def export_target(spec: ModelSpec, usage: Usage) -> ExportTarget:
    """Raises `UserError` with the reason if there is none."""
    family = _nearest_family(spec, usage)
    _refuse_differences(spec, usage, family)
    hf_config = ModelConfig.parse(family.read_config(family.write_config(spec.config, usage.causal)))
    kept = _heads_kept(spec, usage, family)
    source = spec.model_copy(update={"heads": {name: spec.heads[name] for name in kept}})
    left_out = [f"The {name} head." for name in spec.heads if name not in kept]

    folds_types = spec.config.segment_types > 0 and not hf_config.segment_types
    if folds_types and spec.config.segment_types > 1:
        left_out.append(f"Segment types: every token is read as type {usage.segment}, that of a single text.")
    # Without an output bias, only an output row of its own keeps an added mask token from being predicted.
    hides_mask = spec.output_size < spec.vocab_size and usage.masks and not hf_config.output_bias
    if hides_mask or (folds_types and hf_config.positions == "rotary"):
        hf_config = hf_config.model_copy(update={"tied_output": False})

    if not kept:
        task = "backbone"
    elif kept[0] != "token":
        task = "class"
    else:
        task = "masked" if not usage.causal and "masked" in family.classes else "causal"
    converted = source.model_copy(
        update={"config": hf_config, "query_stream": hf_config.positions == "relative"}
    )
    return ExportTarget(family, usage, source, converted, task, tuple(left_out))


def _nearest_family(spec: ModelSpec, usage: Usage) -> Family:
    config = spec.config
    if config.positions == "relative":
        return XLNet()
    if config.positions == "rotary":
        return Llama() if usage.causal else EuroBERT()
    if config.norm_placement == "post":
        return BERT()
    if spec.predicts_tokens and (config.head_transform or config.output_bias):
        return MegatronBERT()
    stays_gpt2 = config.positions == "learned" and not config.segment_types and spec.predicts_tokens
    return GPT2() if usage.causal or stays_gpt2 else MegatronBERT()


def _refuse_differences(spec: ModelSpec, usage: Usage, family: Family) -> None:
    config, traits = spec.config, family.traits
    if config.positions != "relative" and spec.query_stream and spec.predicts_tokens:
        raise UserError(
            "The model predicts through XLNet's second stream, which transformers has only with XLNet's own "
            "attention. A model trained from the xlnet-base preset can be exported."
        )
    if config.positions == "relative" and usage.causal:
        raise UserError(
            "The model reads left to right with XLNet's attention, but transformers' XLNet generates only "
            "through a second stream, which this model never trained."
        )
    fields = ModelConfig.model_fields
    layer = ("norm", "norm_placement", "embedding_norm")
    differing = [key for key in layer if getattr(config, key) != traits.get(key, fields[key].default)]
    if (config.activation == "swiglu") != (traits.get("activation") == "swiglu"):
        differing.append("activation")
    if config.positions == "relative" and config.bias == "all":
        differing.append("bias")
    if spec.predicts_tokens:
        has_bias = traits.get("output_bias") or isinstance(family, EuroBERT)
        differing += ["head_transform"] if config.head_transform and not traits.get("head_transform") else []
        differing += ["output_bias"] if config.output_bias and not has_bias else []
    if differing:
        settings = ", ".join(f"model.{key}={str(getattr(config, key)).lower()}" for key in differing)
        raise UserError(
            f"No stock class computes this architecture. The nearest, {family.classes['backbone']}, "
            f"does not have {settings}."
        )


def _heads_kept(spec: ModelSpec, usage: Usage, family: Family) -> list[str]:
    """A stock model has one pooler, which serves a fine-tuned classifier or else the sentence head."""
    pooling = [name for name, head in spec.heads.items() if head.kind in ("class", "regression")]
    tuned = [name for name in pooling if name != "sentence"]
    if tuned and family.pools == usage.summary:
        return tuned[:1]
    if "token" not in spec.heads:
        return []
    paired = "sentence" in pooling and family.pools == "first" and not usage.causal
    return ["token", "sentence"] if paired else ["token"]

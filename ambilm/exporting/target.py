"""Which transformers class computes one of ambilm's models, and what it has no place for."""

from dataclasses import dataclass
from typing import Any

from ambilm.errors import UserError
from ambilm.huggingface.family import FAMILIES, Family
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import predicts_tokens, pretraining_heads
from ambilm.models.heads.kinds.embedding import EMBEDDING
from ambilm.models.heads.kinds.tag import TAG
from ambilm.objectives import Abilities, Objective


@dataclass(frozen=True)
class ExportTarget:
    """A transformers class, and the model as that class holds it."""

    family: Family
    abilities: Abilities
    """They decide the exported model's attention, and the special tokens around its input."""
    source: ModelSpec
    """The model, with only the heads that are exported, the main one first."""
    spec: ModelSpec
    """The exported model, as ambilm would import it."""
    task: str
    """A key of `family.classes`."""
    left_out: tuple[str, ...]
    """A sentence for each part of the model that the class has no place for."""

    @property
    def causal(self) -> bool:
        return self.abilities.attention == "causal"

    @property
    def predicts_tokens(self) -> bool:
        return predicts_tokens(self.spec)

    @property
    def architecture(self) -> str:
        return self.family.classes[self.task]

    @property
    def keeps_types(self) -> bool:
        """Whether the exported model takes `token_type_ids`."""
        return self.spec.config.segment_types > 1 or self.spec.config.positions == "relative"

    @property
    def identity_transform(self) -> bool:
        """Whether the class's head has a dense layer that the model lacks, which must act as the identity."""
        added = self.spec.config.head_transform and not self.source.config.head_transform
        return added and self.predicts_tokens

    def config(self) -> dict[str, Any]:
        values = self.family.write_config(self.spec.config, self.causal)
        return {"architectures": [self.architecture], **values, "vocab_size": self.spec.vocab_size}


def export_target(spec: ModelSpec, abilities: Abilities) -> ExportTarget:
    """Raises `UserError` with the reason if no class computes the model."""
    causal, framing = abilities.attention == "causal", abilities.framing
    family = _choose_family(spec, causal)
    hf_config = ModelConfig.parse(family.read_config(family.write_config(spec.config, causal)))
    kept = _heads_kept(spec, family, causal, framing.summary)
    source = spec.model_copy(update={"heads": {name: spec.heads[name] for name in kept}})
    left_out = [f"The {name} head." for name in spec.heads if name not in (*kept, EMBEDDING)]

    folds_types = spec.config.segment_types > 0 and not hf_config.segment_types
    if folds_types and spec.config.segment_types > 1:
        single = framing.types[0]
        left_out.append(f"Segment types: every token is read as type {single}, that of a single text.")
    # Without an output bias, only an output row of its own keeps an added mask token from being predicted.
    hides_mask = spec.output_size < spec.vocab_size and reads_masks(abilities) and not hf_config.output_bias
    # With rotary positions the segment type is folded into the token embedding, but not into the output.
    if hides_mask or (folds_types and hf_config.positions == "rotary"):
        hf_config = hf_config.model_copy(update={"tied_output": False})

    if not kept:
        task = "backbone"
    elif kept[0] == TAG:
        task = "tag"
    elif kept[0] != "token":
        task = "class"
    else:
        task = "masked" if not causal and "masked" in family.classes else "causal"
    converted = source.model_copy(
        update={"config": hf_config, "query_stream": hf_config.positions == "relative"}
    )
    return ExportTarget(family, abilities, source, converted, task, tuple(left_out))


def export_caution(spec: ModelSpec, objective: Objective) -> str | None:
    """Say why a model that is about to be trained could not be exported afterwards, if it could not."""
    try:
        export_target(spec, objective.abilities())
    except UserError as error:
        return f"This model cannot be exported to transformers. {error}"
    return None


def reads_masks(abilities: Abilities) -> bool:
    """Whether the model's inputs may hold the mask token."""
    return bool(abilities.filling or abilities.append_mask or not abilities.left_to_right)


def _choose_family(spec: ModelSpec, causal: bool) -> Family:
    """Of the families that offer to export the model, one that computes it: its own, or else the first."""
    config = spec.config
    if config.positions != "relative" and spec.query_stream and predicts_tokens(spec):
        raise UserError(
            "The model predicts through XLNet's second stream, which transformers has only with XLNet's own "
            "attention. A model trained from the xlnet-base preset can be exported."
        )
    exporting = (each() for each in FAMILIES.built_in.values() if "exports" in vars(each))
    offers = {each: each.unsupported(spec, causal) for each in exporting if each.exports(spec, causal)}
    own = spec.imported and spec.imported.family
    family = min(offers, key=lambda each: (len(offers[each]), each.model_type != own))
    if offers[family]:
        settings = ", ".join(f"model.{key}={str(getattr(config, key)).lower()}" for key in offers[family])
        raise UserError(
            f"No transformers class computes this architecture. The nearest, {family.classes['backbone']}, "
            f"does not have {settings}."
        )
    return family


def _heads_kept(spec: ModelSpec, family: Family, causal: bool, summary: str) -> list[str]:
    """The names of the heads to export, the main one first. `summary` is the slot that a classifier reads.

    A transformers model has one pooler, which serves a fine-tuned classifier or else the sentence head.
    """
    if TAG in spec.heads and "tag" in family.classes:
        return [TAG]
    pooling = [name for name, head in spec.heads.items() if head.kind in ("class", "regression")]
    tuned = [name for name in pooling if name not in pretraining_heads()]
    if tuned and family.pools == summary:
        return tuned[:1]
    if "token" not in spec.heads:
        return []
    paired = "sentence" in pooling and family.pools == "first" and not causal
    return ["token", "sentence"] if paired else ["token"]

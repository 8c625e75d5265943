"""A family of Hugging Face models, described once for import and export: config keys and tensor names.

The families are the files of `families/`: see docs/guides/extending/model-family.md.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ambilm.models.config import GATED, ModelConfig, ModelSpec
from ambilm.models.heads.base import predicts_tokens
from ambilm.models.heads.kinds.tag import TAG
from ambilm.models.parameters import parameter_specs
from ambilm.registry import Registry

Json = Mapping[str, Any]

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "sentence": "AutoModelForNextSentencePrediction",
    "class": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "backbone": "AutoModel",
}

# transformers' name -> ambilm's. Export writes the first of transformers' names.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "swiglu",
    "swish": "swiglu",
}
_OF_SOME_FAMILIES = (
    "qk_norm",
    "window",
    "global_every",
    "window_rotary_base",
    "rotary_scaling",
    "first_norm",
)


class Unsupported(ValueError):
    """A config asks for something that ambilm does not compute."""

    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"it sets {key} to {json.dumps(value)}, which ambilm does not compute")


@dataclass(frozen=True)
class Link:
    """One of ambilm's parameters, as a Hugging Face checkpoint holds it."""

    ours: str
    theirs: tuple[str, ...]
    """Two are an MLP's gate and up, and three are query, key and value."""
    transposed: bool = False
    """Theirs is [inputs, outputs], as in GPT-2's `Conv1D`."""
    fused: bool = False
    """Query, key and value lie end to end in one tensor."""
    shape: tuple[int, ...] | None = None
    """Their shape, where it has more dimensions than ours."""
    first_row: int = 0
    """Import drops their rows before this one."""
    twin: str | None = None
    """Another name that transformers has for the same tensor."""


def affine(ours: str, *theirs: str, transposed: bool = False, fused: bool = False) -> Iterator[Link]:
    """The weight and the bias of a linear map or a norm."""
    yield Link(f"{ours}.weight", tuple(f"{name}.weight" for name in theirs), transposed, fused)
    yield Link(f"{ours}.bias", tuple(f"{name}.bias" for name in theirs), fused=fused)


def _gate(activation: str | None) -> str | None:
    return activation if activation in GATED else None


class Family(ABC):
    """Each subclass is registered under the `model_type` of its config.json."""

    prefix: ClassVar[str]
    """What the backbone's names start with, unless it was saved without a head."""
    keys: ClassVar[Mapping[str, tuple[str, Any]]]
    """For each field of `ModelConfig` that a config.json chooses: its key, and transformers' default."""
    traits: ClassVar[Json]
    """The fields of `ModelConfig` that the family always has."""
    chooses: ClassVar[Collection[str]] = ()
    """Further fields that its config.json can choose, and that `read_config` and `write_config` translate."""
    only: ClassVar[Json] = {}
    """Keys of a config.json, each with the one value that ambilm computes."""
    vocab_size: ClassVar[int]
    """transformers' default."""
    output: ClassVar[str] = "lm_head.weight"
    """The name of the projection onto the vocabulary."""
    pools: ClassVar[str | None] = None
    """The slot that its classifier reads, `first` or `last`, if that classifier is built like ambilm's."""
    tagger: ClassVar[str] = "classifier"
    """The name of its token classifier's linear layer."""
    classes: ClassVar[Mapping[str, str]]
    """The transformers class for each key of `AUTO_CLASSES` that a model can be exported as."""
    token_roles: ClassVar[tuple[str, ...]] = ()
    """Which of `mask`, `cls` and `sep` have their id in its config.json."""
    shares_transform: ClassVar[bool] = False
    """Whether its classifiers hold the dense layer of its LM head too, under the same name."""

    @property
    def model_type(self) -> str:
        return next(name for name, family in FAMILIES.built_in.items() if family is type(self))

    def exports(self, spec: ModelSpec, causal: bool) -> bool:
        """Whether export should try this family for the model. Not inherited: without it, it only imports."""
        return False

    def unsupported(self, spec: ModelSpec, causal: bool) -> list[str]:
        """The fields of the model's config that the family cannot compute, even with converted weights."""
        config = spec.config
        has = {key: self.traits.get(key, field.default) for key, field in ModelConfig.model_fields.items()}
        exact = ("norm", "norm_placement", "embedding_norm", *_OF_SOME_FAMILIES)
        differs = {key: getattr(config, key) != has[key] for key in exact}
        differs["head_dim"] = config.attention_width != config.width
        differs["activation"] = _gate(config.activation) != _gate(has["activation"])
        # A bias or a dense layer that the model lacks is no obstacle: it is set to do nothing.
        differs["bias"] = not config.biased <= config.model_copy(update={"bias": has["bias"]}).biased
        for key in ("head_transform", "output_bias"):
            differs[key] = predicts_tokens(spec) and getattr(config, key) and not has[key]
        return [key for key in differs if differs[key] and key not in self.chooses]

    def read_config(self, values: Json) -> dict[str, Any]:
        """The fields of the `ModelConfig` that a config.json describes."""
        for key, value in self.only.items():
            if values.get(key, value) != value:
                raise Unsupported(key, values[key])
        fields = {field: values.get(key, default) for field, (key, default) in self.keys.items()}
        activation = _ACTIVATIONS.get(fields["activation"])
        activation = (
            "geglu" if activation == "gelu" and self.traits.get("activation") == "geglu" else activation
        )
        if activation is None or _gate(activation) != _gate(self.traits.get("activation")):
            raise Unsupported(self.keys["activation"][0], fields["activation"])
        if fields.get("attention_dropout") == fields.get("dropout", 0.0):
            fields["attention_dropout"] = None  # so that setting `model.dropout` changes both
        init_std = values.get("initializer_range", 0.02)
        return {**fields, "activation": activation, "init_std": init_std, **self.traits}

    def write_config(self, config: ModelConfig, causal: bool) -> dict[str, Any]:
        """The config.json of the family's nearest model."""
        activation = next(
            (theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation), "gelu"
        )
        resolved = {"activation": activation, "mlp_width": config.inner_width, "kv_heads": config.kv_groups}
        fields = config.model_dump() | resolved | {"attention_dropout": config.attention_dropout_rate}
        values = {key: fields[field] for field, (key, _) in self.keys.items()}
        return {"model_type": self.model_type, **values, "initializer_range": config.init_std}

    def links(self, spec: ModelSpec) -> dict[str, Link]:
        """A link for each of the model's parameters. Links to parameters that it lacks are dropped."""
        links = [*self.backbone(spec.config), Link("output.weight", (self.output,))]
        for index in range(spec.config.layers):
            links += self.layer(spec.config, f"layers.{index}", index)
        for name in spec.heads:
            links += self.head_links(name, spec.config)
        found = {link.ours: link for link in links}
        return {name: found[name] for name in parameter_specs(spec)}

    def head_links(self, name: str, config: ModelConfig) -> Iterator[Link]:
        """`head`, but for a tagger, which is built alike in every family."""
        if name == TAG:
            yield from affine(f"heads.{TAG}.output", self.tagger)
        if name != TAG or self.shares_transform:
            yield from self.head(name, config)

    def head(self, name: str, config: ModelConfig) -> Iterator[Link]:
        """The links of the head `name`: `token`, `sentence`, or anything else for a fine-tuned classifier."""
        return iter(())

    @abstractmethod
    def objective(self, config: ModelConfig) -> Json:
        """The config section of the objective that the family is pre-trained with."""

    @abstractmethod
    def backbone(self, config: ModelConfig) -> Iterator[Link]:
        """The links outside the layers and the heads."""

    @abstractmethod
    def layer(self, config: ModelConfig, ours: str, index: int) -> Iterator[Link]:
        """The links of layer `index`, whose names in ambilm start with `ours`."""


FAMILIES = Registry[Family]("model family", Family, "ambilm.huggingface.families")

"""What each kind of head declares. The kinds are the files of `kinds/`: see docs/guides/extending/head.md."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ambilm.errors import UserError
from ambilm.models.config import HeadConfig, ModelConfig, ModelSpec
from ambilm.models.shapes import ParameterSpecs
from ambilm.registry import Registry

if TYPE_CHECKING:
    from torch import Tensor

Layers = dict[str, Any]
"""A head's torch modules, by the names that their parameters are stored under."""

BOUNDARY_OFFSETS = 15
"""Every `Targets.offset` is below this, so the boundary head predicts at most this many tokens of a span."""


@dataclass(frozen=True)
class HeadTargets:
    """`Targets` on the device: those of all of one head's loss terms, end to end."""

    at: "Tensor"
    """[targets, slots read]: indices into the final hidden states."""
    label: "Tensor"
    offset: "Tensor"
    scale: "Tensor"
    """[targets]: what each target's loss is multiplied by in the total that is differentiated."""


@dataclass(frozen=True)
class Head(ABC):
    """One way to turn final hidden states into a loss per target. Its file imports torch only in methods."""

    classes: int

    pretraining: ClassVar[Mapping[str, int]] = {}
    """The names under which an objective may give it targets, each with its `classes`. Not inherited."""
    slots: ClassVar[int | None] = 1
    """How many slots each target reads. None for any number."""
    predicts_tokens: ClassVar[bool] = False
    """Whether it ends in the LM head: the projection onto the vocabulary, with its fused cross entropy."""

    @abstractmethod
    def parameter_specs(self, spec: ModelSpec) -> ParameterSpecs:
        """The parameters of `layers`. Adding `output_bias_specs` gives the LM head a bias."""

    @abstractmethod
    def layers(self, config: ModelConfig) -> Layers:
        """Build the modules. They need no initial values, which `weights.initial_weights` gives by name."""

    @abstractmethod
    def forward(self, layers: Layers, states: "Tensor", targets: HeadTargets) -> "Tensor":
        """[slots, width] -> logits [targets, choices], or the LM head's input [targets, width].

        It must use every layer even with no targets. Under ZeRO, a rank that skipped one would leave the
        others waiting for its gradients.
        """

    def losses(self, logits: "Tensor", label: "Tensor") -> "Tensor":
        """fp32 [targets, choices] and [targets] -> [targets]. By default, the cross entropy."""
        return -logits.log_softmax(1).gather(1, label[:, None])[:, 0]

    def label_range(self, vocab_size: int, slots_read: int) -> int | None:
        """Labels are integers from 0 up to, but not including, this. None for real numbers."""
        return vocab_size if self.predicts_tokens else self.classes

    def multiply_adds(self, spec: ModelSpec) -> int:
        """Per target in the forward pass. By default, each of its matrices is applied once."""
        own = sum(math.prod(p.shape) for p in self.parameter_specs(spec).values() if len(p.shape) == 2)
        return own + spec.output_size * spec.config.width if self.predicts_tokens else own


HEADS = Registry[Head]("kind of head", Head, "ambilm.models.heads.kinds")


def make_head(config: HeadConfig) -> Head:
    try:
        return HEADS.get(config.kind)(config.classes)
    except ValueError as error:
        raise UserError(f"The model has an {error} Use the ambilm that trained it.") from None


def pretraining_heads() -> dict[str, HeadConfig]:
    """The heads that an objective's loss terms can name."""
    heads = {
        name: HeadConfig(kind=kind, classes=classes)
        for kind, head in HEADS.built_in.items()
        for name, classes in vars(head).get("pretraining", {}).items()
    }
    return dict(sorted(heads.items(), reverse=True))  # token, sentence, boundary: their order in checkpoints


def predicts_tokens(spec: ModelSpec) -> bool:
    """Whether any of the model's heads needs the projection onto the vocabulary."""
    return any(make_head(head).predicts_tokens for head in spec.heads.values())

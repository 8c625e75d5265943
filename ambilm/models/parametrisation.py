"""How the initial weights and the forward pass's multipliers depend on a model's width and depth.

Under `model.mup` these are CompleteP's rules (Dey et al., arXiv 2505.01618), and the optimizer applies the
rest of them. Nothing here imports torch.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from ambilm.changes import non_default
from ambilm.models.config import ModelConfig
from ambilm.models.shapes import ParameterSpec, ParameterSpecs

RESIDUAL_PROJECTIONS = ("self_attention.linear_proj.", "mlp.linear_fc2.")
# GPT-2 small's, at which the scaled words are 0.55 beside sinusoids of 0.71.
_BALANCED_STD, _BALANCED_WIDTH = 0.02, 768


@dataclass(frozen=True)
class Multipliers:
    """What the forward pass multiplies by. An export folds all of them into the weights."""

    embedding: float
    """The token embeddings."""
    query: float = 1.0
    """Attention's queries, beyond the usual 1/√(head width)."""
    branch: float = 1.0
    """What each sublayer adds to the residual stream."""
    logits: float = 1.0
    """The input of the projection onto the vocabulary."""

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        mup = config.mup
        # Sinusoids have amplitude 1, and would drown out token embeddings that were not scaled up.
        balance = (
            math.sqrt(mup.base_width if mup else config.width) if config.positions == "sinusoidal" else 1.0
        )
        if not mup:
            return cls(balance)
        return cls(
            embedding=balance * mup.embedding_multiplier,
            query=1 / math.sqrt(config.head_width),
            branch=1 / config.deepening,
            logits=mup.logit_multiplier / config.widening,
        )


class Draw(NamedTuple):
    """A tensor's initial values have a mean of zero."""

    distribution: Literal["normal", "uniform"]
    std: float


def initial_draw(name: str, specs: ParameterSpecs, config: ModelConfig) -> Draw | None:
    """For the parameter `name`, which is not a norm's gain. None means zeros."""
    if config.init == "fairseq":
        return _fairseq_draw(name, specs, config)
    if name.endswith(".bias"):
        return None
    if name == "words.weight":
        return Draw("normal", embedding_std_of(config))
    std = config.init_std
    if config.mup:
        std /= math.sqrt(config.widening) if specs[name].linear else 1
    elif config.norm_placement == "pre" and any(part in name for part in RESIDUAL_PROJECTIONS):
        std /= math.sqrt(2 * config.layers)
    return Draw("normal", std)


def embedding_std_of(config: ModelConfig) -> float:
    """Beside sinusoids, words are scaled by √width. With one std, they would outgrow the sinusoids."""
    if config.embedding_std:
        return config.embedding_std
    if config.positions == "sinusoidal" and not non_default(config, "mup", "init_std"):
        return _BALANCED_STD * math.sqrt(_BALANCED_WIDTH / config.width)
    return config.init_std


def _fairseq_draw(name: str, specs: ParameterSpecs, config: ModelConfig) -> Draw | None:
    """fairseq's language model: Xavier's rule in attention, and elsewhere torch's default for `nn.Linear`."""
    module, _, kind = name.rpartition(".")
    matrix = specs.get(f"{module}.weight", ParameterSpec(())) if kind == "bias" else specs[name]
    if not matrix.linear:
        return None if kind == "bias" else Draw("normal", 1 / math.sqrt(config.width))
    fan_in = matrix.shape[1]
    if module.endswith("linear_proj"):
        return None if kind == "bias" else Draw("uniform", 1 / math.sqrt(fan_in))
    if module.endswith("linear_qkv") and kind == "weight":  # three square matrices, with a gain of 1/√2
        return Draw("uniform", 1 / math.sqrt(2 * fan_in))
    return Draw("uniform", 1 / math.sqrt(3 * fan_in))

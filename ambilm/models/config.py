"""What a model is, in plain numbers. Nothing here imports torch."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ambilm.changes import MayChange, non_default
from ambilm.example import Ints
from ambilm.settings import Settings

Precision = Literal["auto", "fp32", "bf16"]
FastSetting = Literal["auto"] | bool
GATED = ("swiglu", "geglu")

# The model and the memory planner both read these.
LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}
"""By device type: about how many logits the LM head holds at once."""
KEYS_WITH_BIAS_KEPT = 2048
"""Batched relative attention keeps a number per score for the backward pass, in documents up to this long."""
RECOMPUTED_ACTIVATIONS = {"cpu": {"gelu", "gelu_tanh"}}
"""By device type: activations whose output is computed again in the backward pass, instead of being kept.

Autograd keeps their input anyway, so this halves the MLP's memory. On a CPU the extra pass is nearly free.
"""


class Mup(Settings):
    """CompleteP. `optimizer.lr`, `weight_decay`, `eps` and `model.init_std` are those of a base model."""

    base_width: PositiveInt = 256
    """The base model's width."""
    base_layers: PositiveInt = 2
    """The base model's layers."""
    embedding_multiplier: PositiveFloat = 1.0
    """Token embeddings are multiplied by this, and beside sinusoids by √`base_width` too."""
    logit_multiplier: PositiveFloat = 1.0
    """Logits are multiplied by this × `base_width` / `width`."""


class RotaryScaling(Settings):
    """Rotary frequencies that are slowed down, so that a model reads further than it first learnt to."""

    factor: PositiveFloat
    """How many times slower they turn."""
    original_positions: PositiveInt | None = None
    """The length that it first learnt. Set, only slow waves are slowed, as in Llama 3.1. Unset, all are."""
    low_freq_factor: PositiveFloat = 1.0
    """A wave that turns fewer times than this over `original_positions` is slowed fully."""
    high_freq_factor: PositiveFloat = 4.0
    """One that turns more often than this is left alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        if not self.original_positions and non_default(self, "low_freq_factor", "high_freq_factor"):
            raise ValueError("low_freq_factor and high_freq_factor need original_positions")
        return self


class ModelConfig(Settings):
    """The architecture. The defaults are the shared backbone on which objectives are compared."""

    layers: PositiveInt = Field(le=1024)
    """Transformer layers."""
    width: PositiveInt = Field(le=2**16)
    """The size of a hidden state."""
    heads: PositiveInt = Field(le=1024)
    """Attention heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention. Unset, as many as `heads`."""
    head_dim: PositiveInt | None = Field(None, le=2**12)
    """The width of one attention head. Unset, `width` / `heads`."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's query and key, as Qwen3 does."""
    window: Annotated[PositiveInt | None, MayChange.WITH_INIT_FROM] = None
    """Sliding-window attention: the greatest distance, in positions, at which a slot sees another."""
    global_every: Annotated[int | None, MayChange.WITH_INIT_FROM] = Field(None, ge=2)
    """With a `window`: layers whose number, from 0, divides by this have none. Unset, all layers have it."""
    mlp_width: PositiveInt | None = Field(None, le=2**20)
    """The MLP's inner size. Unset, 4 × `width`; if gated, two thirds of that, up to a multiple of 64."""
    activation: Literal["gelu", "gelu_tanh", "relu", "swiglu", "geglu"] = "gelu"
    """The MLP's activation. The last two are gated."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_bias: bool = True
    """Whether LayerNorm has a bias. RMSNorm never has."""
    first_norm: bool = True
    """Whether the first layer normalises its input. ModernBERT leaves that to `embedding_norm`."""
    norm_placement: Literal["pre", "post"] = "pre"
    """`pre` normalises each sublayer's input and the final state; `post`, each residual sum."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance in every norm."""
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    """`sinusoidal` scales token embeddings by √width. `relative` is XLNet's attention, segments included."""
    max_positions: Annotated[PositiveInt | None, MayChange.WITH_INIT_FROM] = Field(None, le=2**24)
    """The longest text that the model reads. Unset, the corpus's sequence length."""
    rotary_base: Annotated[PositiveFloat, MayChange.WITH_INIT_FROM] = 10_000.0
    """The base of the rotary frequencies."""
    window_rotary_base: Annotated[PositiveFloat | None, MayChange.WITH_INIT_FROM] = None
    """With `global_every`: the base in the layers that have a window. Unset, `rotary_base`."""
    rotary_scaling: Annotated[RotaryScaling | None, MayChange.WITH_INIT_FROM] = None
    """Set, the rotary frequencies are slowed down."""
    segment_types: Annotated[NonNegativeInt, MayChange.WITH_INIT_FROM] = Field(0, le=1024)
    """Rows of the segment embedding. An objective that needs more gets more."""
    bias: Literal["all", "mlp", "qkv", "none"] = "all"
    """Which linear maps inside a layer have a bias. `qkv` is only query, key and value, as in Qwen2."""
    embedding_norm: bool = False
    """Normalise the summed embeddings, as BERT does."""
    head_transform: bool = False
    """Put BERT's dense layer, activation and norm before the output projection."""
    transform_bias: bool = True
    """Whether that dense layer has a bias."""
    output_bias: bool = False
    """Give the output projection a bias."""
    tied_output: bool = True
    """Use the token embedding as the output projection."""
    dropout: Annotated[float, MayChange.WITH_INIT_FROM] = Field(0.0, ge=0, lt=1)
    """Dropout of the embeddings, the residual branches, fine-tuning heads and, by default, attention."""
    attention_dropout: Annotated[float | None, MayChange.WITH_INIT_FROM] = Field(None, ge=0, lt=1)
    """Dropout of the attention weights. Unset, `dropout`. At 0, a GPU can use FlexAttention."""
    init_std: Annotated[PositiveFloat, MayChange.WITH_INIT_FROM] = 0.02
    """The standard deviation of initial weights. Pre-norm residual projections get 1/√(2 × layers) of it."""
    embedding_std: Annotated[PositiveFloat | None, MayChange.WITH_INIT_FROM] = None
    """That of the token embeddings. Unset, `init_std`. But beside sinusoids, the default one is multiplied by
    √(768 / `width`), which [keeps their balance](../guides/tuning.md#initial-weights) at every width."""
    init: Annotated[Literal["normal", "fairseq"], MayChange.WITH_INIT_FROM] = "normal"
    """`normal` draws with `init_std`. `fairseq` is
    [that library's](../guides/tuning.md#fairseqs-initialisation)."""
    mup: Mup | None = None
    """Set, weights, rates and multipliers
    [scale with the size](../guides/tuning.md#one-rate-for-every-size)."""

    @property
    def widening(self) -> float:
        """How many times wider it is than `mup`'s base model. Without `mup`, 1."""
        return self.width / self.mup.base_width if self.mup else 1.0

    @property
    def deepening(self) -> float:
        """The same for its depth."""
        return self.layers / self.mup.base_layers if self.mup else 1.0

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def attention_width(self) -> int:
        """Of all the query heads together."""
        return self.heads * self.head_width

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def biased(self) -> set[str]:
        """Which of `qkv`, attention's `output` and the `mlp` have a bias."""
        return {part for part in ("qkv", "output", "mlp") if self.bias in ("all", part)}

    @property
    def norm_has_bias(self) -> bool:
        return self.norm == "layer" and self.norm_bias

    def window_of(self, layer: int) -> int | None:
        return None if self.global_every and layer % self.global_every == 0 else self.window

    def rotary_base_of(self, layer: int) -> float:
        return (self.window_of(layer) and self.window_rotary_base) or self.rotary_base

    @property
    def kv_groups(self) -> int:
        return self.kv_heads or self.heads

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def inner_width(self) -> int:
        """The MLP's inner size, with the default filled in."""
        if self.mlp_width:
            return self.mlp_width
        return -(-8 * self.width // (3 * 64)) * 64 if self.gated else 4 * self.width

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads and not self.head_dim:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        if self.heads % self.kv_groups:
            raise ValueError(f"heads {self.heads} must be a multiple of kv_heads {self.kv_groups}")
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(
                f"rotary positions need an even width per head, not {self.head_width}. Change width or "
                "heads, or set positions to learned"
            )
        if self.positions in ("sinusoidal", "relative") and self.width % 2:
            raise ValueError(f"{self.positions} positions need an even width, not {self.width}")
        if self.positions != "rotary" and self.rotary_base != type(self).model_fields["rotary_base"].default:
            raise ValueError(f"rotary_base has no effect on {self.positions} positions")
        if self.positions == "relative" and (self.kv_groups != self.heads or self.segment_types):
            raise ValueError("relative positions go with neither kv_heads nor segment_types")
        if self.positions == "relative" and (keys := non_default(self, "head_dim", "qk_norm", "window")):
            raise ValueError(f"relative positions do not go with {keys[0]}")
        if not self.first_norm and self.norm_placement == "post":
            raise ValueError("first_norm is for norm_placement: pre")
        needs = {
            "rotary_scaling": (self.positions == "rotary", "rotary positions"),
            "window_rotary_base": (
                self.positions == "rotary" and self.global_every,
                "rotary positions and global_every",
            ),
            "global_every": (self.window, "a window"),
            "norm_bias": (self.norm == "layer", "norm: layer"),
            "transform_bias": (self.head_transform, "head_transform"),
        }
        for key in non_default(self, *needs):
            if not needs[key][0]:
                raise ValueError(f"{key} has no effect without {needs[key][1]}")
        if self.init == "fairseq" and self.mup:
            raise ValueError("mup and init: fairseq each decide the initial weights; keep one")
        if self.init == "fairseq" and (keys := non_default(self, "init_std", "embedding_std")):
            raise ValueError(f"{keys[0]} has no effect on fairseq's initial weights")
        return self


class HeadConfig(Settings):
    """One of a model's heads, as it is stored. `heads.base.make_head` turns it into a `Head`."""

    kind: str
    classes: PositiveInt = 1


class Imported(Settings):
    """What a Hugging Face model says beside its architecture. It is kept through training, and exported."""

    end_token: int
    start_token: int | None = None
    """Set if it starts a text with a token of its own, where ambilm's causal models have `end_token`."""
    token_ids: dict[str, int | list[int]] = Field(default_factory=dict)
    """The `bos_token_id`, `eos_token_id` and `pad_token_id` of its config.json."""
    generation: dict[str, Any] = Field(default_factory=dict)
    """Its generation_config.json."""
    family: str | None = None
    """Its `model_type`, which an export keeps if it can."""

    @property
    def stop_tokens(self) -> set[int]:
        ids = self.generation.get("eos_token_id", self.token_ids.get("eos_token_id"))
        return {ids} if isinstance(ids, int) else set(ids or ())

    def with_own_start(self, tokens: Ints, positions: Ints) -> Ints:
        if self.start_token is None:
            return tokens
        return np.where((positions == 0) & (tokens == self.end_token), self.start_token, tokens)


class ModelSpec(Settings):
    """An architecture fitted to a vocabulary and a set of heads: all that is needed to build the model."""

    config: ModelConfig
    vocab_size: PositiveInt = Field(le=2**24 + 2)
    output_size: PositiveInt
    """Only ids below this are predicted, so a token added to an imported model leaves its scores alone."""
    heads: dict[str, HeadConfig]
    query_stream: bool = False
    """Whether it has XLNet's second stream, whose `QUERY` slots start from a learned vector."""
    imported: Imported | None = None
    added_tokens: tuple[str, ...] = ()
    """The special tokens that objectives have asked for. Their ids follow the tokenizer's, in this order."""

    @property
    def max_positions(self) -> int:
        assert self.config.max_positions is not None
        return self.config.max_positions

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.config.max_positions is None or self.output_size > self.vocab_size:
            raise ValueError("a model needs max_positions, and cannot predict ids that it does not embed")
        return self

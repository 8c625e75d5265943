"""A parameter's shape and how tensor parallelism splits it, known without building anything."""

from dataclasses import dataclass

from ambilm.models.config import ModelConfig, ModelSpec


@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    """Of the whole tensor, as a checkpoint holds it."""
    split: int | None = None
    """The dimension that tensor parallelism divides. None means that every rank has a copy."""
    parts: int = 1
    """How many stacked matrices it holds, each divided by itself: a gated MLP's are [gate; up]."""
    vocabulary: bool = False
    """Whether it has a row per token id. Each layout pads those in its own way."""
    linear: bool = False
    """Whether it is a matrix [outputs, inputs] that multiplies hidden states, and no table to look up in."""

    def local_shape(self, tensor: int) -> tuple[int, ...]:
        """The shape of one shard, among `tensor` tensor-parallel ranks."""
        shape = list(self.shape)
        if self.split is not None:
            whole = padded_vocabulary(shape[0], tensor) if self.vocabulary else shape[self.split]
            shape[self.split] = whole // tensor
        return tuple(shape)


ParameterSpecs = dict[str, ParameterSpec]


def padded_vocabulary(size: int, tensor: int) -> int:
    """Each rank's share is a multiple of 64, which matrix kernels like."""
    return -(-size // (64 * tensor)) * 64 * tensor


def linear_specs(name: str, inputs: int, outputs: int) -> ParameterSpecs:
    """The parameters of `nn.Linear(inputs, outputs)`."""
    weight = ParameterSpec((outputs, inputs), linear=True)
    return {f"{name}.weight": weight, f"{name}.bias": ParameterSpec((outputs,))}


def norm_specs(name: str, config: ModelConfig) -> ParameterSpecs:
    """The parameters of the model's LayerNorm or RMSNorm."""
    parts = ("weight", "bias") if config.norm_has_bias else ("weight",)
    return {f"{name}.{part}": ParameterSpec((config.width,)) for part in parts}


def output_bias_specs(spec: ModelSpec) -> ParameterSpecs:
    """The LM head's bias. Each head that predicts tokens has its own, while they share the weight."""
    return {"decoder.bias": ParameterSpec((spec.vocab_size,), split=0, vocabulary=True)}


def transform_specs(name: str, inputs: int, config: ModelConfig) -> ParameterSpecs:
    """The parameters of `Transform(config, inputs)`: BERT's dense layer, activation and norm."""
    specs = linear_specs(f"{name}.dense", inputs, config.width) | norm_specs(f"{name}.norm", config)
    if not config.transform_bias:
        del specs[f"{name}.dense.bias"]
    return specs

"""Every parameter's name, whole shape and place in a layout, worked out without building the model.

These names and shapes are those of a checkpoint, whatever layout wrote it.
"""

import math
from dataclasses import dataclass

from ambilm.models.config import BOUNDARY_OFFSET_WIDTH, BOUNDARY_OFFSETS, HeadConfig, ModelConfig, ModelSpec


@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    split: int | None = None
    """The dimension that tensor parallelism divides. None means that every rank has a copy."""
    parts: int = 1
    """How many stacked matrices it holds, each divided by itself: a gated MLP's are [gate; up]."""
    vocabulary: bool = False
    """Whether its rows are words, which each layout pads in its own way."""

    def local_shape(self, tensor: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split is not None:
            whole = padded_vocabulary(shape[0], tensor) if self.vocabulary else shape[self.split]
            shape[self.split] = whole // tensor
        return tuple(shape)


def padded_vocabulary(size: int, tensor: int) -> int:
    """Each rank's share is a multiple of 64, which matrix kernels like."""
    return -(-size // (64 * tensor)) * 64 * tensor


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """An even split. The last stage, which also has the heads, never gets the larger share."""
    return range(-(-layers * stage // stages), -(-layers * (stage + 1) // stages))


def parameter_specs(spec: ModelSpec, stage: int = 0, stages: int = 1) -> dict[str, ParameterSpec]:
    """The parameters of one pipeline stage; by default, of the whole model."""
    config, first, last = spec.config, stage == 0, stage == stages - 1
    words = ParameterSpec((spec.vocab_size, config.width), split=0, vocabulary=True)
    entries = {}
    if first or (last and spec.predicts_tokens and config.tied_output):
        entries["words.weight"] = words
    if first:
        entries |= _within("embedding", _embedding(spec))
    for index in stage_layers(config.layers, stage, stages):
        entries |= _within(f"layers.{index}", layer_parameter_specs(config))
    if last and config.norm_placement == "pre":
        entries |= _norm("final_norm", config)
    if last and spec.predicts_tokens and not config.tied_output:
        entries["output.weight"] = words
    if last:
        for name, head in spec.heads.items():
            entries |= _within(f"heads.{name}", head_parameter_specs(head, spec))
    return entries


def count_parameters(spec: ModelSpec) -> int:
    return sum(math.prod(entry.shape) for entry in parameter_specs(spec).values())


def layer_parameter_specs(config: ModelConfig) -> dict[str, ParameterSpec]:
    width, inner, per_head = config.width, config.inner_width, (config.heads, config.head_width)
    qkv = width + 2 * config.kv_groups * config.head_width  # rows run q..q, k, v within each key-value group
    parts = 2 if config.activation == "swiglu" else 1
    entries = {
        **_norm("input_layernorm", config),
        "self_attention.linear_qkv.weight": ParameterSpec((qkv, width), split=0),
        "self_attention.linear_proj.weight": ParameterSpec((width, width), split=1),
        **_norm("pre_mlp_layernorm", config),
        "mlp.linear_fc1.weight": ParameterSpec((parts * inner, width), split=0, parts=parts),
        "mlp.linear_fc2.weight": ParameterSpec((width, inner), split=1),
    }
    if config.bias == "all":
        entries["self_attention.linear_qkv.bias"] = ParameterSpec((qkv,), split=0)
        entries["self_attention.linear_proj.bias"] = ParameterSpec((width,))
    if config.bias != "none":
        entries["mlp.linear_fc1.bias"] = ParameterSpec((parts * inner,), split=0, parts=parts)
        entries["mlp.linear_fc2.bias"] = ParameterSpec((width,))
    if config.positions == "relative":
        relative = {
            "position_weight": ParameterSpec((width, width), split=0),
            "segment_weight": ParameterSpec(
                (config.heads, 2, config.head_width), split=0
            ),  # same, then other
            **{
                f"{term}_bias": ParameterSpec(per_head, split=0)
                for term in ("content", "position", "segment")
            },
        }
        entries |= _within("self_attention.core_attention", relative)
    return entries


def head_parameter_specs(head: HeadConfig, spec: ModelSpec) -> dict[str, ParameterSpec]:
    config, width = spec.config, spec.config.width
    bias = {"decoder.bias": ParameterSpec((spec.vocab_size,), split=0, vocabulary=True)}

    def transform(name: str, inputs: int) -> dict[str, ParameterSpec]:
        return _linear(f"{name}.dense", inputs, width) | _norm(f"{name}.norm", config)

    match head.kind:
        case "token":
            entries = transform("transform", width) if config.head_transform else {}
            return entries | bias if config.output_bias else entries
        case "boundary":
            offsets = {"offsets.weight": ParameterSpec((BOUNDARY_OFFSETS, BOUNDARY_OFFSET_WIDTH))}
            first = transform("first", 2 * width + BOUNDARY_OFFSET_WIDTH)
            return offsets | first | transform("second", width) | bias
        case "class" | "regression":
            return _linear("pooler", width, width) | _linear("output", width, head.classes)
        case "pointer":
            return {"output.weight": ParameterSpec((1, width))}


def _embedding(spec: ModelSpec) -> dict[str, ParameterSpec]:
    config, entries = spec.config, {}
    if config.positions == "learned":
        entries["positions.weight"] = ParameterSpec((spec.max_positions, config.width))
    if config.segment_types:
        entries["types.weight"] = ParameterSpec((config.segment_types, config.width))
    if spec.query_stream:
        entries["query"] = ParameterSpec((config.width,))
    return entries | _norm("norm", config) if config.embedding_norm else entries


def _linear(name: str, inputs: int, outputs: int) -> dict[str, ParameterSpec]:
    return {f"{name}.weight": ParameterSpec((outputs, inputs)), f"{name}.bias": ParameterSpec((outputs,))}


def _norm(name: str, config: ModelConfig) -> dict[str, ParameterSpec]:
    parts = ("weight", "bias") if config.norm == "layer" else ("weight",)
    return {f"{name}.{part}": ParameterSpec((config.width,)) for part in parts}


def _within(module: str, entries: dict[str, ParameterSpec]) -> dict[str, ParameterSpec]:
    return {f"{module}.{name}": entry for name, entry in entries.items()}

"""Every parameter's name and whole shape, worked out without building the model.

The names are a file format: checkpoints store them whatever the layout, and they seed the initial weights. So
they cannot change. `words` is the token embedding, `output` the untied projection onto the vocabulary, and a
head's `decoder` its LM head.
"""

import math

from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.models.heads.base import make_head, predicts_tokens
from ambilm.models.shapes import ParameterSpec, ParameterSpecs, norm_specs


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """A pipeline stage's layers. The last stage, which also has the heads, never gets the larger share."""
    return range(-(-layers * stage // stages), -(-layers * (stage + 1) // stages))


def parameter_specs(spec: ModelSpec, stage: int = 0, stages: int = 1) -> ParameterSpecs:
    """The parameters of one pipeline stage; by default, of the whole model."""
    config, first, last = spec.config, stage == 0, stage == stages - 1
    table = ParameterSpec((spec.vocab_size, config.width), split=0, vocabulary=True)
    specs = {}
    if first or (last and predicts_tokens(spec) and config.tied_output):
        specs["words.weight"] = table
    if first:
        specs |= _prefixed("embedding", _embedding_specs(spec))
    for index in stage_layers(config.layers, stage, stages):
        specs |= _prefixed(f"layers.{index}", layer_parameter_specs(config, index))
    if last and config.norm_placement == "pre":
        specs |= norm_specs("final_norm", config)
    if last and predicts_tokens(spec) and not config.tied_output:
        specs["output.weight"] = table
    if last:
        for name, head in spec.heads.items():
            specs |= _prefixed(f"heads.{name}", make_head(head).parameter_specs(spec))
    return specs


def count_parameters(spec: ModelSpec) -> int:
    return sum(math.prod(each.shape) for each in parameter_specs(spec).values())


def count_without_embeddings(spec: ModelSpec) -> int:
    """The parameters but for the tables of tokens, positions and segment types, and the output's bias."""
    tables = ("embedding.positions.weight", "embedding.types.weight")
    kept = (each for name, each in parameter_specs(spec).items() if not (each.vocabulary or name in tables))
    return sum(math.prod(each.shape) for each in kept)


def is_layer_matrix(name: str, spec: ParameterSpec) -> bool:
    """Whether it is one of the matrices inside the layers, which an optimizer may treat in its own way."""
    return spec.linear and name.startswith("layers.")


def layer_parameter_specs(config: ModelConfig, index: int = 1) -> ParameterSpecs:
    """One layer's parameters, under Megatron's names. Only layer 0 may differ from the rest."""
    width, inner, per_head = config.width, config.inner_width, (config.heads, config.head_width)
    # The rows run q..q, k, v within each key-value group.
    qkv = config.attention_width + 2 * config.kv_groups * config.head_width
    parts = 2 if config.gated else 1
    specs = {
        **(norm_specs("input_layernorm", config) if index or config.first_norm else {}),
        "self_attention.linear_qkv.weight": ParameterSpec((qkv, width), split=0, linear=True),
        "self_attention.linear_proj.weight": ParameterSpec(
            (width, config.attention_width), split=1, linear=True
        ),
        **norm_specs("pre_mlp_layernorm", config),
        "mlp.linear_fc1.weight": ParameterSpec((parts * inner, width), split=0, parts=parts, linear=True),
        "mlp.linear_fc2.weight": ParameterSpec((width, inner), split=1, linear=True),
    }
    if config.qk_norm:
        gains = dict.fromkeys(("query_norm.weight", "key_norm.weight"), ParameterSpec((config.head_width,)))
        specs |= _prefixed("self_attention.core_attention", gains)
    if "qkv" in config.biased:
        specs["self_attention.linear_qkv.bias"] = ParameterSpec((qkv,), split=0)
    if "output" in config.biased:
        specs["self_attention.linear_proj.bias"] = ParameterSpec((width,))
    if "mlp" in config.biased:
        specs["mlp.linear_fc1.bias"] = ParameterSpec((parts * inner,), split=0, parts=parts)
        specs["mlp.linear_fc2.bias"] = ParameterSpec((width,))
    if config.positions == "relative":
        relative = {
            "position_weight": ParameterSpec((width, width), split=0, linear=True),
            "segment_weight": ParameterSpec((config.heads, 2, config.head_width), split=0),  # same, other
            **{
                f"{term}_bias": ParameterSpec(per_head, split=0)
                for term in ("content", "position", "segment")
            },
        }
        specs |= _prefixed("self_attention.core_attention", relative)
    return specs


def _embedding_specs(spec: ModelSpec) -> ParameterSpecs:
    config, specs = spec.config, {}
    if config.positions == "learned":
        specs["positions.weight"] = ParameterSpec((spec.max_positions, config.width))
    if config.segment_types:
        specs["types.weight"] = ParameterSpec((config.segment_types, config.width))
    if spec.query_stream:
        specs["query"] = ParameterSpec((config.width,))
    return specs | norm_specs("norm", config) if config.embedding_norm else specs


def _prefixed(module: str, specs: ParameterSpecs) -> ParameterSpecs:
    return {f"{module}.{name}": each for name, each in specs.items()}

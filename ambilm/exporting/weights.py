"""The exported weights, converted so that a slightly different architecture computes the same function."""

import json
import math
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from ambilm.exporting.target import ExportTarget
from ambilm.huggingface.files import INDEX, SAFETENSORS
from ambilm.huggingface.tensors import join_qkv, split, split_qkv
from ambilm.io.progress import Progress
from ambilm.models.attention.positions import sinusoid
from ambilm.models.config import ModelConfig
from ambilm.models.parameters import parameter_specs
from ambilm.models.parametrisation import RESIDUAL_PROJECTIONS, Multipliers
from ambilm.models.weights import LazyWeights, Weights

SHARD_BYTES = 2 * 10**9
_NEVER_PREDICTED = -1e4  # a bias that fp16 can hold
_GELU_IS_LINEAR_ABOVE = 5.0
_TRANSFORM = "heads.token.transform"


def write_weights(folder: Path, target: ExportTarget, weights: Weights) -> None:
    """Write safetensors files, holding one file's worth of tensors at a time."""
    conversion, spec = _Conversion(target, weights), target.spec
    links = target.family.links(spec)
    weight_map: dict[str, str] = {}
    shards = split_state_dict_into_shards_factory(
        conversion.parameter_specs,
        get_storage_size=lambda parameter: 4 * math.prod(parameter.shape),  # in fp32
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    with Progress("Writing", len(links), quiet=not shards.is_sharded) as progress:
        for file, names in shards.filename_to_tensors.items():
            tensors: dict[str, Tensor] = {}
            for name in names:
                link = links[name]
                tensors |= split(link, conversion.fetch(name), spec.config)
                if link.twin and not spec.config.tied_output:
                    tensors[link.twin] = tensors[link.theirs[0]].clone()
                progress.advance()
            save_file(tensors, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": weight_map}
        (folder / (SAFETENSORS + INDEX)).write_text(json.dumps(index, indent=2) + "\n")


class _Conversion:
    """`ours` is the config of the trained model, and `theirs` that of the exported one."""

    def __init__(self, target: ExportTarget, weights: Weights) -> None:
        self.target, self.spec = target, target.spec
        self.ours, self.theirs = target.source.config, target.spec.config
        self.scale = Multipliers.of(self.ours)
        self.weights = LazyWeights(weights, lambda name: self._with_layer_multipliers(name, weights[name]))
        self.parameter_specs = parameter_specs(self.spec)

    def fetch(self, name: str) -> Tensor:
        """One parameter of `target.spec`, made from those of `target.source`."""
        tensor = self._parameter(name)
        last_norm = f"{_TRANSFORM}.norm" if self.theirs.head_transform else _last_norm(self.theirs)
        if name.startswith(f"{last_norm}.") and self.theirs.tied_output and self.target.predicts_tokens:
            return tensor / (self.scale.embedding / self.scale.logits)  # the output shares the scaled table
        return tensor

    def _with_layer_multipliers(self, name: str, tensor: Tensor) -> Tensor:
        if any(part in name for part in RESIDUAL_PROJECTIONS):
            return tensor * self.scale.branch
        if name.endswith(".query_norm.weight"):
            return tensor * self.scale.query
        if ".linear_qkv." in name and not self.ours.qk_norm:  # which would undo the factor
            query, *others = split_qkv(tensor, self.ours)
            return join_qkv([query * self.scale.query, *others], self.ours)
        if ".core_attention." in name and name.endswith("_bias"):  # XLNet adds these to the query
            return tensor * self.scale.query
        return tensor

    def _parameter(self, name: str) -> Tensor:
        ours, theirs = self.ours, self.theirs
        if name == "words.weight":
            table = self.weights[name] * self.scale.embedding
            if theirs.positions == "rotary":
                table += self._folded_segment_type()
            return self._hide_added_tokens(table) if theirs.tied_output else table
        if name == "output.weight":
            table = self.weights["words.weight" if ours.tied_output else name]
            return self._hide_added_tokens(table * self.scale.logits)
        if name == "embedding.query" and name in self.weights:
            return self.weights[name] * self.scale.embedding
        if name == "embedding.positions.weight":
            learned = ours.positions == "learned"
            table = (
                self.weights[name] if learned else sinusoid(torch.arange(self.spec.max_positions), ours.width)
            )
            return table + self._folded_segment_type()
        if name.startswith(_TRANSFORM) and self.target.identity_transform:
            return self._identity_transform()[name.removeprefix(_TRANSFORM)]

        tensor = self.weights[name] if name in self.weights else torch.zeros(self.parameter_specs[name].shape)
        if name == "heads.token.decoder.bias":
            return tensor.index_fill(0, torch.arange(self.spec.output_size, len(tensor)), _NEVER_PREDICTED)
        if ".linear_qkv." in name and name in self.weights and ours.kv_groups != theirs.kv_groups:
            # The class has no grouped-query attention, so each query head gets a copy of its key and value.
            query, *shared = split_qkv(tensor, ours)
            groups = (each.unflatten(0, (ours.kv_groups, -1)) for each in shared)
            copies = [
                each.repeat_interleave(ours.heads // ours.kv_groups, 0).flatten(0, 1) for each in groups
            ]
            return join_qkv([query, *copies], theirs)
        return tensor

    def _folded_segment_type(self) -> Tensor | float:
        """For a class without segment types: a single text's type embedding, [width], to add to a table."""
        if self.ours.segment_types and not self.theirs.segment_types:
            return self.weights["embedding.types.weight"][self.target.abilities.framing.types[0]]
        return 0.0

    def _hide_added_tokens(self, output: Tensor) -> Tensor:
        """Replace the output rows of tokens that are never predicted, where no bias can rule them out.

        They get the mean of the other rows. That has the mean logit, so at most an even share of probability.
        """
        size = self.spec.output_size
        if size == len(output) or self.theirs.output_bias or not self.target.predicts_tokens:
            return output
        return torch.cat([output[:size], output[:size].mean(0).expand(len(output) - size, -1)])

    def _identity_transform(self) -> dict[str, Tensor]:
        """BERT's dense layer, activation and norm, set to pass on their input.

        That input has just been normalised. The dense layer takes off the gain and the bias, which leaves no
        value below -√width, and lifts all to where the activation is linear. The norm takes the lift away
        again, and puts the gain and the bias back.
        """
        config, norm = self.ours, _last_norm(self.ours)
        gain = self.weights[f"{norm}.weight"]
        bias = self.weights.get(f"{norm}.bias", torch.zeros_like(gain))
        lift = math.sqrt(config.width) + _GELU_IS_LINEAR_ABOVE
        return {
            ".dense.weight": torch.diag(1 / gain),
            ".dense.bias": lift - bias / gain,
            ".norm.weight": gain,
            ".norm.bias": bias,
        }


def _last_norm(config: ModelConfig) -> str:
    """The one whose output the heads read."""
    return "final_norm" if config.norm_placement == "pre" else f"layers.{config.layers - 1}.pre_mlp_layernorm"

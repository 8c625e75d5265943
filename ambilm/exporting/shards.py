"""Writing a model's weights as safetensors, holding one file's worth at a time."""

import json
import math
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ambilm.exporting.conversion import convert_weights
from ambilm.exporting.target import ExportTarget
from ambilm.huggingface.files import INDEX, SAFETENSORS
from ambilm.huggingface.tensors import split
from ambilm.io.progress import Progress
from ambilm.models.parameters import count_parameters, parameter_specs
from ambilm.models.weights import Weights

SHARD_BYTES = 2 * 10**9


def write_weights(folder: Path, target: ExportTarget, weights: Weights) -> None:
    spec, converted = target.spec, convert_weights(target, weights)
    links = target.family.links(spec)
    shards: list[list[str]] = [[]]
    filled = 0
    for name, parameter in parameter_specs(spec).items():
        size = 4 * math.prod(parameter.shape)
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size

    weight_map: dict[str, str] = {}
    with Progress("Writing", len(links), quiet=len(shards) == 1) as progress:
        for number, names in enumerate(shards, 1):
            tensors: dict[str, Tensor] = {}
            for name in names:
                link = links[name]
                tensors |= split(link, converted[name], spec.config)
                if link.twin and not spec.config.tied_output:
                    tensors[link.twin] = tensors[link.theirs[0]].clone()
                progress.advance()
            file = SAFETENSORS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            save_file(tensors, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": 4 * count_parameters(spec)}, "weight_map": weight_map}
        (folder / (SAFETENSORS + INDEX)).write_text(json.dumps(index, indent=2) + "\n")

"""How much memory a rank needs, and the plainest layout in which that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ambilm.distributed.layout import ParallelConfig, check_layout, guess_micro_batch, layouts
from ambilm.errors import UserError
from ambilm.models.config import KEYS_WITH_BIAS_KEPT, LOGITS_PER_CHUNK, RECOMPUTED_ACTIVATIONS, ModelSpec
from ambilm.models.parameters import layer_parameter_specs, parameter_specs, stage_layers
from ambilm.runs.config import RunConfig
from ambilm.studies.planning.workload import Workload

GIB = 2**30
_USABLE = 0.9  # the rest is for the allocator's fragments
_RUNTIME = {True: 2 * GIB, False: GIB // 2}  # CUDA and NCCL, or Python and its libraries
_HEAP_HOLES = 1.25  # among a CPU's activations, unless recomputation has freed memory handed back


@dataclass(frozen=True)
class Hardware:
    ranks: int
    node_ranks: int
    gpu: bool
    memory_gib: float | None


@dataclass(frozen=True)
class Layout:
    parallel: ParallelConfig
    micro_batch: int
    memory: int
    """Bytes on the fullest rank."""


def choose_layout(config: RunConfig, workload: Workload, hardware: Hardware) -> Layout:
    """Whatever the run's settings fix stays fixed. With no known memory, that is everything."""
    check_layout(config.parallel, config.model, hardware.ranks)
    limit = _USABLE * GIB * (hardware.memory_gib or math.inf)
    leanest = math.inf
    for parallel in _candidates(config, hardware) if hardware.memory_gib else [config.parallel]:
        for rows in _micro_batches(config, parallel, workload, hardware):
            memory = memory_per_rank(config, workload, hardware, parallel, rows)
            if memory <= limit:
                return Layout(parallel, rows, memory)
            leanest = min(leanest, memory)
    if leanest == math.inf:
        raise UserError(
            f"With {hardware.ranks} ranks, train.global_batch={config.train.global_batch} leaves some "
            "replicas no row. Use fewer ranks, or a larger batch."
        )
    raise UserError(
        f"It needs {leanest / GIB:.1f} GiB a rank in the leanest layout on {hardware.ranks} ranks, and "
        f"{limit / GIB:.1f} of the profile's memory_gib are usable. Give it more nodes, or fix fewer of "
        "parallel.* and train.micro_batch."
    )


def memory_per_rank(
    config: RunConfig, workload: Workload, hardware: Hardware, parallel: ParallelConfig, rows: int
) -> int:
    """The peak in bytes, at the fuller end of the pipeline. `auto` is taken as bf16 on GPUs only."""
    spec, model, needs = workload.spec, workload.spec.config, config.objective.needs()
    width = (
        2 if config.train.precision == "bf16" or (config.train.precision == "auto" and hardware.gpu) else 4
    )
    replicas = hardware.ranks // parallel.model_ranks
    row = round(workload.seq_len * (7 / 6 if needs.query_stream else 1)) + needs.memory
    micro_batches = math.ceil(config.train.global_batch / replicas / rows)

    # What the backward pass keeps, in numbers per slot of one layer.
    whole = 4 * model.width / (parallel.tensor if parallel.sequence else 1)  # around the two norms
    split = 2 * model.width + 2 * model.kv_groups * model.head_width
    device = "cuda" if hardware.gpu else "cpu"
    remade = model.activation in RECOMPUTED_ACTIVATIONS.get(device, ())
    split += model.inner_width * (4 if model.activation == "swiglu" else 1 if remade else 2)
    if model.dropout:
        whole += 2 * model.width * (1 / width if hardware.gpu else 1)
    if model.positions == "relative":
        split += 2 * model.width  # the queries with their biases, and the table of distances
        if hardware.gpu and config.train.fast_paths is not False:  # padded copies, and a bias for each score
            split += 2 * model.width + model.heads * min(workload.seq_len + needs.memory, KEYS_WITH_BIAS_KEPT)
    elif model.attention_dropout_rate and not hardware.gpu:
        split += 3 * model.heads * row  # no fused kernel, so the scores are kept
    layer = whole + split / parallel.tensor

    def peak(stage: int) -> float:
        layers = len(stage_layers(model.layers, stage, parallel.pipeline))
        in_flight = min(parallel.pipeline - stage, micro_batches)
        kept = in_flight * layers * (model.width if parallel.recompute else layer)
        activations = rows * row * width * (kept + layer * (2 if parallel.recompute else 1))
        if not hardware.gpu and not parallel.recompute:
            activations *= _HEAP_HOLES
        logits = min(rows * row * spec.vocab_size / parallel.tensor, LOGITS_PER_CHUNK[device])
        head = logits * (4 + 2 * (width == 2)) if stage == parallel.pipeline - 1 else 0
        states = len(config.optimizer.initial_state())
        return _state(spec, parallel, stage, replicas, width, hardware.gpu, states) + activations + head

    return _RUNTIME[hardware.gpu] + round(max(map(peak, {0, parallel.pipeline - 1})))


def _state(
    spec: ModelSpec, parallel: ParallelConfig, stage: int, replicas: int, width: int, gpu: bool, states: int
) -> float:
    """Weights and gradients of `width` bytes, and in fp32 gradient sums, masters and optimizer `states`."""
    entries = parameter_specs(spec, stage, parallel.pipeline).values()
    sizes = [math.prod(entry.local_shape(parallel.tensor)) for entry in entries]
    weights = width / (replicas if parallel.zero == 3 else 1)
    gradients = width + 4 * (width == 2) if parallel.zero == 1 else 4 / replicas
    own_masters = width == 4 and parallel.zero < 3 and not parallel.offload
    optimizer = 0 if parallel.offload and gpu else 4 * (states if own_masters else states + 1) / replicas
    layer = sum(
        math.prod(entry.local_shape(parallel.tensor)) for entry in layer_parameter_specs(spec.config).values()
    )
    in_transit = 2 * width * max(layer, *sizes)  # the gradient in the making, and what ZeRO has gathered
    return sum(sizes) * (weights + gradients + optimizer) + in_transit


def _candidates(config: RunConfig, hardware: Hardware) -> Iterator[ParallelConfig]:
    """From the least to the most work and traffic. Tensor ranks stay within a node."""
    given = config.parallel.model_dump(exclude_unset=True)
    shapes = sorted(layouts(config.model, hardware.ranks), key=lambda shape: (math.prod(shape), shape[1]))
    for recompute, stages in product((False, True), ((1, 2), (3,))):
        for (tensor, pipeline), zero in product(shapes, stages):
            values = {"tensor": tensor, "pipeline": pipeline, "zero": zero, "recompute": recompute}
            across_nodes = hardware.node_ranks % tensor and "tensor" not in given
            if across_nodes or any(given.get(key, value) != value for key, value in values.items()):
                continue
            try:
                yield ParallelConfig.parse(values | given)
            except UserError:
                continue


def _micro_batches(
    config: RunConfig, parallel: ParallelConfig, workload: Workload, hardware: Hardware
) -> list[int]:
    """Largest first."""
    replicas = hardware.ranks // parallel.model_ranks
    if replicas > config.train.global_batch:
        return []
    if config.train.micro_batch:
        return [min(config.train.micro_batch, math.ceil(config.train.global_batch / replicas))]
    rows = config.train.global_batch
    most = guess_micro_batch(config.model, parallel, hardware.ranks, rows, workload.seq_len, hardware.gpu)
    return [most >> halvings for halvings in range(most.bit_length())]

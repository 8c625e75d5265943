"""How much memory a rank needs, and the micro-batch that fits. Planning and training both go by this."""

import math
from dataclasses import dataclass

from ambilm.distributed.layout import ParallelConfig
from ambilm.models.config import KEYS_WITH_BIAS_KEPT, LOGITS_PER_CHUNK, RECOMPUTED_ACTIVATIONS, ModelSpec
from ambilm.models.parameters import is_layer_matrix, layer_parameter_specs, parameter_specs, stage_layers

GIB = 2**30
USABLE = 0.9
"""Of a device's memory. The rest is for the allocator's fragments."""
RUNTIME = {"cuda": 2 * GIB, "cpu": GIB // 2}
"""Bytes that are not tensors: CUDA and NCCL, or Python and its libraries."""
_HEAP_HOLES = 1.25  # among a CPU's activations, unless recomputation has freed memory handed back
_COPIES_OF_A_MATRIX = 8  # as pieces, as shards, whole, and in the products that orthogonalise it
_MOST_SLOTS = 2**16  # in a GPU's micro-batch: more would be no faster
_BYTES_PER_SLOT = 160  # its ids, its target, and its share of the tables of visible blocks
_CPU_ACTIVATIONS = 1.5e9  # bytes to aim at, since a host's memory is shared with whatever else runs on it


@dataclass(frozen=True)
class Footprint:
    """A training job, as far as its memory goes. The estimates cover the plain path and the fast ones."""

    spec: ModelSpec
    parallel: ParallelConfig
    ranks: int
    gpu: bool
    bf16: bool
    global_batch: int
    seq_len: int
    optimizer_states: int
    """fp32 tensors per weight, such as Adam's two moments."""
    matrix_states: int | None = None
    """The same for the layers' matrices, if the optimizer works on those whole, as Muon does."""
    recalled: int = 0
    """Slots of XLNet's memory in each row."""
    fast: bool = True
    """Whether fast paths may run."""

    @property
    def replicas(self) -> int:
        return self.ranks // self.parallel.model_ranks

    @property
    def share(self) -> int:
        """The most rows of a step that one replica has."""
        return math.ceil(self.global_batch / self.replicas)

    def micro_batches(self) -> list[int]:
        """The sizes worth trying, largest first. Each is the least that makes so few micro-batches."""
        model, parallel = self.spec.config, self.parallel
        slots = _CPU_ACTIVATIONS * parallel.tensor / (68 * model.width * model.layers)
        to_fill_the_pipeline = self.share / (4 * parallel.pipeline - 3)
        most = max(int(min((_MOST_SLOTS if self.gpu else slots) / self.seq_len, to_fill_the_pipeline)), 1)
        counts = range(math.ceil(self.share / most), self.share + 1)
        return sorted({math.ceil(self.share / count) for count in counts}, reverse=True)

    def fits(self, micro_batch: int, memory: float) -> bool:
        return self.peak(micro_batch) <= USABLE * memory

    def largest_micro_batch(self, memory: float) -> int:
        """For a device of `memory` bytes. If none fits the estimate, one row still may fit the device."""
        return next((rows for rows in self.micro_batches() if self.fits(rows, memory)), 1)

    def peak(self, micro_batch: int) -> int:
        """In bytes, at the fuller end of the pipeline."""
        ends = {0, self.parallel.pipeline - 1}
        tensors = max(self._state(stage) + self._activations(stage, micro_batch) for stage in ends)
        batches = 2 * self.share * self.seq_len * _BYTES_PER_SLOT  # of this step and of the next
        return RUNTIME[self._device] + round(tensors) + batches

    @property
    def _device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    def _activations(self, stage: int, rows: int) -> float:
        spec, model, parallel, width = self.spec, self.spec.config, self.parallel, 2 if self.bf16 else 4
        row = round(self.seq_len * (7 / 6 if spec.query_stream else 1)) + self.recalled

        # What the backward pass keeps, in numbers per slot of one layer.
        whole = 4 * model.width / (parallel.tensor if parallel.sequence else 1)  # around the two norms
        split = (2 + model.qk_norm) * (model.attention_width + model.kv_groups * model.head_width)
        remade = model.activation in RECOMPUTED_ACTIVATIONS.get(self._device, ())
        split += model.inner_width * (4 if model.gated else 1 if remade else 2)
        if model.dropout:
            whole += 2 * model.width * (1 / width if self.gpu else 1)
        if model.positions == "relative":
            split += 2 * model.width  # the queries with their biases, and the table of distances
            if self.gpu and self.fast:  # padded copies, and a bias for each score
                keys = min(self.seq_len + self.recalled, KEYS_WITH_BIAS_KEPT)
                split += 2 * model.width + model.heads * keys
        elif model.attention_dropout_rate and not self.gpu:
            split += 3 * model.heads * row  # no fused kernel, so the scores are kept
        layer = whole + split / parallel.tensor
        # Without a GPU's fast paths, XLNet's streams need a mask with a byte for each pair of slots.
        windowed = model.window is not None and model.window < row  # as does a sliding window
        masked = (spec.query_stream or model.positions == "relative" or windowed) and not (
            self.gpu and self.fast
        )
        pairs = rows * row * (self.seq_len + self.recalled) * masked
        if masked and model.positions != "relative":
            layer += self.seq_len + self.recalled  # SDPA keeps the mask in every layer, as numbers

        layers = len(stage_layers(model.layers, stage, parallel.pipeline))
        in_flight = min(parallel.pipeline - stage, math.ceil(self.share / rows))
        kept = in_flight * layers * (model.width if parallel.recompute else layer)
        activations = rows * row * width * (kept + layer * (2 if parallel.recompute else 1))
        if not self.gpu and not parallel.recompute:
            activations *= _HEAP_HOLES
        logits, most = rows * row * spec.vocab_size / parallel.tensor, LOGITS_PER_CHUNK[self._device]
        head = min(logits, most) * (4 + 2 * self.bf16)
        if self.bf16 and logits > most:  # the fp32 sum of the chunks' gradients
            head += 4 * spec.vocab_size * model.width / parallel.tensor
        head *= stage == parallel.pipeline - 1
        return activations + pairs + head + self.share * self.recalled * layers * model.width * width

    def _state(self, stage: int) -> float:
        """The weights, and in fp32 the gradients' sums, the master weights and the optimizer's state."""
        spec, parallel, replicas, width = self.spec, self.parallel, self.replicas, 2 if self.bf16 else 4
        specs = parameter_specs(spec, stage, parallel.pipeline)
        sizes = [math.prod(entry.local_shape(parallel.tensor)) for entry in specs.values()]
        matrices = [math.prod(entry.shape) for name, entry in specs.items() if is_layer_matrix(name, entry)]
        weights = width / (replicas if parallel.zero == 3 else 1)
        gradients = 4 + 2 * (self.bf16 and parallel.offload) if parallel.zero == 1 else 4 / replicas
        own_masters = not self.bf16 and parallel.zero < 3 and not parallel.offload
        states: float = self.optimizer_states + (not own_masters)
        if self.matrix_states is not None:
            states += (
                (self.matrix_states - self.optimizer_states) * sum(matrices) / parallel.tensor / sum(sizes)
            )
        optimizer = 0 if parallel.offload and self.gpu else 4 * states / replicas
        entries = layer_parameter_specs(spec.config).values()
        layer = sum(math.prod(entry.local_shape(parallel.tensor)) for entry in entries)
        in_transit = 2 * width * max(layer, *sizes)  # the gradient in the making, and what ZeRO has gathered
        if self.matrix_states is not None:
            in_transit = max(in_transit, _COPIES_OF_A_MATRIX * width * max(matrices))
        return sum(sizes) * (weights + gradients + optimizer) + in_transit

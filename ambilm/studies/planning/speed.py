"""A formula for a step's time on GPUs, from which `plan` takes a run's utilisation.

It sums up `benchmarks/rehearse.py` for bf16 with the fast paths on. Any other card is taken as an H100 whose
kernels are faster or slower by the ratio of their peaks.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from ambilm.distributed.layout import ParallelConfig
from ambilm.errors import UserError
from ambilm.models.parameters import count_parameters
from ambilm.runs.config import RunConfig
from ambilm.studies.planning import costs
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.workload import Workload

_BALANCED_WIDTH = 640
"""At this width a model's other kernels take as long as its products. It is fitted to rehearsals."""
_MOST_WAITING = 0.25
"""GPUs are used well if they wait for no more than this share of a step."""


@dataclass(frozen=True)
class StepTime:
    """The seconds that a step takes at best, and how many of them a GPU computes."""

    total: float
    busy: float

    @property
    def waiting(self) -> float:
        """The share of the step that a GPU spends waiting for its host and for other GPUs."""
        return 1 - self.busy / self.total


@dataclass(frozen=True)
class Step:
    """A run's training step, on cards whose peak is `peak_tflops`."""

    config: RunConfig
    workload: Workload
    flops: float
    """The FLOPs of the whole global batch."""
    peak_tflops: float

    def utilisation(self, layout: Layout, hardware: Hardware) -> float:
        """Return the MFU to expect, which is the middle of the range that published runs suggest."""
        seconds = self.time(layout, hardware).total
        ceiling = self.flops / hardware.ranks / seconds / (self.peak_tflops * 1e12)
        return ceiling * fmean(costs.PUBLISHED_SHARES)

    def ranks_used_well(self, hardware: Hardware) -> int:
        """Return the greatest power of two below `hardware.ranks` at which the GPUs seldom wait.

        If there is none, it is the fewest ranks that the run fits.
        """
        best = hardware.ranks
        for exponent in reversed(range((hardware.ranks - 1).bit_length())):
            fewer = replace(hardware, ranks=2**exponent, node_ranks=min(2**exponent, hardware.node_ranks))
            try:
                layout = choose_layout(self.config, self.workload, fewer)
            except UserError:  # too little memory, or too few ranks for the layout that the run fixes
                continue
            best = fewer.ranks
            if self.time(layout, fewer).waiting <= _MOST_WAITING:
                break
        return best

    def time(self, layout: Layout, hardware: Hardware) -> StepTime:
        spec, parallel = self.workload.spec, layout.parallel
        replicas = hardware.ranks // parallel.model_ranks
        rows = math.ceil(self.config.train.global_batch / replicas)
        micro_batches = math.ceil(rows / layout.micro_batch)
        slots = rows * self.workload.seq_len / micro_batches
        layers = spec.config.layers / parallel.pipeline

        # One micro-batch goes at the pace of the device or of the host, whichever is slower.
        busy = self._kernels(rows, parallel)
        hidden_states = 2 * slots * spec.config.width  # bytes, all-reduced four times a layer
        between_layers = 4 * 2 * layers * costs.collective(hidden_states, parallel.tensor, in_node=True)
        host = costs.host_micro_batch(layers, slots * spec.vocab_size / parallel.tensor, parallel.recompute)
        micro_batch = max(busy / micro_batches + between_layers, host)

        # Gradients are scattered in fp32 and weights gathered in bf16, while a micro-batch runs.
        weights = count_parameters(spec) / parallel.model_ranks
        in_node = hardware.ranks <= hardware.node_ranks
        scatter = costs.collective(4 * weights, replicas, in_node)
        gather = costs.collective(2 * weights, replicas, in_node)
        if parallel.pipeline > 1:  # which hides neither
            exposed = scatter + gather
        elif parallel.zero == 1:
            exposed = max(scatter + gather - micro_batch, 0)
        elif parallel.zero == 2:
            exposed = micro_batches * max(scatter - micro_batch, 0) + gather
        else:
            exposed = micro_batches * max(scatter + 2 * gather - micro_batch, 0)

        passes = (micro_batches + parallel.pipeline - 1) * micro_batch
        return StepTime(passes + exposed + costs.host_update(), busy)

    def _kernels(self, rows: int, parallel: ParallelConfig) -> float:
        """Return the seconds that one GPU computes, in a replica that has `rows` of the step."""
        flops = self.flops * rows / self.config.train.global_batch / parallel.model_ranks
        if parallel.recompute:
            flops *= 4 / 3
        products = flops / (self.peak_tflops * 1e12 * costs.PRODUCT_SHARE)
        # A layer's products grow with the square of its width, and its other kernels only with the width.
        return products * (1 + _BALANCED_WIDTH / self.workload.spec.config.width)

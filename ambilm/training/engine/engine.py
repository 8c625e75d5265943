"""One optimizer step over a global batch, the same in every layout."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.mesh import make_mesh
from ambilm.distributed.world import World
from ambilm.example import MEMORY, Example, pack
from ambilm.models.batch import Batch
from ambilm.models.config import FastSetting, ModelSpec
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import verified
from ambilm.models.flops import training_flops
from ambilm.models.megatron import buffers_on_any_device
from ambilm.models.transformer import Transformer, model_probes
from ambilm.optimizers.config import OptimizerConfig
from ambilm.training.engine.deepspeed_setup import Stage, init_deepspeed


@dataclass(frozen=True)
class StepResult:
    """The loss and the work of one global batch. Every rank gets the same values."""

    loss: float
    terms: dict[str, float]
    """The mean loss of each term that had targets."""
    tokens: int
    flops: int


class Engine:
    """A model and its optimizer, spread over the world. Every rank must make the same calls.

    `terms` weighs each loss term. The weights start as zeros: `state.load_weights` gives them their values.
    """

    def __init__(
        self,
        spec: ModelSpec,
        terms: Mapping[str, float],
        world: World,
        *,
        parallel: ParallelConfig,
        optimizer: OptimizerConfig,
        global_batch: int,
        micro_batch: int,
        dtype: torch.dtype,
        seed: int,
        fast_paths: FastSetting = "auto",
    ) -> None:
        self.world, self.mesh = world, make_mesh(parallel)
        job = Job(spec, world.device, dtype, fast_paths, True, parallel.tensor, parallel.sequence)
        self.fast = verified(model_probes(job), world.gather, world.rank)
        """The fast paths that run, which are the same on every rank."""
        self.model = Transformer(spec, self.mesh.placement, parallel.recompute, self.fast)
        self.lanes = self.mesh.lanes(global_batch)
        """The indices, within the global batch, of the rows that this rank must be given."""
        self.memory: dict[int, dict[int, Tensor]] = {}
        """XLNet's cached hidden states: batch index -> layer -> [length, width]."""
        self._terms, self._micro_batch, self.seed = dict(terms), micro_batch, seed
        self._micro_batches = math.ceil(math.ceil(global_batch / self.mesh.replicas.size()) / micro_batch)
        self._pipelined = parallel.pipeline > 1
        self._batch_queue: Iterator[tuple[Batch, Sequence[tuple[int, Example]]]] = iter(())
        self._loss_sums = torch.zeros(len(terms), dtype=torch.float64, device=world.device)
        stage = Stage(self.model, self._forward)
        self._engine = init_deepspeed(
            stage, self.mesh, parallel, optimizer, self._micro_batches, world.device, dtype
        )
        self.optimizer_config, self.optimizer = optimizer, self._engine.optimizer

    def step(self, rows: Sequence[Example], done: int, lr: float) -> tuple[StepResult, float]:
        """Train on this rank's `rows`, after `done` earlier steps. Returns the result and the gradient norm.

        The norm is that before clipping. If it is not finite, nothing was updated.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        normalisers, tokens, flops = self._count(rows)
        # Each term is one mean over the global batch, so cancel DeepSpeed's mean over its parts.
        parts = self.mesh.replicas.size() * self._micro_batches
        scales = {term: parts * weight / (normalisers[term] or 1) for term, weight in self._terms.items()}
        self._batch_queue = self._batches(rows, self._micro_batches, scales, done)
        self._engine.train()
        with buffers_on_any_device():
            if self._pipelined:
                self._engine.train_batch(_DUMMY_DATA)
            else:
                for _ in range(self._micro_batches):
                    self._engine.backward(self._engine(None))
                    self._engine.step()
        return self._result(normalisers, tokens, flops), float(self._engine.get_global_grad_norm())

    def evaluate(self, rows: Sequence[Example]) -> StepResult:
        """The loss over the rows of all replicas, which may each have any number."""
        counts = self._count(rows)
        micro_batches = max(*self.world.gather(math.ceil(len(rows) / self._micro_batch)), 1)
        self._batch_queue = self._batches(rows, micro_batches, {}, 0)
        self._engine.eval()
        with buffers_on_any_device(), torch.no_grad():
            if self._pipelined:
                self._engine.eval_batch(_DUMMY_DATA, bcast_loss=False, num_micro_batches=micro_batches)
            else:
                for _ in range(micro_batches):
                    self._engine(None)
        return self._result(*counts)

    def close(self) -> None:
        """Free the memory, which DeepSpeed's hooks would otherwise keep."""
        self._engine.destroy()

    def _batches(
        self, rows: Sequence[Example], count: int, scales: Mapping[str, float], done: int
    ) -> Iterator[tuple[Batch, Sequence[tuple[int, Example]]]]:
        """Micro-batches, each with its rows and their indices in the global batch.

        There are exactly `count`, the last ones maybe empty, since every replica must join every collective.
        """
        numbered = list(enumerate(rows, self.lanes.start))
        for index in range(count):
            part = numbered[index * self._micro_batch :][: self._micro_batch]
            memories = [self.memory[lane] for lane, row in part if MEMORY in row.tokens]
            batch = Batch(
                pack([row for _, row in part]),
                self.model.spec,
                self.mesh.placement,
                self.world.device,
                scales=scales,
                fast=self.fast,
                seed=(self.seed, done, self.lanes.start + index * self._micro_batch),
                recalled={
                    layer: torch.cat([m[layer] for m in memories]) for layer in next(iter(memories), ())
                },
            )
            yield batch, part

    def _forward(self, hidden: Tensor) -> Tensor:
        """Run the next micro-batch. Returns [slots, 1, width] for the next stage; on the last, the loss."""
        batch, rows = next(self._batch_queue)
        output = self.model(batch, hidden)
        if self.model.training and batch.kept:
            kept = {
                layer: states.split([len(row.keep) for _, row in rows])
                for layer, states in batch.kept.items()
            }
            for index, (lane, _) in enumerate(rows):
                self.memory[lane] = {layer: parts[index] for layer, parts in kept.items()}
        if isinstance(output, Tensor):
            return output
        total: Tensor = output[0]
        for term, losses in batch.by_term(output[1]).items():
            self._loss_sums[list(self._terms).index(term)] += losses.double() @ batch.weights[term].double()
        return total

    def _count(self, rows: Sequence[Example]) -> tuple[dict[str, float], int, int]:
        """Over all replicas: each term's normaliser, the tokens and the FLOPs."""
        if unknown := {term for row in rows for term in row.targets} - self._terms.keys():
            raise ValueError(f"the rows have targets for {min(unknown)}, which has no weight")
        mine = rows if self.mesh.get_model_parallel_rank() == 0 else ()
        *normalisers, tokens, flops = self.world.sum(
            [
                *(
                    sum(row.targets[term].normaliser for row in mine if term in row.targets)
                    for term in self._terms
                ),
                sum(row.inputs for row in mine),
                sum(training_flops(self.model.spec, row) for row in mine),
            ]
        )
        return dict(zip(self._terms, normalisers, strict=True)), int(tokens), int(flops)

    def _result(self, normalisers: Mapping[str, float], tokens: int, flops: int) -> StepResult:
        """Sum over all ranks the losses that `_forward` has added up, and zero them for the next call."""
        mine = self._loss_sums if self.mesh.placement.tensor_rank == 0 else torch.zeros_like(self._loss_sums)
        sums = dict(zip(self._terms, self.world.sum(mine.tolist()), strict=True))
        self._loss_sums.zero_()
        means = {term: sums[term] / count for term, count in normalisers.items() if count}
        return StepResult(
            math.fsum(self._terms[term] * mean for term, mean in means.items()), means, tokens, flops
        )


_DUMMY_DATA = itertools.repeat((torch.zeros(1), torch.zeros(1)))
"""DeepSpeed's pipeline insists on loading inputs and labels. `Engine._forward` fetches the real ones."""

"""One optimizer step over a global batch, the same in every layout."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.mesh import make_mesh
from ambilm.distributed.world import World
from ambilm.example import MEMORY, Example, Floats, pack
from ambilm.models.batch import Batch
from ambilm.models.config import FastSetting, ModelSpec
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import verified
from ambilm.models.fast.upload import upload
from ambilm.models.flops import training_flops
from ambilm.models.megatron import buffers_on_any_device
from ambilm.models.transformer import Transformer, model_probes
from ambilm.optimizers.config import OptimizerConfig
from ambilm.training.engine import zero
from ambilm.training.engine.deepspeed_setup import Stage, init_deepspeed
from ambilm.training.engine.gradients.setup import gradient_probes

_MicroBatch = tuple[Batch, Sequence[tuple[int, Example]]]


@dataclass(frozen=True)
class StepResult:
    """The loss and the work of one global batch. Every rank gets the same values."""

    loss: float
    terms: dict[str, float]
    """The mean loss of each term that had targets."""
    tokens: int
    flops: int
    flags: tuple[int, ...] = ()
    """For each of `Engine.flags`, how many ranks raised it."""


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
        probes = model_probes(job) | gradient_probes(job, parallel, self.mesh)
        self.fast = verified(probes, world.gather, world.rank)
        """The fast paths that run, which are the same on every rank."""
        self.model = Transformer(spec, self.mesh.placement, parallel.recompute, self.fast)
        self.lanes = self.mesh.lanes(global_batch)
        """The indices, within the global batch, of the rows that this rank must be given."""
        self.memory: dict[int, dict[int, Tensor]] = {}
        """XLNet's cached hidden states: batch index -> layer -> [length, width]."""
        self.flags: Callable[[], Sequence[bool]] = tuple
        """Asked late in each step. The answers travel with the loss, which spares the caller a collective."""
        self._terms, self._micro_batch, self._dtype, self.seed = dict(terms), micro_batch, dtype, seed
        self._micro_batches = math.ceil(math.ceil(global_batch / self.mesh.replicas.size()) / micro_batch)
        self._pipelined = parallel.pipeline > 1
        self._batch_queue: Iterator[_MicroBatch] = iter(())
        self._announced: deque[_MicroBatch] = deque()  # off the queue, and waiting for the previous stage
        # DeepSpeed's pipeline insists on loading inputs and labels. `_forward` fetches the real ones.
        self._dummy_data = itertools.repeat((torch.zeros(1, device=world.device),) * 2)
        self._loss_sums = torch.zeros(len(terms), dtype=torch.float64, device=world.device)
        stage = Stage(self.model, self._forward)
        self._engine = init_deepspeed(
            stage, self.mesh, parallel, optimizer, self._micro_batches, world.device, dtype
        )
        if self._pipelined:
            zero.receive_without_asking(self._engine, self._next_input)
        self.optimizer_config, self.optimizer = optimizer, self._engine.optimizer

    def step(self, rows: Sequence[Example], done: int, lr: float) -> tuple[StepResult, float]:
        """Train on this rank's `rows`, after `done` earlier steps. Returns the result and the gradient norm.

        The norm is that before clipping. If it is not finite, nothing was updated.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        normalisers = self._normalisers(rows)
        # Each term is one mean over the global batch, so cancel DeepSpeed's mean over its parts.
        parts = self.mesh.replicas.size() * self._micro_batches
        scales = {term: parts * weight / (normalisers[term] or 1) for term, weight in self._terms.items()}
        self._batch_queue = self._batches(rows, self._micro_batches, scales, done)
        self._engine.train()
        with buffers_on_any_device():
            if self._pipelined:
                self._engine.train_batch(self._dummy_data)
                result = self._result(rows, normalisers)
            else:
                for left in reversed(range(self._micro_batches)):
                    self._engine.backward(self._engine(None))
                    if not left:  # before the update, so that the host need not wait for that as well
                        result = self._result(rows, normalisers)
                    self._engine.step()
        return result, float(self._engine.get_global_grad_norm())

    def evaluate(self, rows: Sequence[Example]) -> StepResult:
        """The loss over the rows of all replicas, which may each have any number."""
        normalisers = self._normalisers(rows)
        micro_batches = max(*self.world.gather(math.ceil(len(rows) / self._micro_batch)), 1)
        self._batch_queue = self._batches(rows, micro_batches, {}, 0)
        self._forward_only(micro_batches)
        return self._result(rows, normalisers)

    def look_ahead(self, rows: Sequence[Example], done: int, head: str) -> Floats:
        """The logits that `step` is about to compute for `head`, under the very same dropout masks.

        Every rank gets those of the whole global batch, in its order: [targets, outputs]. From them a loss
        that ties all the rows together can be differentiated, before `step` takes the rows a few at a time.
        """
        batches = list(self._batches(rows, self._micro_batches, {}, done))
        for batch, _ in batches:
            batch.logits = {}
        self._batch_queue = iter(batches)
        self._forward_only(self._micro_batches)
        mine = [batch.logits[head].cpu().numpy() for batch, _ in batches if batch.logits]  # on the last stage
        shares = self.world.gather((self.lanes.start, [] if self.mesh.placement.tensor_rank else mine))
        return np.concatenate(
            [part for _, parts in sorted(shares, key=lambda each: each[0]) for part in parts]
        )

    def _forward_only(self, micro_batches: int) -> None:
        self._engine.eval()
        with buffers_on_any_device(), torch.no_grad():
            if self._pipelined:
                self._engine.eval_batch(self._dummy_data, bcast_loss=False, num_micro_batches=micro_batches)
            else:
                for _ in range(micro_batches):
                    self._engine(None)

    def close(self) -> None:
        """Free the memory, which DeepSpeed's hooks would otherwise keep."""
        zero.destroy(self._engine)

    def _batches(
        self, rows: Sequence[Example], count: int, scales: Mapping[str, float], done: int
    ) -> Iterator[_MicroBatch]:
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
        batch, rows = self._announced.popleft() if self._announced else next(self._batch_queue)
        if batch.logits is not None:
            self.model.train()  # for dropout. DeepSpeed has no other way to go forward only.
        output = self.model(batch, hidden)
        if self.model.training and batch.kept:
            kept = {
                layer: states.split([len(row.keep) for _, row in rows])
                for layer, states in batch.kept.items()
            }
            for index, (lane, _) in enumerate(rows):
                self.memory[lane] = {layer: parts[index] for layer, parts in kept.items()}
        if isinstance(output, Tensor):
            assert (output.shape, output.dtype) == self._sent(batch), "the next stage expects another tensor"
            return output
        total: Tensor = output[0]
        for term, losses in batch.by_term(output[1]).items():
            self._loss_sums[list(self._terms).index(term)] += losses.double() @ batch.weights[term].double()
        return total

    def _next_input(self) -> Tensor:
        """Room for what the previous stage is about to send. Both have the same rows, so neither asks."""
        self._announced.append(next(self._batch_queue))
        shape, dtype = self._sent(self._announced[-1][0])
        return torch.empty(shape, dtype=dtype, device=self.world.device)

    def _sent(self, batch: Batch) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the hidden states between two stages."""
        placement = self.mesh.placement
        slots = len(batch.tokens) // (placement.tensor_size if placement.sequence else 1)
        return (slots, 1, self.model.spec.config.width), self._dtype

    def _normalisers(self, rows: Sequence[Example]) -> dict[str, float]:
        """Each term's, over all replicas. The hosts sum them while a GPU is busy with the last update."""
        if unknown := {term for row in rows for term in row.targets} - self._terms.keys():
            raise ValueError(f"the rows have targets for {min(unknown)}, which has no weight")
        mine = rows if self.mesh.get_model_parallel_rank() == 0 else ()
        sums = [sum(row.targets[t].normaliser for row in mine if t in row.targets) for t in self._terms]
        return dict(zip(self._terms, self.world.sum(sums), strict=True))

    def _result(self, rows: Sequence[Example], normalisers: Mapping[str, float]) -> StepResult:
        """Sum over all ranks the losses that `_forward` has added up, and zero them for the next call.

        The counts are taken here, while a GPU works through its queue, and one collective on it carries all.
        """
        mine = rows if self.mesh.get_model_parallel_rank() == 0 else ()
        counts = [sum(row.inputs for row in mine), sum(training_flops(self.model.spec, row) for row in mine)]
        if self.mesh.placement.tensor_rank:
            self._loss_sums.zero_()
        others = upload(np.array([*counts, *self.flags()], np.float64), self.world.device)
        totals = torch.cat([self._loss_sums, others])
        self._loss_sums.zero_()
        if dist.get_world_size() > 1:
            dist.all_reduce(totals)
        values = totals.tolist()
        sums = dict(zip(self._terms, values, strict=False))
        tokens, flops, *flags = map(int, values[len(sums) :])
        means = {term: sums[term] / count for term, count in normalisers.items() if count}
        loss = math.fsum(self._terms[term] * mean for term, mean in means.items())
        return StepResult(loss, means, tokens, flops, tuple(flags))

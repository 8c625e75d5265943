"""One optimizer step over a global batch, the same in every layout."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.mesh import make_mesh
from ambilm.distributed.world import World
from ambilm.example import MEMORY, Example, Floats
from ambilm.models.batch import Batch
from ambilm.models.config import FastSetting, ModelSpec
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import verified
from ambilm.models.fast.regions import without_fallback
from ambilm.models.fast.upload import upload
from ambilm.models.megatron import buffers_on_any_device
from ambilm.models.transformer import Transformer, model_probes
from ambilm.optimizers.config import OptimizerConfig
from ambilm.training.engine import zero
from ambilm.training.engine.deepspeed_setup import Stage, init_deepspeed
from ambilm.training.engine.gradients.setup import gradient_probes
from ambilm.training.engine.micro_batches import Batcher, MicroBatch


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
        self._batcher = Batcher(
            spec, self.mesh.placement, world.device, self.fast, self.lanes.start, micro_batch
        )
        self._batch_queue: deque[MicroBatch] = deque()
        self._upcoming: tuple[Sequence[Example], int] | None = None
        self._counts = 0, 0  # the tokens and FLOPs of the queued micro-batches
        self._announced: deque[MicroBatch] = deque()  # off the queue, and waiting for the previous stage
        # DeepSpeed's pipeline insists on loading inputs and labels. `_forward` fetches the real ones.
        self._dummy_data = itertools.repeat((torch.zeros(1, device=world.device),) * 2)
        self._loss_sums = torch.zeros(len(terms), dtype=torch.float64, device=world.device)
        self._stage = Stage(self.model, self._forward)
        self._engine = init_deepspeed(
            self._stage, self.mesh, parallel, optimizer, self._micro_batches, world.device, dtype
        )
        if self._pipelined:
            zero.receive_without_asking(self._engine, self._next_input)
        self.optimizer_config, self.optimizer = optimizer, self._engine.optimizer

    def prepare(self, rows: Sequence[Example], done: int) -> None:
        """Announce the step after the next. Another thread makes its micro-batches during the next one."""
        self._upcoming = rows, done

    def _start_upcoming(self) -> None:
        """Call this just before the host waits. Sooner, the two threads would take turns with the GIL."""
        if self._upcoming:
            (rows, done), self._upcoming = self._upcoming, None
            self._batcher.start(rows, self._micro_batches, (self.seed, done))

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
        self._enqueue(rows, self._micro_batches, done)
        for micro_batch in self._batch_queue:
            micro_batch.batch.scale_terms(scales)
        if not self._stage.training:  # setting the mode visits every module
            self._engine.train()
        with self._passes():
            if self._pipelined:
                self._start_upcoming()  # DeepSpeed does its waiting within this call
                self._engine.train_batch(self._dummy_data)
                result = self._result(normalisers)
            else:
                for left in reversed(range(self._micro_batches)):
                    self._engine.backward(self._engine(None))
                    if not left:  # before the update, so that the host need not wait for that as well
                        self._start_upcoming()
                        result = self._result(normalisers)
                    self._engine.step()
        return result, float(self._engine.get_global_grad_norm())

    def evaluate(self, rows: Sequence[Example]) -> StepResult:
        """The loss over the rows of all replicas, which may each have any number."""
        normalisers = self._normalisers(rows)
        micro_batches = max(*self.world.gather(math.ceil(len(rows) / self._micro_batch)), 1)
        self._enqueue(rows, micro_batches, 0)
        self._forward_only(micro_batches)
        return self._result(normalisers)

    def look_ahead(self, rows: Sequence[Example], done: int, head: str) -> Floats:
        """The logits that `step` is about to compute for `head`, under the very same dropout masks.

        Every rank gets those of the whole global batch, in its order: [targets, outputs]. From them a loss
        that ties all the rows together can be differentiated, before `step` takes the rows a few at a time.
        """
        self._enqueue(rows, self._micro_batches, done)
        batches = [micro_batch.batch for micro_batch in self._batch_queue]
        for batch in batches:
            batch.logits = {}
        self._forward_only(self._micro_batches)
        mine = [batch.logits[head].cpu().numpy() for batch in batches if batch.logits]  # on the last stage
        shares = self.world.gather((self.lanes.start, [] if self.mesh.placement.tensor_rank else mine))
        return np.concatenate(
            [part for _, parts in sorted(shares, key=lambda each: each[0]) for part in parts]
        )

    @contextmanager
    def _passes(self) -> Iterator[None]:
        """Tensor ranks keep their copies of a weight equal by rounding alike, so none may fall back alone."""
        in_lockstep = self.mesh.placement.tensor_size > 1
        with buffers_on_any_device(), without_fallback() if in_lockstep else nullcontext():
            yield

    def _forward_only(self, micro_batches: int) -> None:
        self._engine.eval()
        with self._passes(), torch.no_grad():
            if self._pipelined:
                self._engine.eval_batch(self._dummy_data, bcast_loss=False, num_micro_batches=micro_batches)
            else:
                for _ in range(micro_batches):
                    self._engine(None)

    def close(self) -> None:
        """Free the memory, which DeepSpeed's hooks would otherwise keep."""
        self._batcher.close()
        zero.destroy(self._engine)

    def _enqueue(self, rows: Sequence[Example], count: int, done: int) -> None:
        """Queue the micro-batches for `_forward`, which drops each, and its masks, once it has run."""
        self._batch_queue = deque(self._batcher.take(rows, count, (self.seed, done)))
        self._counts = (
            sum(micro_batch.tokens for micro_batch in self._batch_queue),
            sum(micro_batch.flops for micro_batch in self._batch_queue),
        )

    def _forward(self, hidden: Tensor) -> Tensor:
        """Run the next micro-batch. Returns [slots, 1, width] for the next stage; on the last, the loss."""
        micro_batch = (self._announced or self._batch_queue).popleft()
        batch, rows = micro_batch.batch, micro_batch.rows
        if len(batch.memory_slots):
            memories = [self.memory[lane] for lane, row in rows.items() if MEMORY in row.tokens]
            batch.recalled = {layer: torch.cat([each[layer] for each in memories]) for layer in memories[0]}
        if batch.logits is not None:
            self.model.train()  # for dropout. DeepSpeed has no other way to go forward only.
        output = self.model(batch, hidden)
        if self.model.training and batch.kept:
            kept = {
                layer: states.split([len(row.keep) for row in rows.values()])
                for layer, states in batch.kept.items()
            }
            for index, lane in enumerate(rows):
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
        self._announced.append(self._batch_queue.popleft())
        shape, dtype = self._sent(self._announced[-1].batch)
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

    def _result(self, normalisers: Mapping[str, float]) -> StepResult:
        """Sum over all ranks the losses that `_forward` has added up, and zero them for the next call.

        One collective on the device carries the counts and the flags as well.
        """
        counts = self._counts if self.mesh.get_model_parallel_rank() == 0 else (0, 0)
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

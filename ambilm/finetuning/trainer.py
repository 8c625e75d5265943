"""One trial, on the engine that pre-training uses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ambilm.distributed.memory import Footprint
from ambilm.distributed.world import World
from ambilm.errors import Interrupted
from ambilm.example import Example, Ints
from ambilm.finetuning.config import Trial
from ambilm.finetuning.folder import FORMAT
from ambilm.finetuning.predictor import TrialModel
from ambilm.finetuning.preflight import Reading, ResolvedFinetune
from ambilm.finetuning.reading.splits import TRAIN
from ambilm.finetuning.tasks.base import Predictions
from ambilm.finetuning.tasks.contrastive import DEFAULT_SCALE, Contrastive, loss_and_gradient
from ambilm.finetuning.tasks.labelling import HEAD
from ambilm.io.progress import Progress
from ambilm.models.heads.kinds.embedding import EMBEDDING
from ambilm.models.heads.kinds.tag import TAG
from ambilm.models.weights import LazyWeights, Weights, initial_weights
from ambilm.optimizers.adamw import AdamW
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import Checkpoint, CheckpointRecord
from ambilm.training.engine import zero
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.state import load_checkpoint, load_weights, save_checkpoint

_ADAM_EPS = 1e-6  # RoBERTa's

_Tally = dict[str, Any]
"""Of a trial so far: the mean loss of each epoch, and how many steps were skipped."""


class _PlainAdamW(AdamW):
    """A grid's rates are those that its result lists, also for a model that was pre-trained under `mup`."""

    follows_mup = False


class Trainer:
    """Trains the trials of one batch size and reading on one engine, as each engine is costly to build."""

    def __init__(
        self,
        resolved: ResolvedFinetune,
        reading: Reading,
        pretrained: Weights,
        batch: int,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        config = resolved.config
        self.resolved, self.reading, self.world, self.dtype = resolved, reading, world, dtype
        # Keep the body and the LM head. The head of an earlier fine-tuning would be for other classes.
        kept = [key for key in pretrained if key.startswith("heads.token.") or not key.startswith("heads.")]
        lm_head, tagger = "heads.token.transform.", f"heads.{TAG}.transform."  # for a tagger that has one
        sources = {key: key for key in kept} | {key.replace(lm_head, tagger): key for key in kept}
        self.pretrained = LazyWeights(sources, lambda key: pretrained[sources[key]])
        self.rows = [row for rows in reading.splits[TRAIN].rows for row in rows]
        self.per_epoch = math.ceil(len(self.rows) / batch)
        self.steps = config.epochs * self.per_epoch
        self.optimizer = _PlainAdamW(warmup=config.warmup, weight_decay=config.weight_decay, eps=_ADAM_EPS)
        footprint = Footprint(
            reading.spec,
            config.parallel,
            world.size,
            gpu=world.device.type == "cuda",
            bf16=dtype == torch.bfloat16,
            global_batch=batch,
            seq_len=max(map(reading.task.slots, self.rows)),
            optimizer_states=len(self.optimizer.initial_state()),
            fast=config.fast_paths is not False,
        )
        self.engine = Engine(
            reading.spec,
            dict.fromkeys(reading.spec.heads, 1 / len(reading.spec.heads)),
            world,
            parallel=config.parallel,
            optimizer=self.optimizer,
            global_batch=batch,
            micro_batch=config.micro_batch or footprint.largest_micro_batch(world.memory()),
            dtype=dtype,
            seed=0,
            fast_paths=config.fast_paths,
        )

    def train(
        self, trial: Trial, title: str, stop_requested: Callable[[], bool], heartbeat: Callable[[], None]
    ) -> Checkpoint:
        """Take the trial from where it stopped to its end, and save it as the folder's candidate."""
        engine, task, folder, world = self.engine, self.reading.task, self.resolved.folder, self.world
        schedule = self.optimizer.model_copy(update={"lr": trial.lr})
        start, tally = self._restore(trial)
        order = None
        with Progress(title, self.steps, done=start, quiet=not world.is_main) as progress:
            for done in range(start, self.steps):
                heartbeat()
                if world.sum([stop_requested()])[0]:
                    if done > start:
                        self._save(folder.pause_path(trial, done), trial, done, tally, optimizer=True)
                    world.fail(Interrupted(f"Saved and stopped in {title}. Run it again to go on."))
                epoch, turn = divmod(done, self.per_epoch)
                if order is None or turn == 0:
                    order = np.random.default_rng([trial.seed, epoch]).permutation(len(self.rows))
                # This rank's share of the batch, which is short or empty at the end of an epoch.
                batch = order[turn * trial.batch :][: trial.batch]
                mine = batch[engine.lanes.start : engine.lanes.stop]
                rngs = {i: np.random.default_rng([trial.seed, epoch, i, 1]) for i in mine}
                examples = [task.example(self.rows[i], trial.attention, rngs[i]) for i in mine]
                loss, grad_norm = self.step(batch, examples, done, schedule.learning_rate(done, self.steps))
                if math.isfinite(grad_norm):
                    tally["losses"][epoch] += loss / self.per_epoch
                else:
                    tally["skipped"] += 1
                progress.advance()
        self._unstandardise_regression_head()
        return self._save(folder.candidate, trial, self.steps, tally, optimizer=False)

    def step(self, batch: Ints, examples: Sequence[Example], done: int, lr: float) -> tuple[float, float]:
        """`batch` indexes all of the step's rows, and `examples` are this rank's. Returns the loss and the
        gradient's norm."""
        if not isinstance(self.reading.task, Contrastive):
            outcome, grad_norm = self.engine.step(examples, done, lr)
            return outcome.loss, grad_norm
        rows, embeddings = [self.rows[i] for i in batch], self.engine.look_ahead(examples, done, EMBEDDING)
        loss, gradient = loss_and_gradient(rows, embeddings, self.resolved.config.scale or DEFAULT_SCALE)
        # The engine takes a mean over the texts, which this factor cancels.
        by_row = np.split(gradient * len(gradient), np.cumsum([len(row.tokens) for row in rows])[:-1])
        labelled = [
            replace(example, targets={EMBEDDING: replace(example.targets[EMBEDDING], label=label)})
            for example, label in zip(examples, by_row[self.engine.lanes.start :], strict=False)
        ]
        return loss, self.engine.step(labelled, done, lr)[1]

    def predict(self, candidate: Checkpoint, heartbeat: Callable[[], None]) -> dict[str, Predictions]:
        """Predict every dev and test split from a trial's checkpoint, which may not be kept for later."""
        model = TrialModel(
            self.reading.task, candidate, self.world, self.dtype, self.resolved.config.fast_paths
        )
        return {name: model.lines(self.reading.splits[name], heartbeat) for name in self.resolved.scored}

    def close(self) -> None:
        self.engine.close()

    def _restore(self, trial: Trial) -> tuple[int, _Tally]:
        """Load the trial's initial or paused state. Return its finished steps, and their tally."""
        self.engine.seed = trial.seed
        paused = self.world.on_rank0(lambda: _newest(self.resolved.folder.paused(trial)))
        if paused is None or paused.record.tally is None:
            load_weights(self.engine, initial_weights(self.reading.spec, trial.seed, self.pretrained))
            return 0, {"losses": [0.0] * self.resolved.config.epochs, "skipped": 0}
        load_checkpoint(self.engine, paused, trial.seed)
        return paused.step, paused.record.tally

    def _unstandardise_regression_head(self) -> None:
        """Fold the labels' mean and deviation into the head, so that exports too predict in their units."""
        setup, heads = self.reading.task.setup, self.reading.spec.heads
        for name, parameter in self.engine.model.named_parameters():
            if name.startswith(f"heads.{HEAD}.output.") and heads[HEAD].kind == "regression":
                shift = setup.mean if name.endswith("bias") else 0.0
                zero.write_state(parameter, zero.read_state(parameter) * setup.deviation + shift)

    def _save(self, path: Path, trial: Trial, step: int, tally: _Tally, optimizer: bool) -> Checkpoint:
        resolved = self.resolved
        objective = resolved.objective.model_dump(mode="json", by_alias=True)
        setup = self.reading.task.setup
        record = CheckpointRecord(
            step=step,
            seq_len=max(resolved.start.seq_len, setup.max_length),
            config=RunRecord.of({"objective": objective, "train": {"steps": self.steps}}),
            finetuned={"format": FORMAT, **trial._asdict(), "setup": setup.model_dump(mode="json")},
            tally=tally,
        )
        return save_checkpoint(self.engine, path, resolved.start.tokenizer, record, optimizer=optimizer)


def _newest(paths: list[Path]) -> Checkpoint | None:
    if not paths:
        return None
    checkpoint = Checkpoint.open(paths[-1])
    checkpoint.verify(checkpoint.record.files)
    return checkpoint

"""The training loop. It knows nothing of objectives or layouts."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ambilm.errors import Diverged, Interrupted, Outage
from ambilm.example import Example
from ambilm.io.atomic import sync
from ambilm.io.progress import Progress, say
from ambilm.models.parameters import count_parameters
from ambilm.pipelines.loader.loader import Loader
from ambilm.pipelines.loader.workers import default_workers
from ambilm.processes.allocator import HeapTrimmer
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import Checkpoint, CheckpointRecord, Counters, checkpoint_path, note_saved, prune
from ambilm.runs.folder import Run
from ambilm.training.engine.engine import Engine
from ambilm.training.metrics import Meter, loss_fields
from ambilm.training.preflight import ResolvedConfig
from ambilm.training.saver import Saver
from ambilm.training.unigram_watch import JUDGED_STEPS, UnigramWatch


class Loop:
    """Steps, validates, logs and saves. `origin` is the checkpoint that it resumes or forks from, if any."""

    def __init__(self, resolved: ResolvedConfig, run: Run, engine: Engine, origin: Checkpoint | None) -> None:
        self.resolved, self.config, self.folder = resolved, resolved.config, run
        self.engine, self.world = engine, engine.world
        self.saver = Saver(engine, resolved.data.tokenizer(), self.config.train.fast_paths)
        self.fast = engine.fast | self.saver.fast
        """All the fast paths that run."""
        self.start = origin.step if origin else 0
        self._outage = False
        self.meter = Meter(self.world, origin.record.counters if origin else Counters())
        self.watch = UnigramWatch(resolved.data, resolved.spec, resolved.steps)
        self.loader = Loader(
            resolved.data,
            self.config.objective,
            seed=self.config.train.seed,
            global_batch=self.config.train.global_batch,
            total_steps=resolved.steps,
            lanes=engine.lanes,
            isolate_documents=self.config.data.isolate_documents,
            added_tokens=resolved.spec.added_tokens,
            workers=self._loader_workers(),
            prefetch=self.config.data.prefetch,
        )

    def _loader_workers(self) -> int:
        if self.config.data.workers is not None:
            return self.config.data.workers
        return default_workers(
            on_gpu=self.world.device.type == "cuda",
            parameters=count_parameters(self.resolved.spec),
            replica_ranks=self.world.size * len(self.engine.lanes) // self.config.train.global_batch,
            gather=self.world.gather,
        )

    def run(self, stop_requested: Callable[[], bool], heartbeat: Callable[[], None]) -> None:
        config, steps, meter, saver = self.config, self.resolved.steps, self.meter, self.saver
        progress = Progress("step", steps, done=self.start, quiet=not self.world.is_main)
        trim_heap = HeapTrimmer()
        self.engine.flags = lambda: (stop_requested() or self._outage, saver.busy())
        with progress, closing(saver), closing(self.loader.steps(self.start)) as batches:
            for step, rows in enumerate(meter.waiting_for(self._one_ahead(batches)), self.start + 1):
                lr = config.optimizer.learning_rate(step - 1, steps)
                outcome, grad_norm = self.engine.step(rows, step - 1, lr)
                skipped = not math.isfinite(grad_norm)
                meter.count(outcome, skipped)
                for message in self.watch.observe(rows, outcome.terms) if self.world.is_main else ():
                    self.folder.log(message)
                trim_heap()
                heartbeat()

                stopping, writing = outcome.flags  # numbers of ranks
                if not writing:
                    saver.advance()
                stop = step < steps and stopping > 0
                validate = step == steps or step % config.train.validate_every == 0
                save = (
                    stop
                    or step == steps
                    or step % config.checkpoint.every == 0
                    or step in self.resolved.milestones
                )
                note = None
                if validate or save or skipped or step % config.train.log_every == 0:
                    line = meter.line(step, outcome, grad_norm, lr) | (
                        self._validate(step) if validate else {}
                    )
                    is_judged = step == steps >= JUDGED_STEPS
                    stuck_for = self.watch.stuck_at_end if is_judged else self.watch.stuck_for
                    if stuck := stuck_for(outcome.terms):
                        line["steps_at_unigram_loss"] = stuck
                    note = self._record(line)
                    heartbeat()
                progress.advance(note=note)
                if meter.counters.skipped_in_a_row >= config.train.max_skipped:
                    saver.wait()
                    self.world.fail(Diverged(_DIVERGED.format(meter.counters.skipped_in_a_row, step)))
                if save:
                    saver.wait()
                    heartbeat()
                    self._save(step)
                    if stop or step == steps:
                        saver.wait()
                    heartbeat()
                if stop:
                    self.world.fail(Interrupted(f"Saved and stopped at step {step}. Run it again to go on."))
                if validate or save:
                    meter.restart_clock()

    def _one_ahead(self, batches: Iterator[list[Example]]) -> Iterator[list[Example]]:
        """Yield each batch once the next is in hand.

        The engine then prepares the next while this one trains, and an outage is known in time to save.
        """
        rows, done = next(batches, None), self.start
        while rows is not None:
            try:
                following = next(batches, None)
            except Outage as error:
                say(f"warning: {error} The run saves and stops after this step.")
                following, self._outage = None, True
            done += 1
            if following is not None:
                self.engine.prepare(following, done)
            yield rows
            rows = following

    def _validate(self, step: int) -> dict[str, Any]:
        """The `val_loss` fields. The data-parallel replicas divide the held-out rows."""
        if not (train := self.config.train).validate_rows:
            return {}
        replicas = self.engine.mesh.replicas
        share, reached = (replicas.rank(), replicas.size()), (step - 1) / self.resolved.steps
        try:
            rows: list[Example] | None = self.loader.holdout(
                train.validate_rows, share, reached, train.validate_on
            )
        except Outage as error:
            say(f"warning: {error} There is no val_loss at step {step}.")
            rows = None
        if any(self.world.gather(rows is None)):
            return {}
        outcome = self.engine.evaluate(rows or [])
        return loss_fields("val_loss", outcome) if outcome.terms else {}

    def _record(self, line: dict[str, Any]) -> str:
        """Write a line of metrics, and return a summary of it for the progress report."""
        if self.world.is_main:
            self.folder.append_metrics(line)
        if line["grad_norm"] is None:
            return "skipped: the gradient is not finite"
        losses = (f"{name} {line[name]:.4f}  " for name in ("loss", "val_loss") if line.get(name) is not None)
        return f"{''.join(losses)}{line['tokens_per_s']:,.0f} tokens/s"

    def _save(self, step: int) -> None:
        record = CheckpointRecord(
            step=step,
            seq_len=self.resolved.data.seq_len,
            config=RunRecord.of(self.config.model_dump(mode="json")),
            milestone=step in self.resolved.milestones,
            counters=self.meter.counters,
            data=self.resolved.data.identity(),
        )
        self.world.on_rank0(lambda: sync(self.folder.metrics_file))
        self.saver.save(path := checkpoint_path(self.folder, step), record, then=partial(self._saved, path))

    def _saved(self, path: Path) -> None:
        note_saved(self.folder, path)
        prune(self.folder, self.config.checkpoint.keep, self.resolved.milestones)


_DIVERGED = (
    "The gradient was not finite for {} steps in a row, up to step {} (train.max_skipped). "
    "Fork from an earlier checkpoint with a lower optimizer.lr."
)

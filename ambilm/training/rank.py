"""What each rank of a pre-training job does: lock the folder, restore the state, and train."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ambilm.changes import MayChange, forbidden_changes
from ambilm.distributed.world import World
from ambilm.errors import AmbilmError, Interrupted, UserError
from ambilm.exporting.target import export_caution
from ambilm.io.progress import say
from ambilm.models.fast.paths import describe
from ambilm.models.parameters import count_parameters
from ambilm.models.weights import initial_weights, with_unremarkable_rows
from ambilm.processes.allocator import tune_allocator
from ambilm.records.run import RunRecord
from ambilm.runs import tracking
from ambilm.runs.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_paths,
    last_saved,
    note_saved,
    remove_drafts,
)
from ambilm.runs.folder import REPLACED, Run
from ambilm.training.engine.engine import Engine
from ambilm.training.engine.state import load_checkpoint, load_weights
from ambilm.training.loop import Loop
from ambilm.training.preflight import ResolvedConfig
from ambilm.training.restart import keep_shorter_run
from ambilm.training.setup import rank_setup


def run_rank(resolved: ResolvedConfig, run: Run, stop_requested: Callable[[], bool]) -> dict[str, Any]:
    """Train until the run ends or `stop_requested()` on any rank. Return the last line of metrics."""
    with rank_setup(run, resolved.config.parallel) as (world, heartbeat), contextlib.ExitStack() as stack:
        if resolved.plateau is not None:
            world.on_rank0(partial(_go_back, run, resolved.plateau))
        latest = _latest_valid_checkpoint(run, world)
        if latest:
            resolved.check_resumes(latest)
        world.on_rank0(run.archive_errors)
        stack.enter_context(_errors_recorded(run, world))

        finished = latest is not None and latest.step == resolved.steps
        if not finished:
            resolved = _fit_to_hardware(resolved, world, latest)
            world.on_rank0(lambda: _prepare_folder(run, resolved, latest))
            world.on_rank0(lambda: tracking.note_slurm_job(run, "train"))
        if world.is_main and resolved.config.tracking.enabled:
            stack.enter_context(tracking.mirroring(run))
        if finished:
            world.on_rank0(lambda: say(f"{run.path} has already finished its {resolved.steps} steps."))
        else:
            world.on_rank0(lambda: run.log(_introduction(resolved, world, latest)))
            engine = stack.enter_context(contextlib.closing(_start_engine(resolved, world, latest)))
            loop = Loop(resolved, run, engine, latest or resolved.fork)
            world.on_rank0(lambda: run.log(f"Fast paths: {describe(loop.fast)}"))
            world.on_rank0(lambda: loop.meter.explain_missing_mfu(run.log))
            heartbeat()
            # Over long rows, relative attention's many tiles would each leave a hole in the heap.
            many_tiles = resolved.spec.config.positions == "relative" and resolved.data.seq_len > 2048
            tune_allocator(frugal=resolved.config.parallel.recompute or many_tiles)
            loop.run(stop_requested, heartbeat)
        return world.on_rank0(lambda: _last_line(run))


def _go_back(run: Run, plateau: int) -> None:
    kept = keep_shorter_run(run, plateau)
    point = f"step {plateau}" if plateau else "its parent"
    run.log(f"The budget has grown, so the run goes on from {point}, before the rate decayed.")
    run.log(f"The shorter run and its scores are now in {kept.path}")


def _last_line(run: Run) -> dict[str, Any]:
    if line := next(run.metrics_backwards(), None):
        return line
    raise UserError(f"The run has finished, but {run.metrics_file} is empty or missing. Restore it.")


def _latest_valid_checkpoint(run: Run, world: World) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums. Newer, damaged ones are renamed, never deleted."""
    paths = world.on_rank0(lambda: checkpoint_paths(run))
    damage = []
    for path in reversed(paths):
        try:
            checkpoint = _verified(world.on_rank0(lambda path=path: Checkpoint.open(path)), world)  # type: ignore[misc]
        except DamagedCheckpoint as error:
            damage.append((path, error))
            continue
        if world.is_main:
            for path, reason in damage:
                run.log(f"warning: {reason} Going back to step {checkpoint.step}.")
                run.set_aside(path)
        return checkpoint
    if damage:
        world.fail(
            UserError(
                f"{damage[0][1]} No earlier checkpoint is sound. Restore one, or train in another folder."
            )
        )
    return None


def _verified(checkpoint: Checkpoint, world: World) -> Checkpoint:
    """The ranks divide the files among them. A finished model may have been cleared of its optimizer's."""
    spared = checkpoint.cleared if checkpoint.record.finished else ()
    names = [name for name in checkpoint.record.files if name not in spared]
    world.on_each_rank(lambda: checkpoint.verify(names[world.rank :: world.size]))
    return checkpoint


def _fit_to_hardware(resolved: ResolvedConfig, world: World, latest: Checkpoint | None) -> ResolvedConfig:
    """Settle `precision: auto` and an unset micro-batch, now that the device is known."""

    def with_train(**changes: Any) -> ResolvedConfig:
        train = resolved.config.train.model_copy(update=changes)
        return replace(resolved, config=resolved.config.model_copy(update={"train": train}))

    bf16 = world.dtype(resolved.config.train.precision) == torch.bfloat16
    resolved = with_train(precision="bf16" if bf16 else "fp32")
    if resolved.config.train.micro_batch:
        return resolved
    gpu, memory = world.device.type == "cuda", world.memory()
    footprint = resolved.config.footprint(resolved.spec, resolved.data.seq_len, world.size, gpu)
    # The micro-batch decides dropout's draws, so a resumed run keeps its own for as long as that fits.
    before = _micro_batch_of(latest) if latest else None
    if before and footprint.fits(min(before, footprint.share), memory):
        return with_train(micro_batch=before)
    return with_train(micro_batch=footprint.largest_micro_batch(memory))


def _micro_batch_of(checkpoint: Checkpoint) -> int | None:
    return checkpoint.record.config.train.micro_batch


def _prepare_folder(run: Run, resolved: ResolvedConfig, latest: Checkpoint | None) -> None:
    settings = resolved.config.model_dump(mode="json")
    if latest and (before := latest.record.total_steps) != resolved.steps:
        run.log(
            f"warning: the budget was {before} steps and is now {resolved.steps}. Schedules stretch to fit."
        )
    rows, model = resolved.config.train.micro_batch, resolved.config.model
    if latest and (was := _micro_batch_of(latest)) != rows and (model.dropout or model.attention_dropout):
        run.log(f"warning: the micro-batch was {was} and is now {rows}, so dropout draws other masks.")
    if (
        not latest
        and run.exists()
        and forbidden_changes(run.record().values, resolved.config, MayChange.ON_RESUME)
    ):
        tracking.forget(run)  # the folder starts over as another run
    RunRecord.of(settings).write(run.config_file)
    remove_drafts(run)
    run.rewind_metrics(step := latest.step if latest else 0)
    if (lost := last_saved(run)) and lost.step > step:
        run.log(f"warning: the checkpoint of step {lost.step} is gone. Going back to step {step}.")
    run.move_results(step, run.results / REPLACED)
    if latest:
        note_saved(run, latest.path)
    else:
        resolved.data.tokenizer().save(run.path / "tokenizer")


def _start_engine(resolved: ResolvedConfig, world: World, latest: Checkpoint | None) -> Engine:
    config = resolved.config
    assert config.train.micro_batch is not None
    engine = Engine(
        resolved.spec,
        config.objective.terms(),
        world,
        parallel=config.parallel,
        optimizer=config.optimizer,
        global_batch=config.train.global_batch,
        micro_batch=config.train.micro_batch,
        dtype=world.dtype(config.train.precision),
        seed=config.train.seed,
        fast_paths=config.train.fast_paths,
    )
    if checkpoint := latest or (resolved.fork and _verified(resolved.fork, world)):
        load_checkpoint(engine, checkpoint, config.train.seed)
    else:
        start = resolved.start
        weights = initial_weights(resolved.spec, config.train.seed, start.weights() if start else None)
        load_weights(engine, with_unremarkable_rows(weights, resolved.spec, start.spec) if start else weights)
    return engine


def _introduction(resolved: ResolvedConfig, world: World, latest: Checkpoint | None) -> str:
    config, parallel = resolved.config, resolved.config.parallel
    lines = [
        f"{config.objective.name}, {count_parameters(resolved.spec):,} parameters, {resolved.steps:,} steps "
        f"of {config.train.global_batch} rows × {resolved.data.seq_len} tokens",
        f"{world.size} × {world.device.type} (tensor {parallel.tensor}, pipeline {parallel.pipeline}, data "
        f"{world.size // parallel.model_ranks}, ZeRO {parallel.zero}), {config.train.precision}, "
        f"micro-batch {config.train.micro_batch}",
    ]
    if origin := latest or resolved.fork:
        lines.append(f"{'Resuming' if latest else 'Forking'} from {origin.path}")
    elif resolved.start:
        lines.append(f"Starting from the weights of {resolved.start.name}")
    if resolved.keeps_earlier_preset:
        lines.append("A preset has changed since this model began, so it keeps the settings that it had.")
    if not latest and (caution := export_caution(resolved.spec, config.objective)):
        lines.append(f"note: {caution}")
    return "\n".join(lines)


@contextlib.contextmanager
def _errors_recorded(run: Run, world: World) -> Iterator[None]:
    """Write a failure into the run's logs/, where `ambilm status` looks for it."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        ours = isinstance(error, AmbilmError)
        if not getattr(error, "told", False):
            with contextlib.suppress(OSError):  # a full disk must not hide the error itself
                run.record_error(f"rank {world.rank}", str(error) if ours else traceback.format_exc())
        raise

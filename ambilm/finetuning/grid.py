"""The grid on one rank: run the trials that the folder lacks, then report on them all."""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any

from ambilm.evaluation.results import Scores
from ambilm.evaluation.storing import make_result, store_result
from ambilm.finetuning.config import Trial
from ambilm.finetuning.copies import cluster_name
from ambilm.finetuning.preflight import ResolvedFinetune
from ambilm.finetuning.progress import GridProgress
from ambilm.finetuning.reading.splits import DEV, TEST
from ambilm.finetuning.summary import summarise
from ambilm.finetuning.trainer import Trainer
from ambilm.io.progress import say
from ambilm.models.fast.paths import describe
from ambilm.processes.allocator import tune_allocator
from ambilm.processes.collector import objects_frozen
from ambilm.records.result import Result, ResultDict
from ambilm.runs.folder import Run
from ambilm.training.setup import rank_setup


def run_grid(resolved: ResolvedFinetune, stop_requested: Callable[[], bool]) -> ResultDict:
    config, folder, progress = resolved.config, resolved.folder, GridProgress(resolved)
    with rank_setup(Run(folder.path), config.parallel) as (world, heartbeat), objects_frozen():
        dtype, pretrained = world.dtype(config.precision), functools.cache(resolved.start.weights)
        world.on_rank0(lambda: folder.check(resolved.identity))
        finished = world.on_rank0(lambda: _finished_result(resolved))
        if finished:
            return _stored(finished, resolved, world.is_main)
        world.on_rank0(lambda: folder.begin(resolved.identity, resolved.was_cut_otherwise()))
        world.on_rank0(lambda: say(_introduction(resolved, len(progress.outcomes))))
        tune_allocator(frugal=config.parallel.recompute)

        while pending := world.on_rank0(progress.pending):
            trials = world.on_rank0(progress.trials)
            trials.sort(key=lambda trial: trial in pending)  # so that the titles count upwards
            engines = itertools.groupby(
                pending, lambda trial: (trial.batch, resolved.readings[trial.attention])
            )
            for (batch, reading), group in engines:
                trainer = Trainer(resolved, reading, pretrained(), batch, world, dtype)
                with contextlib.closing(trainer):
                    if world.is_main:
                        say(f"Fast paths: {describe(trainer.engine.fast)}")
                    for trial in group:
                        title = f"trial {trials.index(trial) + 1}/{len(trials)}"
                        candidate = trainer.train(trial, title, stop_requested, heartbeat)
                        training = {
                            "steps": candidate.step,
                            **(candidate.record.tally or {}),
                            "dtype": str(dtype).removeprefix("torch."),
                        }
                        predictions = trainer.predict(candidate, heartbeat)
                        outcome = world.on_rank0(
                            functools.partial(progress.finish, trial, training, predictions)
                        )
                        if world.is_main:
                            say(f"{title} {trial.name}: {_outcome_line(outcome)}")
                del trainer  # before the next one takes its memory
                gc.collect()

        result = world.on_rank0(lambda: _conclude(resolved, progress))
    return _stored(result, resolved, world.is_main)


def _stored(result: ResultDict, resolved: ResolvedFinetune, is_main: bool) -> ResultDict:
    if not is_main:
        return result
    return store_result(Result.from_dict(result), resolved.start).as_dict()


def _finished_result(resolved: ResolvedFinetune) -> ResultDict | None:
    """Take over the result of a grid that finished while its files were parsed otherwise."""
    config, folder = resolved.config, resolved.folder
    earlier = folder.finished_with_other_items(resolved.identity)
    if earlier is None:
        return None
    checkpoint = resolved.start.checkpoint
    result = dataclasses.replace(
        earlier,
        name=config.result_name(),
        model=resolved.start.name,
        step=checkpoint.step if checkpoint else None,
        settings=config.settings(),
        provenance=resolved.provenance,
        in_study=config.in_study,
        details={**earlier.details, "out": str(folder.path)},
    )
    return result.as_dict()


def _conclude(resolved: ResolvedFinetune, progress: GridProgress) -> ResultDict:
    config, folder, scored = resolved.config, resolved.folder, resolved.scored
    metrics, choices = summarise(config, progress.outcomes, scored, progress.predicted)
    reported = TEST if TEST in scored else DEV
    details = {
        "task": config.task,
        **choices,
        "reported": reported,
        "items": len(scored[reported].items),
        "dev_items": len(scored[DEV].items),
        "train_items": len(scored[DEV].train),
        "left_out": {name: len(each.split) - len(each.items) for name, each in scored.items()},
        "truncated": resolved.cuts(),
        "out": str(folder.path),
    }
    unit = cluster_name(scored[reported].clusters, folder.task.kind)
    scores = Scores(metrics, details, stderr_by=unit, kind="finetuned")
    result = make_result(resolved.start, config, resolved.provenance, scores).as_dict()
    folder.conclude(result, scored)
    return result


def _introduction(resolved: ResolvedFinetune, finished: int) -> str:
    config = resolved.config
    reading = resolved.readings[config.attention[0]]
    labels = reading.task.setup.labels
    sizes = ", ".join(f"{len(split.items):,} {name}" for name, split in reading.splits.items())
    classes = f" in {len(labels)} classes" if labels else ""
    if config.task == "tagging":
        classes = f" with {len(labels)} tags"
    axes = " × ".join(f"{len(getattr(config, axis))} {axis}" for axis in Trial._fields)
    done = f", {finished} of them already done" if finished else ""
    more = " and any at added rates" if config.most_added_rates else ""
    return f"{config.task}: {sizes} items{classes}. Trials: {len(config.trials())} ({axes}){more}{done}."


def _outcome_line(outcome: dict[str, Any]) -> str:
    name, value = next(iter(outcome["metrics"].items()))
    line = f"{name} {value:.4f}, training loss {outcome['losses'][-1]:.4f}"
    if outcome["skipped"]:
        line += f"\nwarning: it skipped {outcome['skipped']:,} steps whose gradient was not finite."
    return line

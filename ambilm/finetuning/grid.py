"""The grid on one rank: run the trials that the folder lacks, then report on them all."""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ambilm.evaluation.item_ids import content_ids
from ambilm.evaluation.results import Scores
from ambilm.evaluation.storing import make_result, store_result
from ambilm.finetuning.config import Trial
from ambilm.finetuning.preflight import ResolvedFinetune, split_name
from ambilm.finetuning.summary import summarise
from ambilm.finetuning.tasks.baselines import baseline
from ambilm.finetuning.trainer import Trainer
from ambilm.io.progress import say
from ambilm.models.fast.paths import describe
from ambilm.processes.allocator import tune_allocator
from ambilm.processes.collector import objects_frozen
from ambilm.records.result import BaselineName, Result, ResultDict
from ambilm.runs.folder import Run
from ambilm.stats.items import ItemScores
from ambilm.training.setup import rank_setup


def run_grid(resolved: ResolvedFinetune, stop_requested: Callable[[], bool]) -> ResultDict:
    config, folder, trials = resolved.config, resolved.folder, resolved.config.trials()
    with rank_setup(Run(folder.path), config.parallel) as (world, heartbeat), objects_frozen():
        dtype, pretrained = world.dtype(config.precision), functools.cache(resolved.start.weights)
        world.on_rank0(lambda: folder.check(resolved.identity, trials))
        finished = world.on_rank0(lambda: _finished_result(resolved))
        if finished:
            return _stored(finished, resolved, world.is_main)
        world.on_rank0(lambda: folder.begin(resolved.identity))
        world.on_rank0(lambda: say(_introduction(resolved, len(folder.outcomes()))))
        tune_allocator(frugal=config.parallel.recompute)

        while pending := world.on_rank0(lambda: folder.pending(trials)):
            for batch, group in itertools.groupby(pending, lambda trial: trial.batch):
                with contextlib.closing(Trainer(resolved, pretrained(), batch, world, dtype)) as trainer:
                    if world.is_main:
                        say(f"Fast paths: {describe(trainer.engine.fast)}")
                    for trial in group:
                        title = f"trial {trials.index(trial) + 1}/{len(trials)}"
                        candidate = trainer.train(trial, title, stop_requested, heartbeat)
                        outcome = trainer.score(trial, candidate, heartbeat)
                        if world.is_main:
                            say(f"{title} {trial.name}: {_outcome_line(outcome)}")
                del trainer  # before the next one takes its memory
                gc.collect()

        result = world.on_rank0(lambda: _conclude(resolved))
    return _stored(result, resolved, world.is_main)


def _stored(result: ResultDict, resolved: ResolvedFinetune, is_main: bool) -> ResultDict:
    if not is_main:
        return result
    return store_result(Result.from_dict(result), resolved.start).as_dict()


def _finished_result(resolved: ResolvedFinetune) -> ResultDict | None:
    """Take over the result of a grid that finished while its files were parsed otherwise."""
    config, folder = resolved.config, resolved.folder
    earlier = folder.finished_with_other_items(resolved.identity, config.trials())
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


def _conclude(resolved: ResolvedFinetune) -> ResultDict:
    config, folder = resolved.config, resolved.folder
    metrics, ranking = summarise(
        folder.outcomes(),
        config.trials(),
        folder.task,
        functools.partial(_item_scores, resolved),
        functools.partial(_baseline, resolved),
    )
    reported = resolved.test or resolved.dev[""]
    details = {
        "task": config.task,
        **ranking,
        "reported": "test" if resolved.test else "dev",
        "items": len(reported.items),
        "dev_items": len(resolved.dev[""].items),
        "train_items": len(resolved.train.items),
        "truncated": {name: split.cuts for name, split in resolved.splits.items()},
        "out": str(folder.path),
    }
    scores = Scores(metrics, details, stderr_by=reported.stderr_by, kind="finetuned")
    result = make_result(resolved.start, config, resolved.provenance, scores).as_dict()
    folder.conclude(result, [name for name in resolved.splits if name != "train"])
    return result


def _item_scores(
    resolved: ResolvedFinetune, trials: Sequence[Trial], metric: str, on_test: bool
) -> ItemScores:
    """From the trials' stored predictions, so that a finished folder gains them without any training."""
    split, name = _split_and_name(metric, on_test)
    folder, items, passages = resolved.folder, resolved.splits[split].items, resolved.splits[split].passages
    answers, declared = [item.answers for item in items], folder.task.metrics[name]
    by_trial = [declared.item_scores(folder.predicted(trial, split, len(items)), answers) for trial in trials]
    return ItemScores(
        np.concatenate([each.totals for each in by_trial]),
        np.ones(len(items)),
        content_ids(item.content for item in items),
        np.array(passages) if passages else None,
        pseudo=by_trial[0].pseudo,
    )


def _baseline(resolved: ResolvedFinetune, metric: str, on_test: bool) -> tuple[float, BaselineName] | None:
    split, name = _split_and_name(metric, on_test)
    scored = resolved.splits[split]
    return baseline(resolved.folder.task, name, resolved.train.items, scored.items, scored.rows)


def _split_and_name(metric: str, on_test: bool) -> tuple[str, str]:
    prefix, _, name = metric.rpartition("/")  # the prefix is that of a second dev file
    return "test" if on_test else split_name(prefix), name


def _introduction(resolved: ResolvedFinetune, finished: int) -> str:
    config, labels = resolved.config, resolved.task.setup.labels
    sizes = ", ".join(f"{len(split.items):,} {name}" for name, split in resolved.splits.items())
    classes = f" in {len(labels)} classes" if labels else ""
    if config.task == "tagging":
        classes = f" with {len(labels)} tags"
    axes = " × ".join(f"{len(getattr(config, axis))} {axis}" for axis in Trial._fields)
    done = f", {finished} of them already done" if finished else ""
    return f"{config.task}: {sizes} items{classes}. Trials: {len(config.trials())} ({axes}){done}."


def _outcome_line(outcome: dict[str, Any]) -> str:
    name, value = next(iter(outcome["metrics"].items()))
    line = f"{name} {value:.4f}, training loss {outcome['losses'][-1]:.4f}"
    if outcome["skipped"]:
        line += f"\nwarning: it skipped {outcome['skipped']:,} steps whose gradient was not finite."
    return line

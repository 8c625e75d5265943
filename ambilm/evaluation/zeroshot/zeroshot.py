"""Zero-shot and few-shot benchmarks, from local files or through lm-eval."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ambilm.distributed.launch import launch
from ambilm.errors import UserError
from ambilm.evaluation.config import ZeroshotConfig
from ambilm.evaluation.results import Metrics, Result, conclude, open_for, ratio, swept
from ambilm.evaluation.zeroshot.benchmarks import Question, read_questions
from ambilm.evaluation.zeroshot.prompt_scorer import PromptScorer
from ambilm.inference.methods import resolve_kind
from ambilm.inference.model import AnyModel, LanguageModel, current_world, loaded

_Outcome = tuple[LanguageModel, list[Metrics], list[str], int]


def zeroshot(model: str | Path | LanguageModel, config: ZeroshotConfig, *, nproc: int = 1) -> Result:
    """Choose the likeliest option. The result's `kind` says what "likely" means for this model."""
    if nproc != 1:
        return launch(partial(zeroshot, model, config), nproc)
    source = open_for(model, config)
    model, metrics, tasks, items = (
        _local(source, config.data, config) if config.data else _harness(source, config)
    )
    kind = resolve_kind(model.abilities, config.kind)
    return conclude(model, config, kind, swept(config.r_bidir, metrics), tasks=tasks, items=items)


def _local(source: AnyModel, data: str, config: ZeroshotConfig) -> _Outcome:
    name, questions = read_questions(data)
    solved = read_questions(config.shots_from)[1] if config.shots_from else questions
    questions = questions[: config.limit]
    preambles = [_preamble(index, question, solved, config) for index, question in enumerate(questions)]
    pairs = [
        (preamble + context, f" {continuation}")
        for preamble, question in zip(preambles, questions, strict=True)
        for context, continuation in question.options
    ]
    model = loaded(source, config.precision)
    metrics = []
    for r_bidir in config.r_bidir or [None]:
        scores = iter(PromptScorer(model, config, r_bidir).score(pairs))
        plain, normalised = [], []
        for question in questions:
            losses = np.array([next(scores).loss for _ in question.options])
            lengths = [max(len(continuation), 1) for _, continuation in question.options]
            plain.append(losses.argmin() in question.right)
            normalised.append((losses / lengths).argmin() in question.right)
        metrics.append(ratio("acc", plain) | ratio("acc_norm", normalised))
    return model, metrics, [name], len(questions)


def _preamble(index: int, question: Question, solved: Sequence[Question], config: ZeroshotConfig) -> str:
    """Solved examples, drawn for each question by itself."""
    if not config.shots:
        return ""
    shots: list[str] = []
    order = np.random.default_rng([config.seed, index]).permutation(len(solved))
    for other in map(solved.__getitem__, order):
        if not other.gives_away(question):
            shots.append(f"{other.solved()}\n\n")
        if len(shots) == config.shots:
            break
    if len(shots) < config.shots:
        raise UserError(
            f"--shots is {config.shots}, but there are only {len(shots)} other questions to show."
        )
    return "".join(shots)


def _harness(source: AnyModel, config: ZeroshotConfig) -> _Outcome:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(
            "These tasks need lm-eval: pip install 'ambilm[zeroshot]'. Or give --data a local file."
        )
    from ambilm.evaluation.zeroshot.harness import Tasks, load_tasks, outermost, run_tasks

    tasks: Tasks = {}
    current_world().on_each_rank(lambda: tasks.update(load_tasks(config)))  # one download may fail alone
    model = loaded(source, config.precision)
    metrics, items = [], 0
    for r_bidir in config.r_bidir or [None]:
        by_task, items = run_tasks(tasks, PromptScorer(model, config, r_bidir), config)
        metrics.append(_summary(by_task, outermost(tasks)))
    return model, metrics, list(tasks["tasks"]), items


def _summary(by_task: Mapping[str, Metrics], tasks: Sequence[str]) -> Metrics:
    """A lone task's metrics as they are. Those of several, after the mean accuracy of `tasks`, if any."""
    if len(by_task) == 1:
        return next(iter(by_task.values()))
    mean: Metrics = {}
    measured = [by_task.get(task, {}) for task in tasks]
    names = ["acc" if "acc" in metrics else "em" for metrics in measured]  # ReCoRD's accuracy is `em`
    for suffix in ("", "_stderr"):
        values = [metrics.get(name + suffix, math.nan) for metrics, name in zip(measured, names, strict=True)]
        if not math.isnan(total := math.hypot(*values) if suffix else sum(values)):
            mean[f"acc{suffix}"] = total / len(tasks)
    return mean | {
        f"{task}/{name}": value for task, metrics in by_task.items() for name, value in metrics.items()
    }

"""lm-eval's tasks, answered by an ambilm model. Only this module needs the `zeroshot` extra."""

import contextlib
import functools
import math
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from lm_eval.api.metrics import perplexity, weighted_perplexity
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from ambilm.errors import UserError, suggest
from ambilm.evaluation.benchmarks.baselines import baseline_of_task, unigram_values
from ambilm.evaluation.benchmarks.examples import keep_copies_out_of_examples
from ambilm.evaluation.benchmarks.means import mean_accuracies
from ambilm.evaluation.benchmarks.samples import item_scores_of
from ambilm.evaluation.benchmarks.squad_shim import squad_metrics_importable
from ambilm.evaluation.benchmarks.task_names import is_task_file
from ambilm.evaluation.results import Metric, Scores, with_baseline
from ambilm.evaluation.unigram import Unigram
from ambilm.inference.batching import map_across_ranks, require_same_prompts
from ambilm.inference.config import GenerationConfig
from ambilm.inference.prompts import PromptScorer
from ambilm.io.progress import Progress, say
from ambilm.records.result import BaselineName
from ambilm.stats.items import ItemScores, mean_of_tasks

Tasks = dict[str, dict[str, Any]]
"""lm-eval's `tasks`, `groups` and `group_map` (each group's members), each by name."""

DEFAULT_TASKS = ("record", "hellaswag", "piqa", "winogrande", "storycloze_2016", "openbookqa")
_BY_REQUEST_ONLY = "storycloze_2016"  # its publishers ask for a form, so the hub may refuse it
_RESAMPLES = 1000
_TOKENS_TO_WRITE = 256  # lm-eval's own default


class Adapter(LM):  # type: ignore[misc]
    """An ambilm model behind lm-eval's interface.

    Every rank runs all of lm-eval as if it were alone, and the ranks divide each list of requests here.
    """

    def __init__(self, scorer: PromptScorer) -> None:
        super().__init__()
        self._scorer = scorer

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        questions = [(request.task_name, request.doc_id) for request in requests]
        scores = self._scorer.score([request.args for request in requests], questions=questions, greedy=True)
        return [(-score.loss, bool(score.greedy)) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [-each.loss for each in self._scorer.score([("", request.args[0]) for request in requests])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        world, prompts = self._scorer.model.world, [request.args for request in requests]
        require_same_prompts(world, prompts)

        def work(mine: Sequence[Any]) -> list[tuple[str, bool]]:
            answers = []
            with Progress("generate", len(mine), quiet=not world.is_main) as progress:
                for context, options in mine:
                    answers.append(self._write(context, options))
                    progress.advance()
            return answers

        answers = map_across_ranks(world, prompts, work)
        self._scorer.exposure.truncated += sum(was_cut for _, was_cut in answers)
        return [text for text, _ in answers]

    def _write(self, context: str, options: Mapping[str, Any]) -> tuple[str, bool]:
        """Return the model's answer, and whether the window cut either that or the prompt."""
        model, window = self._scorer.model, self._scorer.window
        allowed = options.get("max_gen_toks", options.get("max_new_tokens", _TOKENS_TO_WRITE))
        count = min(allowed, window // 2)
        settings = {"max_tokens": count, "beams": options.get("num_beams", 1)}
        if options.get("do_sample"):
            sampling = {key: options[key] for key in ("temperature", "top_k", "top_p") if key in options}
            settings |= {"temperature": 1.0} | sampling
        prompt = model.encode(context)
        tokens = prompt[count - window :]
        config = GenerationConfig.parse(settings, "the task's generation_kwargs")
        [written] = model.complete([model.prompt(tokens, self._scorer.r_bidir)], config)
        text = whole = model.decode_after(tokens, written)
        until = options.get("until") or []
        for stop in filter(None, [until] if isinstance(until, str) else until):
            text = text.partition(stop)[0]
        ran_out = count < allowed and len(written) == count and text == whole
        return text, ran_out or len(tokens) < len(prompt)


@squad_metrics_importable()
def load_tasks(chosen: Sequence[str], shots: int = 0, seed: int = 0) -> Tasks:
    """Fetch the data of the `chosen` tasks, or else of the default ones."""
    names = chosen or DEFAULT_TASKS
    named = [name for name in names if not is_task_file(name)]
    manager = TaskManager(include_defaults=bool(named))  # indexing lm-eval's own tasks takes seconds
    for name in names:
        if name in named and name not in manager.all_tasks:
            near = suggest(name, manager.all_tasks)
            fix = near if len(near) < 200 else "See `lm-eval ls tasks`."
            raise UserError(f"lm-eval has no task '{name}'. {fix}")
        if name not in named and not Path(name).is_file():
            raise UserError(f"There is no task file {name}.")
    loaded: Tasks = {"tasks": {}, "groups": {}, "group_map": {}}
    for name in names:
        try:
            with _inside_lm_eval(seed):
                found = manager.load([name])
        except Exception as error:  # whatever the hub's client, `datasets` or the task's own code raises
            problem = f"lm-eval could not load the task '{name}' ({type(error).__name__}: {error})"
            if chosen or name != _BY_REQUEST_ONLY:
                raise UserError(f"{problem}. Without a network, give --data the benchmark's file.") from None
            say(f"warning: {problem}, so it is left out. Score its CSV file with --data.")
            continue
        loaded = {part: held | found[part] for part, held in loaded.items()}
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task '{name}' runs generated code or reads more than text. Leave it out.")
        if "bypass" in task.aggregation():  # lm-eval would report its placeholder, 999
            raise UserError(f"The task '{name}' has the metric `bypass`, which scores nothing. Leave it out.")
        task.set_config(key="num_fewshot", value=shots)
        if shots:
            keep_copies_out_of_examples(name, task)
    return loaded


@contextlib.contextmanager
def _inside_lm_eval(seed: int) -> Iterator[None]:
    """Send what tasks print to standard error, and seed the global generators that some shuffle with."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def score_tasks(tasks: Tasks, scorer: PromptScorer, limit: int | None, seed: int) -> Scores:
    """A lone task's metrics keep their names. With several, each is `TASK/METRIC`, after their mean `acc`."""
    for task in tasks["tasks"].values():
        task.set_fewshot_seed(seed=seed)
    with _inside_lm_eval(seed):
        lm = Adapter(scorer)
        outcome = evaluate(lm, task_dict=tasks, limit=limit, bootstrap_iters=_RESAMPLES, log_samples=True)
    aggregates = [pair for task in tasks["tasks"].values() for pair in task.aggregation().items()]
    perplexities = {name for name, aggregate in aggregates if aggregate in (perplexity, weighted_perplexity)}
    names = (*tasks["tasks"], *tasks["groups"])
    unigram = functools.cache(lambda: Unigram.of(scorer.model))  # only a perplexity needs it
    with _inside_lm_eval(seed):  # a baseline runs the task's own code again
        measured = {name: _metrics_of(name, tasks, outcome, perplexities, unigram) for name in names}
    by_task = {name: found for name, found in measured.items() if found}
    if len(by_task) == 1:
        [metrics] = by_task.values()
    else:
        in_a_group = {member for group in tasks["group_map"].values() for member in group}
        outer = {name: by_task.get(name, {}) for name in names if name not in in_a_group}
        open_ended = [name for name, task in tasks["tasks"].items() if task.OUTPUT_TYPE != "multiple_choice"]
        metrics = mean_accuracies(outer, open_ended)
        metrics |= {f"{task}/{name}": each for task, found in by_task.items() for name, each in found.items()}
    items = sum(count["effective"] for count in outcome["n-samples"].values())
    return Scores(metrics, {"tasks": list(tasks["tasks"]), "items": items}, stderr_by="question")


def _metrics_of(
    task: str,
    tasks: Tasks,
    outcome: Mapping[str, Any],
    perplexities: set[str],
    unigram: Callable[[], Unigram],
) -> dict[str, Metric]:
    """A task's or group's finite metrics. lm-eval's keys are `METRIC,FILTER` and `METRIC_stderr,FILTER`."""
    numbers = {
        key: float(value)
        for key, value in outcome["results"].get(task, {}).items()
        if "," in key and not isinstance(value, str | None) and math.isfinite(value)
    }
    metrics = {}
    for key, value in numbers.items():
        name, _, filter_name = key.partition(",")
        if name.endswith("_stderr"):
            continue
        if (direction := outcome["higher_is_better"].get(task, {}).get(name)) is None:
            say(f"warning: the task '{task}' does not say whether a higher {name} is better.")
        label = re.sub(r"[^\w./-]", "_", name if filter_name == "none" else f"{filter_name}/{name}")
        stderr = numbers.get(f"{name}_stderr,{filter_name}")
        scores = _item_scores(task, key, tasks, outcome, unigram)
        metric = Metric(
            value, stderr, higher_is_better=direction, log_scale=name in perplexities, item_scores=scores
        )
        metrics[label] = with_baseline(metric, _baseline(task, key, tasks, outcome, unigram))
    return metrics


def _item_scores(
    task: str, key: str, tasks: Tasks, outcome: Mapping[str, Any], unigram: Callable[[], Unigram]
) -> ItemScores | None:
    """Of a task or a group. None unless they add up to lm-eval's own figure."""
    name, _, filter_name = key.partition(",")
    if (group := tasks["groups"].get(task)) is None:
        samples = [each for each in outcome["samples"][task] if each["filter"] == filter_name]
        own = tasks["tasks"][task]
        scores = item_scores_of(own, samples, name, unigram_values(own, samples, name, unigram))
    else:
        members, by_size = _members(group, key, outcome)
        parts = [part for member in members if (part := _item_scores(member, key, tasks, outcome, unigram))]
        weights = [len(part.counts) if by_size else 1 for part in parts]
        scores = mean_of_tasks(parts, weights) if len(parts) == len(members) else None
    return scores if scores and scores.adds_up_to(outcome["results"][task][key]) else None


def _baseline(
    task: str, key: str, tasks: Tasks, outcome: Mapping[str, Any], unigram: Callable[[], Unigram]
) -> tuple[float, BaselineName] | None:
    """Of a task, or of a group whose members all have one."""
    name, _, filter_name = key.partition(",")
    if (group := tasks["groups"].get(task)) is None:
        samples = [each for each in outcome["samples"][task] if each["filter"] == filter_name]
        return baseline_of_task(tasks["tasks"][task], samples, name, unigram)
    members, by_size = _members(group, key, outcome)
    parts = [part for member in members if (part := _baseline(member, key, tasks, outcome, unigram))]
    if not parts or len(parts) < len(members):
        return None
    weights = [outcome["n-samples"][member]["effective"] if by_size else 1 for member in members]
    return fmean([value for value, _ in parts], weights), parts[0][1]


def _members(group: Any, key: str, outcome: Mapping[str, Any]) -> tuple[list[str], bool]:
    """The tasks that a group's metric is the mean of, and whether it weights them by their size."""
    name = key.partition(",")[0]
    members = [each.task_name for each in group.get_all_tasks() if key in outcome["results"][each.task_name]]
    return members, any(each.weight_by_size for each in group.aggregate_metric_list if each.metric == name)

"""lm-eval's tasks, answered by an ambilm model. Only this module needs the `zeroshot` extra."""

import contextlib
import importlib
import math
import random
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from ambilm.errors import AmbilmError, UserError, suggest
from ambilm.evaluation import squad
from ambilm.evaluation.config import DEFAULT_TASKS, ZeroshotConfig
from ambilm.evaluation.results import Metrics
from ambilm.evaluation.zeroshot.prompt_scorer import PromptScorer
from ambilm.inference.batching import map_across_ranks
from ambilm.inference.config import GenerationConfig
from ambilm.io.progress import Progress, say

Tasks = dict[str, dict[str, Any]]
"""lm-eval's `tasks`, `groups` and `group_map` (each group's members), each by name."""

_BY_REQUEST_ONLY = "storycloze_2016"  # Its publishers ask for a form, so the hub may refuse it.
_BOOTSTRAP_DRAWS = 1000
_TOKENS_TO_WRITE = 256  # lm-eval's own default


class Adapter(LM):  # type: ignore[misc]
    """lm-eval sees one process. Every rank runs it, and the ranks divide each list of requests."""

    def __init__(self, scorer: PromptScorer) -> None:
        super().__init__()
        self._scorer = scorer

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        scores = self._scorer.score(self._agreed(requests), greedy=True)
        return [(-score.loss, bool(score.greedy)) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [-each.loss for each in self._scorer.score([("", text) for (text,) in self._agreed(requests)])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        world = self._scorer.model.world

        def work(mine: Sequence[Any]) -> list[str]:
            texts = []
            with Progress("generate", len(mine), quiet=not world.is_main) as progress:
                for context, options in mine:
                    texts.append(self._write(context, options))
                    progress.advance()
            return texts

        return map_across_ranks(world, self._agreed(requests), work)

    def _agreed(self, requests: Sequence[Any]) -> list[Any]:
        """Their arguments. Were those to differ by rank, one rank's scores would meet another's answers."""
        arguments, checksum = [request.args for request in requests], 0
        for each in arguments:
            checksum = zlib.crc32(ascii(each).encode(), checksum)
        if len(set(self._scorer.model.world.gather(checksum))) > 1:
            raise AmbilmError("The ranks made different prompts of these tasks. Evaluate on one process.")
        return arguments

    def _write(self, context: str, options: Mapping[str, Any]) -> str:
        model, window = self._scorer.model, self._scorer.window
        count = min(options.get("max_gen_toks", options.get("max_new_tokens", _TOKENS_TO_WRITE)), window // 2)
        settings = {"max_tokens": count, "beams": options.get("num_beams", 1)}
        if options.get("do_sample"):
            settings |= {"temperature": 1.0} | {
                k: options[k] for k in ("temperature", "top_k", "top_p") if k in options
            }
        tokens = model.tokenizer.encode(context)[count - window :]
        config = GenerationConfig.parse(settings, "the task's generation_kwargs")
        text = model.decode_after(
            tokens, model.complete([model.prompt(tokens, self._scorer.r_bidir)], config)[0]
        )
        until = options.get("until") or []
        for stop in filter(None, [until] if isinstance(until, str) else until):
            text = text.partition(stop)[0]
        return text


def load_tasks(config: ZeroshotConfig) -> Tasks:
    """Fetch the tasks' data. Indexing lm-eval's own tasks takes seconds, so YAML files go without."""
    _restore_squad_metrics()
    names = config.tasks or DEFAULT_TASKS
    named = [name for name in names if not name.endswith((".yaml", ".yml"))]
    manager = TaskManager(include_defaults=bool(named))
    for name in names:
        if name in named and name not in manager.all_tasks:
            near = suggest(name, manager.all_tasks)
            raise UserError(
                f"lm-eval has no task '{name}'. {near if len(near) < 200 else 'See `lm-eval ls tasks`.'}"
            )
        if name not in named and not Path(name).is_file():
            raise UserError(f"There is no task file {name}.")
    loaded: Tasks = {"tasks": {}, "groups": {}, "group_map": {}}
    for name in names:
        try:
            with _inside_lm_eval(config.seed):
                found = manager.load([name])
        except Exception as error:  # whatever the hub's client, `datasets` or the task's own code raises
            problem = f"lm-eval could not load the task '{name}' ({type(error).__name__}: {error})"
            if config.tasks or name != _BY_REQUEST_ONLY:
                raise UserError(f"{problem}. Without a network, give --data the benchmark's file.") from None
            say(f"warning: {problem}, so it is left out. Score its CSV file with --data.")
            continue
        loaded = {part: held | found[part] for part, held in loaded.items()}
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task '{name}' runs generated code or reads more than text. Leave it out.")
        task.set_config(key="num_fewshot", value=config.shots)
    return loaded


def outermost(tasks: Tasks) -> list[str]:
    """The tasks and groups that are in no group."""
    members = {member for group in tasks["group_map"].values() for member in group}
    return [name for name in (*tasks["tasks"], *tasks["groups"]) if name not in members]


@contextlib.contextmanager
def _inside_lm_eval(seed: int) -> Iterator[None]:
    """Some tasks print, and some shuffle their options with the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _restore_squad_metrics() -> None:
    """lm-eval's ReCoRD, CoQA and XQuAD import a module that recent releases of transformers have dropped."""
    package = "transformers.data.metrics"
    try:
        importlib.import_module(f"{package}.squad_metrics")
    except ModuleNotFoundError:
        sys.modules[package], sys.modules[f"{package}.squad_metrics"] = ModuleType(package), squad
        vars(sys.modules[package])["squad_metrics"] = squad


def run_tasks(tasks: Tasks, scorer: PromptScorer, config: ZeroshotConfig) -> tuple[dict[str, Metrics], int]:
    """The metrics of each task and group, and the count of items."""
    for task in tasks["tasks"].values():
        task.set_fewshot_seed(seed=config.seed)
    with _inside_lm_eval(config.seed):
        outcome = evaluate(
            lm=Adapter(scorer),
            task_dict=tasks,
            limit=config.limit,
            bootstrap_iters=_BOOTSTRAP_DRAWS,
            log_samples=False,
        )
    metrics: dict[str, Metrics] = {}
    for name in (*tasks["tasks"], *tasks["groups"]):
        for key, value in outcome["results"].get(name, {}).items():
            metric, comma, chain = key.partition(",")  # as in `acc_stderr,none`, where `none` names a filter
            if comma and not isinstance(value, str | None) and math.isfinite(value):
                label = metric if chain == "none" else f"{chain}/{metric}"
                metrics.setdefault(name, {})[re.sub(r"[^\w./-]", "_", label)] = float(value)
    return metrics, sum(count["effective"] for count in outcome["n-samples"].values())

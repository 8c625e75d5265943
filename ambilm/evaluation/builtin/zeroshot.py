"""Zero-shot and few-shot benchmarks, from local files or through lm-eval."""

from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ambilm.errors import UserError
from ambilm.evaluation.base import EVALUATIONS, TestItem, without_repeats
from ambilm.evaluation.benchmarks.means import mean_accuracies
from ambilm.evaluation.benchmarks.task_names import check_task_names, is_task_file, lm_eval_is_installed
from ambilm.evaluation.item_ids import content_ids
from ambilm.evaluation.likelihood import LikelihoodEvaluation, mixed_kinds
from ambilm.evaluation.results import (
    Metric,
    Scores,
    identified,
    perplexity_of,
    with_baseline,
    with_baseline_items,
)
from ambilm.evaluation.run import evaluate
from ambilm.evaluation.unigram import Unigram
from ambilm.inference.prompts import PromptScorer
from ambilm.records.location import Location
from ambilm.records.result import ResultDict

if TYPE_CHECKING:
    from ambilm.evaluation.benchmarks.harness import Tasks
    from ambilm.evaluation.benchmarks.questions import Question
    from ambilm.inference.model import LanguageModel
    from ambilm.runs.stored_model import StoredModel

_LocalFile = tuple[str, list["Question"]]
"""The name of its layout, and its questions with any solved examples already in their contexts."""


@EVALUATIONS.register("zeroshot")
class ZeroshotConfig(LikelihoodEvaluation):
    """Zero-shot and few-shot accuracy."""

    input_files = ("data", "shots_from")
    needs_control = True  # always choosing the shortest option, or always "yes", can beat chance

    data: str | None = None
    """A local file of questions, its folder, or BLiMP's archive, instead of lm-eval's tasks."""
    tasks: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], AfterValidator(without_repeats)] = ()
    """lm-eval's tasks, by name or as YAML files. Unset, ReCoRD, HellaSwag, PIQA, WinoGrande, StoryCloze and
    OpenBookQA."""
    shots: NonNegativeInt = 0
    """Solved examples before each question."""
    shots_from: str | None = None
    """For `data`: the file that the solved examples come from. Unset, the other rows of `data`."""
    limit: PositiveInt | None = None
    """Use only the first so many questions of each task."""
    encoding: str | None = None
    """The encoding of `data` and `shots_from`, such as cp1252. Unset, Unicode."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data and self.tasks:
            raise ValueError("give either --data or --tasks. The layout of a local file is recognised.")
        if self.shots_from and not (self.data and self.shots):
            raise ValueError("--shots-from needs --data and --shots.")
        if self.encoding and not self.data:
            raise ValueError("--encoding needs --data.")
        return self

    def read(self) -> _LocalFile | None:
        """lm-eval imports torch and downloads its tasks, so those are left to `read_for`."""
        from ambilm.evaluation.benchmarks.files import read_questions

        if not self.data:
            check_task_names(self.tasks)
            return None
        layout, questions = read_questions(self.data, self.encoding)
        solved = read_questions(self.shots_from, self.encoding)[1] if self.shots_from else questions
        if self.shots and any(each.task for each in (questions[0], solved[0])):
            raise UserError("BLiMP's sentences are scored with nothing before them. Leave out --shots.")
        questions = [each for task in _by_task(questions).values() for each in task[: self.limit]]
        if self.shots:
            questions = [
                question.after_examples(solved, self.shots, np.random.default_rng([self.seed, index]))
                for index, question in enumerate(questions)
            ]
        return layout, questions

    def test_items(self) -> list[TestItem] | None:
        """Without any solved examples. lm-eval's questions are known only as it runs."""
        local = self.model_copy(update={"shots": 0, "shots_from": None}).read()
        return local and [TestItem(each.place, each.wordings, [each.content]) for each in local[1]]

    def read_for(self, model: "StoredModel") -> "_LocalFile | Tasks":
        if self.data and (local := self.read()):
            return local
        from ambilm.inference.model import current_world

        tasks: Tasks = {}
        # If the download fails on one rank alone, all of them must stop.
        current_world().on_each_rank(lambda: tasks.update(self.load_tasks()))
        return tasks

    def load_tasks(self) -> "Tasks":
        if refusal := self.missing_package():
            raise UserError(refusal)
        from ambilm.evaluation.benchmarks.harness import load_tasks

        names = [str(Path(name).expanduser()) if is_task_file(name) else name for name in self.tasks]
        return load_tasks(names, self.shots, self.seed)

    def missing_package(self) -> str | None:
        if self.data or lm_eval_is_installed():
            return None
        return "These tasks need lm-eval: pip install 'ambilm[zeroshot]'. Or give --data a local file."

    def input_locations(self) -> dict[str, str]:
        files = {f"tasks[{index}]": name for index, name in enumerate(self.tasks) if is_task_file(name)}
        return super().input_locations() | files

    def files_read(self, key: str, location: str) -> list[str]:
        from ambilm.evaluation.benchmarks.files import benchmark_files

        return benchmark_files(location, self.encoding) if key in self.input_files else [location]

    def question_layout(self) -> str | None:
        from ambilm.evaluation.benchmarks.files import layout_of

        if self.data and Location(self.data).is_local:
            with suppress(UserError):  # a report needs no data
                return layout_of(self.data)
        return None

    def uses_hub(self) -> bool:
        return not self.data or super().uses_hub()

    def score(self, model: "LanguageModel", inputs: "_LocalFile | Tasks") -> Scores:
        if isinstance(inputs, dict):
            from ambilm.evaluation.benchmarks.harness import score_tasks

            scorer = self.scorer(model)
            types = {task.OUTPUT_TYPE for task in inputs["tasks"].values()}
            is_mixed = "loglikelihood_rolling" in types and types & {"loglikelihood", "multiple_choice"}
            if is_mixed and scorer.sentence_kind != scorer.kind:  # known before any time is spent
                raise mixed_kinds(scorer)
            return score_tasks(inputs, PromptScorer(scorer), self.limit, self.seed)
        layout, questions = inputs
        if layout == "blimp":
            return self._minimal_pairs(model, questions)
        pairs = [(each.heading + context, f" {rest}") for each in questions for context, rest in each.options]
        if layout in ("lambada", "last_word"):
            metrics = self._last_words(model, pairs)
        else:
            metrics = self._choices(questions, self.log_likelihoods(model, pairs, _owners(questions)))
        metrics = _identified(metrics, questions)
        return Scores(metrics, {"tasks": [layout], "items": len(questions)}, stderr_by="question")

    def _minimal_pairs(self, model: "LanguageModel", questions: list["Question"]) -> Scores:
        """Each of BLiMP's paradigms is a task, and several are reported as lm-eval's are."""
        pairs = [pair for each in questions for pair in each.options]
        found = iter(self.log_likelihoods(model, pairs, _owners(questions)))
        tasks = {}
        for name, own in _by_task(questions).items():  # `read` has put each task's questions together
            accuracy = self._choices(own, list(islice(found, 2 * len(own))))["acc"]
            tasks[name] = _identified({"acc": accuracy}, own)
        if len(tasks) == 1:
            [metrics] = tasks.values()
        else:
            metrics = mean_accuracies(tasks) | {f"{name}/acc": own["acc"] for name, own in tasks.items()}
        return Scores(metrics, {"tasks": list(tasks), "items": len(questions)}, stderr_by="question")

    def _choices(self, questions: list["Question"], of_options: list[float]) -> dict[str, Metric]:
        """The accuracies, from the log-likelihoods of all the questions' options in turn."""
        found = iter(of_options)
        hits: dict[str, list[bool]] = {"acc": [], "acc_norm": []}
        for question in questions:
            likelihoods = np.array([next(found) for _ in question.options])
            characters = [max(len(continuation), 1) for _, continuation in question.options]
            hits["acc"].append(likelihoods.argmax() in question.right)
            hits["acc_norm"].append((likelihoods / characters).argmax() in question.right)
        chances = [len(question.right) / len(question.options) for question in questions]
        metrics = {}
        for name, values in hits.items():
            accuracy = Metric.mean(values, higher_is_better=True, baseline=fmean(chances))
            metrics[name] = with_baseline_items(accuracy, chances) if len(set(chances)) > 1 else accuracy
        return metrics

    def _last_words(self, model: "LanguageModel", pairs: list[tuple[str, str]]) -> dict[str, Metric]:
        """As lm-eval scores LAMBADA: whether each token is the first choice, and the perplexity of a word."""
        scores = PromptScorer(self.scorer(model)).score(pairs, greedy=True)
        loss = Metric.mean([each.loss for each in scores], higher_is_better=False)
        unigram = Unigram.of(model)
        unigram_losses = [unigram.continuation_loss(*pair) for pair in pairs]
        loss = with_baseline_items(with_baseline(loss, (fmean(unigram_losses), unigram.name)), unigram_losses)
        return {
            "acc": Metric.mean([bool(each.greedy) for each in scores], higher_is_better=True),
            "perplexity": perplexity_of(loss),
        }


def _owners(questions: list["Question"]) -> list[int]:
    """Return the number of its question for each option in turn."""
    return [number for number, question in enumerate(questions) for _ in question.options]


def _identified(metrics: dict[str, Metric], questions: list["Question"]) -> dict[str, Metric]:
    """Return the metrics with the identity and the cluster of each question."""
    from ambilm.evaluation.benchmarks.questions import question_clusters

    ids = content_ids(each.content for each in questions)
    clusters = question_clusters(
        ids, [each.passage for each in questions], (each.plain for each in questions)
    )
    return {name: identified(metric, ids, clusters) for name, metric in metrics.items()}


def _by_task(questions: list["Question"]) -> dict[str, list["Question"]]:
    """In order of their names, so that an archive and its unpacked folder give one result."""
    ordered = sorted(questions, key=lambda each: each.task)
    return {name: list(own) for name, own in groupby(ordered, lambda each: each.task)}


def zeroshot(model: "str | Path | LanguageModel", config: ZeroshotConfig, *, nproc: int = 1) -> ResultDict:
    """Choose the likeliest option. The result's `kind` says what "likely" means for this model."""
    return evaluate(model, config, nproc=nproc)

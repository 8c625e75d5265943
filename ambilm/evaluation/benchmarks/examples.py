"""Which of an lm-eval task's rows are one question, and keeping a question out of its own solved examples.

lm-eval compares whole rows, ids included, and only within one split. So it may show a question's copy, with
the answer, before that question. This module relies on a task's `sampler` and `fewshot_context`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ambilm.errors import UserError
from ambilm.pipelines.corpus.copies import plain_text

Row = Mapping[str, Any]


def question_in(task: Any, row: Row) -> list[str]:
    """Return what a row shares with its copies: its prompt, and its options in any order or its target."""
    if task.config.doc_to_choice is None:
        return [plain_text(str(task.doc_to_text(row))), plain_text(str(task.doc_to_target(row)))]
    options = sorted(plain_text(str(each)) for each in task.doc_to_choice(row))
    # Where the options are contexts, as in WinoGrande, lm-eval's "target" is the text that they share.
    text = task.doc_to_target(row) if task.multiple_input else task.doc_to_text(row)
    return [plain_text(str(text)), *options]


def keep_copies_out_of_examples(name: str, task: Any) -> None:
    """Make the task show no copy of a question among that question's examples."""
    if not hasattr(task, "sampler"):
        return
    sampler, make_context = _Sampler(name, task), task.fewshot_context

    def fewshot_context(doc: Row, *arguments: Any, **keywords: Any) -> Any:
        sampler.asked = question_in(task, doc)
        return make_context(doc, *arguments, **keywords)

    task.sampler, task.fewshot_context = sampler, fewshot_context


class _Sampler:
    """A task's own sampler, in whose choice any copy of the question that is `asked` gives way to another."""

    def __init__(self, name: str, task: Any) -> None:
        self._name, self._task, self._own = name, task, task.sampler
        self.asked: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def sample(self, n: int, **keywords: Any) -> Sequence[Row]:
        examples = [row for row in self._own.sample(n=n, **keywords) if not self._is_asked(row)]
        if len(examples) < n:
            others = [row for row in self._own.fewshot_docs() if row not in examples]
            self._own.rnd.shuffle(others)
            for row in others:
                if len(examples) < n and not self._is_asked(row):
                    examples.append(row)
        if len(examples) < n:
            raise UserError(f"--shots is {n}, but '{self._name}' has only {len(examples)} others to show.")
        return examples

    def _is_asked(self, row: Row) -> bool:
        try:
            return question_in(self._task, row) == self.asked
        except Exception:  # a task may write its own examples, with other fields than its questions have
            return False

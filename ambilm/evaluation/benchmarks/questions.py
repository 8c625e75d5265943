"""A benchmark's question as prompts, and the checks that every layout's rows go through."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ambilm.errors import UserError
from ambilm.evaluation.item_ids import content_ids, copy_clusters
from ambilm.pipelines.corpus.copies import plain_text
from ambilm.pipelines.readers.rows import Record
from ambilm.stats.items import Array

_ADDED_WORDS = re.compile(r"^(Question:|Answer:|[QA]:|[A-Z]\. )", re.MULTILINE)


@dataclass(frozen=True)
class Question:
    options: Sequence[tuple[str, str]]
    """Each option's context and continuation, joined by a space if it is not BLiMP's. A lone one
    is a word to predict."""
    right: Sequence[int]
    """The indices of the options that count as right."""
    heading: str = ""
    """What precedes the question and any solved examples."""
    passage: str = ""
    """The text that it is about, if other questions may be about it too."""
    preamble: str = ""
    """The solved examples with which each context begins."""
    task: str = ""
    """Which of a benchmark's tasks it belongs to, if each is scored by itself."""
    place: str = field(default="", compare=False)
    """Its file and line."""

    @property
    def content(self) -> object:
        """What makes it this question, however many examples come before it."""
        return [(context.removeprefix(self.preamble), rest) for context, rest in self.options], self.right

    @property
    def plain(self) -> list[tuple[str, str]]:
        """What it shares with its copies, whose options may be in another order, case or spacing."""
        bare = ((context.removeprefix(self.preamble), rest) for context, rest in self.options)
        return sorted((plain_text(context), plain_text(rest)) for context, rest in bare)

    @property
    def wordings(self) -> list[str]:
        """The question with each option, as it is prompted and without the words that a prompt adds."""
        prompted = [" ".join(option) for option in self.options]
        return list(dict.fromkeys([*prompted, *(_ADDED_WORDS.sub("", text) for text in prompted)]))

    def after_examples(self, solved: Sequence[Self], shots: int, rng: np.random.Generator) -> "Question":
        """This question after `shots` random ones of `solved`, each followed by its right answer."""
        shuffled = (solved[index] for index in rng.permutation(len(solved)))
        examples = list(itertools.islice((each for each in shuffled if not each._gives_away(self)), shots))
        if len(examples) < shots:
            others = len(examples)
            raise UserError(f"--shots is {shots}, but there are only {others} other questions to show.")
        preamble = "".join(" ".join(each.options[each.right[0]]) + "\n\n" for each in examples)
        options = [(preamble + context, rest) for context, rest in self.options]
        return replace(self, options=options, preamble=preamble)

    def _gives_away(self, other: "Question") -> bool:
        """Whether the two share a context, or an option if they have no context."""
        mine = {context or continuation for context, continuation in self.plain}
        return any((context or continuation) in mine for context, continuation in other.plain)


def passage_of(get: Callable[[str], object]) -> str:
    """A row's passage, as ReCoRD, BoolQ or RACE name it, or "". `get` gives a row's value or None."""
    values = map(get, ("passage.text", "passage", "article"))
    return next((value for value in values if isinstance(value, str)), "")


def question_clusters(ids: Array, passages: Sequence[str], contents: Iterable[object]) -> Array | None:
    """Return each question's cluster: its passage if all have one and there are several, or else its copies.

    `contents` are equal for copies. None means that the `ids` say all that there is to say.
    """
    if all(passages) and len(set(passages)) > 1:
        return content_ids(map(plain_text, passages))
    return copy_clusters(ids, contents)


def question_of(
    record: Record, context: str, choices: Sequence[str], key: str, labels: Sequence[str] | None = None
) -> Question:
    if len(choices) < 2 or len(labels or choices) != len(choices):
        raise UserError(f"{record.place}: a question needs two or more choices, and no label without one.")
    if not all(choice.strip() for choice in choices):  # with no tokens its loss is 0, so it would always win
        raise UserError(f"{record.place}: one of the choices is blank. Fill it in, or remove it.")
    right = answer_of(record, key, labels or range(len(choices)))
    return Question([(context, choice) for choice in choices], [right])


def answer_of(record: Record, key: str, labels: Sequence[object]) -> int:
    names = [*map(str, labels)]
    label = record.text(key).strip().removesuffix(".0")  # as pandas writes a column that has a gap
    if label not in names:
        problem = f"'{key}' is '{label}', but must be one of {', '.join(names)}"
        raise UserError(f"{record.place}: {problem}. A test split without answers cannot be scored.")
    return names.index(label)

"""Extractive question answering: a start and an end pointer into each window of a passage.

Each is a softmax over the window's tokens and its `[CLS]` (or final `</s>`), which means "no answer here".
"""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ambilm.errors import UserError
from ambilm.example import Example, Floats, Ints, Targets
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import HeadTask, Prediction
from ambilm.models.config import HeadConfig

_HEADS = ("start", "end")


@dataclass(frozen=True, slots=True)
class _Window:
    passage: str
    question: Ints
    tokens: Ints
    offsets: Ints
    """[tokens, 2]: the characters of the passage that each covers."""
    answer: tuple[int, int]
    """Its first and last token, counted from 1. Both are 0 if the window does not hold it whole."""


class Spans(HeadTask[_Window]):
    def heads(self) -> dict[str, HeadConfig]:
        return dict.fromkeys(_HEADS, HeadConfig(kind="pointer"))

    def fitted(self, train: Sequence[Item]) -> Self:
        longest = 1
        for passage, items in itertools.groupby(train, lambda item: item.texts[0]):
            offsets = self.tokenizer.encode_with_offsets(passage)[1]
            for item in (item for item in items if item.answers[0]):
                if (span := _locate(item, offsets)) is None:
                    raise UserError(f"{item.place}: {_misplaced(item)}")
                longest = max(longest, span[1] - span[0] + 1)
        abstains = any(not item.answers[0] for item in train)
        return self._with(max_answer=self.setup.max_answer or longest, abstains=abstains)

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Window]:
        passage, room = item.texts[0], self._room(2)
        tokens, offsets = self.tokenizer.encode_with_offsets(passage)
        if not len(tokens):
            raise UserError(f"{item.place}: its passage is empty. Remove it.")
        whole = self.tokenizer.encode(item.texts[1])
        question = whole[: max(room - len(tokens), room // 2)]
        size = room - len(question)
        stride = min(self.setup.stride or max(size // 2, 1), size)
        span = _locate(item, offsets)
        windows = []
        for start in range(0, max(len(tokens) - size, 0) + stride, stride):
            answer = (0, 0)
            if span and start <= span[0] and span[1] < start + size:
                answer = (span[0] - start + 1, span[1] - start + 1)
            part = slice(start, start + size)
            windows.append(_Window(passage, question, tokens[part], offsets[part], answer))
        cuts["question"] += len(question) < len(whole)
        if span:
            cuts["window"] += not any(window.answer[0] for window in windows)
            cuts["answer"] += span[1] - span[0] >= (self.setup.max_answer or 0)
        return windows

    def example(self, row: _Window, attention: Attention, rng: object = None) -> Example:
        example, summary, slots = self._frame(attention, row.question, row.tokens)
        at = np.append(summary, slots[len(row.question) :])[None]
        targets = {head: Targets.of(at, [label]) for head, label in zip(_HEADS, row.answer, strict=True)}
        return replace(example, targets=targets)

    def slots(self, row: _Window) -> int:
        return len(row.question) + len(row.tokens) + 3

    def _prediction(self, rows: Sequence[_Window], *logits: Floats) -> Prediction:
        odds, start, end = max(map(self._best_span, rows, *logits))
        if odds < 0 and self.setup.abstains:
            return {"prediction": "", "start": None, "log_odds": odds}
        text = rows[0].passage[start:end]
        start += len(text) - len(text.lstrip())
        return {"prediction": text.strip(), "start": start, "log_odds": odds}

    def _best_span(self, window: _Window, first: Floats, last: Floats) -> tuple[float, int, int]:
        """The best span's log-odds against "no answer here", and its range of characters in the passage.

        `first` and `last` [1 + tokens] are the pointers' logits. Unlike them, odds compare across windows.
        """
        n = len(window.tokens)
        reach = min(self.setup.max_answer or n, n)
        ends = sliding_window_view(np.append(last[1 : n + 1], np.full(reach - 1, -np.inf)), reach)
        scores = first[1 : n + 1, None] + ends  # [first token, length - 1]
        token, more = divmod(int(scores.argmax()), reach)
        start, end = int(window.offsets[token, 0]), int(window.offsets[token + more, 1])
        while end < len(window.passage) and unicodedata.combining(window.passage[end]):
            end += 1  # an accent that the tokenizer stripped belongs to no token
        return float(scores.max() - first[0] - last[0]), start, end


def _locate(item: Item, offsets: Ints) -> tuple[int, int] | None:
    """The first and last token of the first answer, if it is where the item says."""
    text = item.answers[0] if item.answers else ""
    if item.start is None or item.start < 0 or not item.texts[0].startswith(text, item.start):
        return None
    start, end = item.start + len(text) - len(text.lstrip()), item.start + len(text.rstrip())
    covered = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    return (int(covered[0]), int(covered[-1])) if len(covered) and start < end else None


def _misplaced(item: Item) -> str:
    """Why `_locate` failed, for the user."""
    text, found = item.answers[0], item.texts[0].find(item.answers[0])
    if found < 0 or (item.start is not None and item.texts[0].startswith(text, max(item.start, 0))):
        return f"the answer {text[:40]!r} is not among the words of its passage. Correct it or remove it."
    problem = f"the answer {text[:40]!r} has the answer_start {item.start}, but it first occurs at {found}"
    return f"{problem}. Count characters from 0, not bytes or UTF-16 units."

"""Extractive question answering: a start and an end pointer into each window of a passage.

Each is a softmax over the window's tokens and its `[CLS]` (or final `</s>`), which means "no answer here".

Under causal attention an answer's first token has not read the answer. So only the end is such a pointer, and
the start is then chosen from the end, among the tokens up to it.
"""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ambilm.errors import UserError
from ambilm.example import UNUSED, Example, Floats, Ints, Targets, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import HeadTask, Prediction, Predictions, Rows
from ambilm.models.config import HeadConfig
from ambilm.models.heads.kinds.span_start import SPAN_START

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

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
        heads = dict.fromkeys(_HEADS, HeadConfig(kind="pointer"))
        if self.setup.at_end:
            heads["start"] = HeadConfig(kind=SPAN_START, classes=self._max_answer)
        return heads

    def under(self, attention: Attention) -> Self:
        return self._with(at_end=True) if attention == "causal" else self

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
        if self.setup.at_end:
            first, last = row.answer
            # A window without the answer has one candidate, and so teaches this head nothing.
            candidates = self._starts(at[0, 1:])[last - 1 : last] if last else at[:, :1]
            targets["start"] = Targets.of(candidates, [min(last - first, candidates.shape[1] - 1)])
        return replace(example, targets=targets)

    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[_Window]) -> Predictions:
        if not self.setup.at_end:
            return super().predict(model, attention, items)
        windows, examples = [row for rows in items for row in rows], []
        for window in windows:  # any token may be the end, so each is asked for its start
            example = self.example(window, attention)
            end = example.targets["end"]
            start = Targets.of(self._starts(end.at[0, 1:]), np.zeros(len(window.tokens), np.int64))
            examples.append(replace(example, targets={"start": start, "end": end}))
        logits = model.transformer.logits(pack(examples))
        edges = np.cumsum([len(window.tokens) for window in windows])[:-1]
        starts = np.split(logits["start"].log_softmax(1).cpu().numpy(), edges)
        spans = map(self._best_span_from_end, windows, starts, logits["end"].cpu().numpy())
        return [self._answer(rows[0].passage, max(itertools.islice(spans, len(rows)))) for rows in items]

    def slots(self, row: _Window) -> int:
        return len(row.question) + len(row.tokens) + 3

    def _prediction(self, rows: Sequence[_Window], *logits: Floats) -> Prediction:
        return self._answer(rows[0].passage, max(map(self._best_span, rows, *logits)))

    def _answer(self, passage: str, span: tuple[float, int, int]) -> Prediction:
        odds, start, end = span
        if odds < 0 and self.setup.abstains:
            return {"prediction": "", "start": None, "log_odds": odds}
        text = passage[start:end]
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
        return float(scores.max() - first[0] - last[0]), *_characters(window, token, token + more)

    def _best_span_from_end(self, window: _Window, starts: Floats, last: Floats) -> tuple[float, int, int]:
        """Return what `_best_span` does, from each end's log-probabilities of `starts` [tokens, length]."""
        scores = last[1 : len(window.tokens) + 1, None] + starts
        token, more = divmod(int(scores.argmax()), scores.shape[1])
        return float(scores.max() - last[0]), *_characters(window, max(token - more, 0), token)

    def _starts(self, slots: Ints) -> Ints:
        """Return, for each of `slots` as the end, those at which the span may start, nearest first."""
        indices = np.arange(len(slots))[:, None] - np.arange(min(self._max_answer, len(slots)))
        return np.where(indices >= 0, slots[indices], UNUSED)

    @property
    def _max_answer(self) -> int:
        assert self.setup.max_answer is not None
        return self.setup.max_answer


def _characters(window: _Window, first: int, last: int) -> tuple[int, int]:
    """Return the range of the passage's characters from a window's `first` token to its `last`."""
    start, end = int(window.offsets[first, 0]), int(window.offsets[last, 1])
    while end < len(window.passage) and unicodedata.combining(window.passage[end]):
        end += 1  # an accent that the tokenizer stripped belongs to no token
    return start, end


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

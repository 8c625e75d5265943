"""A class or a number for a text or a pair, from a new head on `[CLS]` or on a final `</s>`."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ambilm.errors import UserError, suggest
from ambilm.example import Example, Floats, Ints, Targets
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import HeadTask, Prediction, chosen, share_room
from ambilm.models.config import HeadConfig

HEAD = "classifier"


@dataclass(frozen=True, slots=True)
class _Features:
    texts: Sequence[Ints]
    label: int | float


class _Labelling(HeadTask[_Features]):
    @abstractmethod
    def _label(self, item: Item) -> int | float: ...

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Features]:
        texts, room = [self.tokenizer.encode(text) for text in item.texts], self._room(len(item.texts))
        cuts["text"] += sum(map(len, texts)) > room
        lengths = share_room(len(texts[0]), sum(map(len, texts[1:])), room)
        kept = [text[:length] for text, length in zip(texts, lengths, strict=False)]
        return [_Features(kept, self._label(item) if item.answers else 0)]

    def example(self, row: _Features, attention: Attention, rng: object = None) -> Example:
        example, summary, _ = self._frame(attention, *row.texts)
        return replace(example, targets={HEAD: Targets.of([summary], [row.label])})

    def slots(self, row: _Features) -> int:
        return sum(len(text) + 2 for text in row.texts)


class Classification(_Labelling):
    def heads(self) -> dict[str, HeadConfig]:
        return {HEAD: HeadConfig(kind="class", classes=len(self.setup.labels))}

    def fitted(self, train: Sequence[Item]) -> Self:
        if classes := TASKS[self.setup.task].classes:
            return self._with(labels=classes)
        spellings: dict[str, str] = {}
        for item in train:
            label = item.answers[0]
            first = spellings.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", label.casefold()), label)
            if first != label:
                problem = f"the label '{label}' would be another class than '{first}'"
                raise UserError(f"{item.place}: {problem}. Spell them alike.")
        if len(spellings) == 1:
            raise UserError(f"Every training item has the label '{label}'. Check --label-field.")
        if len(spellings) > max(len(train) / 2, 10):
            problem = f"The {len(train):,} training items have {len(spellings):,} different labels"
            raise UserError(f"{problem}. Check --label-field, or for numbers use --task regression.")
        return self._with(labels=tuple(sorted(spellings.values())))

    def _label(self, item: Item) -> int:
        if (label := item.answers[0]) not in (labels := self.setup.labels):
            problem = f"the label '{label[:40]}' is not a class of the training data"
            raise UserError(f"{item.place}: {problem}. {suggest(label, labels)}")
        return labels.index(label)

    def _prediction(self, rows: Sequence[_Features], *logits: Floats) -> Prediction:
        return chosen(logits[0][0], self.setup.labels)


class Regression(_Labelling):
    def heads(self) -> dict[str, HeadConfig]:
        return {HEAD: HeadConfig(kind="regression")}

    def fitted(self, train: Sequence[Item]) -> Self:
        numbers = np.array([float(item.answers[0]) for item in train])
        if not np.ptp(numbers):
            raise UserError(f"Every training item has the label {numbers[0]:g}. Check --label-field.")
        return self._with(mean=float(numbers.mean()), deviation=float(numbers.std()))

    def _label(self, item: Item) -> float:
        return (float(item.answers[0]) - self.setup.mean) / self.setup.deviation

    def _prediction(self, rows: Sequence[_Features], *logits: Floats) -> Prediction:
        return {"prediction": float(logits[0][0, 0])}

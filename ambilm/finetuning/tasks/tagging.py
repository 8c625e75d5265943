"""A tag for each word, from a new head on one of its tokens. A long sentence is read in windows.

That token is the word's first, as in transformers. Under causal attention it is the last, which is the only
one that has read the whole word.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from ambilm.errors import UserError, suggest
from ambilm.example import Example, Ints, Targets, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.entities import OUTSIDE, entities, entity_type
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import Prediction, Predictions, Rows, Task
from ambilm.models.config import HeadConfig
from ambilm.models.heads.kinds.tag import TAG

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel


@dataclass(frozen=True, slots=True)
class _Window:
    sentence: Sequence[str]
    """All of its words."""
    tokens: Ints
    words: Ints
    """[tagged]: the words that are tagged in this window. Each is in exactly one."""
    at: Ints
    """[tagged]: the token at which each is tagged."""
    labels: Ints


class Tagging(Task[_Window]):
    def heads(self) -> dict[str, HeadConfig]:
        return {TAG: HeadConfig(kind=TAG, classes=len(self.setup.labels))}

    def fitted(self, train: Sequence[Item]) -> Self:
        spellings: dict[str, str] = {}
        for item in train:
            for kind in (entity_type(tag) for tag in item.answers if tag != OUTSIDE):
                if (first := spellings.setdefault(kind.casefold(), kind)) != kind:
                    raise UserError(
                        f"{item.place}: '{kind}' would be another type than '{first}'. Spell them alike."
                    )
        if not spellings:
            raise UserError(f"Every training word has the tag {OUTSIDE}. Check --label-field.")
        if (self.setup.stride or 0) > self._room(1):
            raise UserError(
                f"stride is {self.setup.stride}, but a window holds {self._room(1)} tokens. Lower it."
            )
        tags = {tag for item in train for tag in item.answers} - {OUTSIDE}
        return self._with(labels=(OUTSIDE, *sorted(tags, key=lambda tag: (entity_type(tag), tag))))

    def under(self, attention: Attention) -> Self:
        return self._with(at_end=True) if attention == "causal" else self

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Window]:
        words = item.words or item.texts[0].split()
        tokens, offsets = self.tokenizer.encode_with_offsets(" ".join(words))
        lengths = np.array([len(word) for word in words], np.int64)
        ends = np.cumsum(lengths + 1) - 1  # [words], in characters
        # As in transformers' `word_ids`, the space before a word is its first token if it is one by itself.
        firsts = offsets[:, 1].searchsorted(ends - lengths - 1, "right")
        # A tokenizer may drop a word altogether, as BERT's does a zero-width space.
        kept = np.flatnonzero((np.append(offsets[:, 0], ends[-1:])[firsts] < ends) & (lengths > 0))
        cuts["word"] += len(kept) < len(words)
        firsts, labels, size = firsts[kept], self._labels(item, len(words))[kept], self._room(1)

        last_start, stride = max(len(tokens) - size, 0), self.setup.stride or max(size // 2, 1)
        if self.setup.at_end:
            lasts = np.maximum(offsets[:, 0].searchsorted(ends[kept]) - 1, firsts)
            cuts["text"] += bool((lasts - firsts >= size).any())
            return [
                _Window(words, tokens[start : start + size], kept[mine], lasts[mine] - start, labels[mine])
                for start, mine in _causal_windows(firsts, lasts, size, stride, last_start)
            ]
        starts = np.append(np.arange(0, last_start, stride), last_start)
        # A word goes to the window whose middle is nearest, where it has the most context on both sides.
        owners = ((starts[:-1] + starts[1:] + size - 1) / 2).searchsorted(firsts)
        return [
            _Window(words, tokens[start : start + size], kept[mine], firsts[mine] - start, labels[mine])
            for index, start in enumerate(starts.tolist())
            if (mine := owners == index).any() or not index
        ]

    def example(self, row: _Window, attention: Attention, rng: object = None) -> Example:
        example, _, slots = self._frame(attention, row.tokens)
        return replace(example, targets={TAG: Targets.of(slots[row.at], row.labels)})

    def slots(self, row: _Window) -> int:
        return len(row.tokens) + 2

    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[_Window]) -> Predictions:
        examples = [self.example(row, attention) for rows in items for row in rows]
        chosen = iter(model.transformer.logits(pack(examples))[TAG].argmax(1).tolist())
        predictions = []
        for rows in items:
            tags = [OUTSIDE] * len(rows[0].sentence)
            for word in np.concatenate([row.words for row in rows]).tolist():
                tags[word] = self.setup.labels[next(chosen)]
            predictions.append(_prediction(rows[0].sentence, tags))
        return predictions

    def _labels(self, item: Item, count: int) -> Ints:
        """Entities are what is scored, so a dev file may have a tag or a scheme that training lacks."""
        labels = self.setup.labels
        types = {entity_type(tag) for tag in labels[1:]}
        if unknown := [tag for tag in item.answers if tag != OUTSIDE and entity_type(tag) not in types]:
            problem = f"the tag '{unknown[0]}' has a type that the training data lacks"
            raise UserError(f"{item.place}: {problem}. {suggest(entity_type(unknown[0]), types)}")
        tags = item.answers or [OUTSIDE] * count
        return np.array([labels.index(tag) if tag in labels else 0 for tag in tags], np.int64)


def _causal_windows(
    firsts: Ints, lasts: Ints, size: int, stride: int, last_start: int
) -> list[tuple[int, slice]]:
    """Return each window's first token and its words, from the words' `firsts` and `lasts` tokens [words].

    A word goes to the first window that holds it whole, where it has the most context before it. One that is
    longer than a window loses its start.
    """
    windows, start, word = [], 0, 0
    while word < len(lasts):
        start = max(min(start, int(firsts[word]), last_start), int(lasts[word]) + 1 - size)
        stop = int(lasts.searchsorted(start + size))
        windows.append((start, slice(word, stop)))
        start, word = start + stride, stop
    return windows or [(0, slice(0))]


def _prediction(words: Sequence[str], tags: list[str]) -> Prediction:
    found = [
        {"type": kind, "text": " ".join(words[start:stop]), "start": start, "end": stop}
        for kind, start, stop in entities(tags)
    ]
    return {"prediction": tags, "words": list(words), "entities": found}

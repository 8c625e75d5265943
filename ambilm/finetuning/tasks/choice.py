"""Multiple choice, as XLNet does RACE: each option is read alone with the passage, then one softmax."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ambilm.example import Example, Floats, Ints, Targets, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import LETTERS, Item
from ambilm.finetuning.tasks.base import HeadTask, Prediction, chosen, share_room
from ambilm.models.config import HeadConfig

_HEAD = "choice"
_BLANK = re.compile(r"(?<!\w)_+(?!\w)")


@dataclass(frozen=True, slots=True)
class _Features:
    passage: Ints
    statements: Sequence[Ints]
    """The question with each option in its blank, or after it."""
    label: int


class Choice(HeadTask[_Features]):
    def heads(self) -> dict[str, HeadConfig]:
        return {_HEAD: HeadConfig(kind="pointer")}

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Features]:
        passage, room = self.tokenizer.encode(item.texts[0]), self._room(2)
        before, *after = _BLANK.split(item.texts[1], maxsplit=1)
        lead, tail = (before, after[0]) if after else (f"{before} ", "")
        statements = [self.tokenizer.encode(f"{lead}{option}{tail}".strip()) for option in item.options]
        longest = max(map(len, statements))
        cuts["text"] += len(passage) + longest > room
        # Every option sees the same part of the passage. A long statement loses its start, never its option.
        kept, most = share_room(len(passage), longest, room)
        label = LETTERS.index(item.answers[0]) if item.answers else 0
        return [_Features(passage[:kept], [each[-most:] for each in statements], label)]

    def example(self, row: _Features, attention: Attention, rng: object = None) -> Example:
        framed = [self._frame(attention, row.passage, statement) for statement in row.statements]
        starts = np.cumsum([0, *(len(example) for example, _, _ in framed[:-1])])
        at = starts + [summary for _, summary, _ in framed]
        together = pack([example for example, _, _ in framed])
        return replace(together, targets={_HEAD: Targets.of(at[None], [row.label])})

    def slots(self, row: _Features) -> int:
        return sum(len(row.passage) + len(statement) + 3 for statement in row.statements)

    def _prediction(self, rows: Sequence[_Features], *logits: Floats) -> Prediction:
        return chosen(logits[0][0], LETTERS[: len(rows[0].statements)])

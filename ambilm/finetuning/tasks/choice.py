"""Multiple choice, as XLNet does RACE: each option is read alone with the passage, then one softmax."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ambilm.example import Example, Floats, Ints, Targets, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import LETTERS, Item
from ambilm.finetuning.tasks.base import HeadTask, Prediction, Rows, chosen, share_room
from ambilm.models.config import HeadConfig

_HEAD = "choice"
_BLANK = re.compile(r"(?<!\w)_+(?!\w)")


@dataclass(frozen=True, slots=True)
class _Features:
    passage: Ints
    statements: Sequence[Ints]
    """The question with each option in its blank, or after it."""
    label: int
    lost_end: bool
    """Whether a statement lost its end, so that it could keep its option."""


class Choice(HeadTask[_Features]):
    def heads(self) -> dict[str, HeadConfig]:
        return {_HEAD: HeadConfig(kind="pointer")}

    def fitted(self, train: Sequence[Item]) -> Self:
        return self._with(keeps_option=True)

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Features]:
        passage, room = self.tokenizer.encode(item.texts[0]), self._room(2)
        before, *after = _BLANK.split(item.texts[1], maxsplit=1)
        lead, tail = (before, after[0]) if after else (f"{before} ", "")
        statements = [self._statement(lead, option, tail) for option in item.options]
        longest = max(len(tokens) for tokens, _ in statements)
        cuts["text"] += len(passage) + longest > room
        # Every option sees the same part of the passage. A long statement loses its start, and then its end.
        kept, most = share_room(len(passage), longest, room)
        parts, lost_end = [], False
        for tokens, option_start in statements:
            start = max(len(tokens) - most, 0)
            if self.setup.keeps_option and start > option_start:
                start, lost_end = option_start, True
            parts.append(tokens[start : start + most])
        label = LETTERS.index(item.answers[0]) if item.answers else 0
        return [_Features(passage[:kept], parts, label, lost_end)]

    def was_cut_otherwise(self, items: Rows[_Features]) -> bool:
        return any(row.lost_end for [row] in items)

    def _statement(self, lead: str, option: str, tail: str) -> tuple[Ints, int]:
        """Return the tokens of the question with its option, and the index of the option's first one."""
        tokens, offsets = self.tokenizer.encode_with_offsets(f"{lead}{option}{tail}".strip())
        return tokens, int(offsets[:, 1].searchsorted(len(lead.lstrip()), "right"))

    def example(self, row: _Features, attention: Attention, rng: object = None) -> Example:
        framed = [self._frame(attention, row.passage, statement) for statement in row.statements]
        starts = np.cumsum([0, *(len(example) for example, _, _ in framed[:-1])])
        at = starts + [summary for _, summary, _ in framed]
        together = pack([example for example, _, _ in framed])
        return replace(together, targets={_HEAD: Targets.of(at[None], [row.label])})

    def slots(self, row: _Features) -> int:
        return sum(len(row.passage) + len(statement) + 3 for statement in row.statements)

    def _prediction(self, rows: Sequence[_Features], *logits: Floats) -> Prediction:
        prediction = chosen(logits[0][0], LETTERS[: len(rows[0].statements)])
        return prediction | {"prediction": self.answer(rows, prediction)}

    def answer(self, rows: Sequence[_Features], prediction: Prediction) -> str:
        statements = rows[0].statements
        scores = np.nan_to_num([prediction["probabilities"][letter] for letter in LETTERS[: len(statements)]])
        # A model that ignores its input ties every option. It must not gain where the first is often right.
        best = max(range(len(statements)), key=lambda i: (scores[i], zlib.crc32(statements[i].tobytes())))
        return LETTERS[best]

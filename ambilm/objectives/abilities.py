"""What a model can do after training on an objective.

Evaluation, export and generation read this record, and so never name an objective.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ambilm.document import Vocabulary
from ambilm.example import Ints

Special = Literal["end", "cls", "sep"]
"""A field of `Vocabulary`."""


@dataclass(frozen=True)
class Framing:
    """The special tokens and segment types around a text (`start A close`) or a pair
    (`start A between B close`). Positions count the slots from 0."""

    start: tuple[Special, ...] = ("end",)
    between: tuple[Special, ...] = ("end",)
    close: tuple[Special, ...] = ()
    types: tuple[int, int] = (0, 0)
    """The type of the first text with the tokens around it, and of the second with `close`."""
    last_type: int | None = None
    """The type of the very last slot, where it has one of its own (XLNet's `[CLS]`)."""
    summary: Literal["first", "last", "appended"] = "appended"
    """The slot that a classifier reads: the first, the last, or one more `end` token after the last."""

    def lay_out(
        self, vocabulary: Vocabulary, first: ArrayLike, second: ArrayLike | None = None
    ) -> tuple[Ints, Ints, Ints]:
        """Add the special tokens. Returns tokens [slots], types [slots] and the slots of the text itself."""
        start, between, close = self.special_ids(vocabulary)
        a = np.asarray(first, np.int64)
        middle = [] if second is None else [between, np.asarray(second, np.int64)]
        tokens = np.concatenate([start, a, *middle, close])
        text = np.arange(len(start), len(tokens) - len(close) - (len(between) if middle else 0))
        types = np.empty_like(tokens)
        types[:] = self.types[0]
        if middle:
            text[len(a) :] += len(between)
            types[len(start) + len(a) + len(between) :] = self.types[1]
        if self.last_type is not None:
            types[-1] = self.last_type
        return tokens, types, text

    def special_ids(self, vocabulary: Vocabulary) -> list[Ints]:
        """The ids of `start`, `between` and `close`."""
        return _special_ids(self, vocabulary)

    def closed(self) -> "Framing":
        """As fine-tuning frames a text: ending in a special token, which sees it all under any attention."""
        is_open = self.summary == "appended" or (self.summary == "first" and not self.close)
        return replace(self, close=(*self.close, "end")) if is_open else self


@cache
def _special_ids(framing: Framing, vocabulary: Vocabulary) -> list[Ints]:
    groups = framing.start, framing.between, framing.close
    return [np.array([getattr(vocabulary, name) for name in names], np.int64) for names in groups]


LM_FRAMING = Framing()
"""`</s> A`, or `</s> A </s> B`."""
BERT_FRAMING = Framing(("cls",), ("sep",), ("sep",), types=(0, 1), summary="first")
"""`[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]`."""


@dataclass(frozen=True)
class Filling:
    """How a model predicts a hidden token from the text around it."""

    method: Literal["moved", "in_place", "previous", "query"]
    """
    - `moved`: the mask moves to the end with its position id, and is read there.
    - `in_place`: the mask stays where the token was, and is read there.
    - `previous`: the mask stays where the token was, and the slot before it is read.
    - `query`: a `QUERY` slot with the token's position and type is appended and read. The token's own
      slot and the special tokens are revealed after the rest of the text, which does not see them.
    """
    attention: Literal["causal", "prefix", "bidirectional"]
    """The attention that it learnt this under. `prefix` means any `n_bidir`, from none to all."""
    framing: Framing = LM_FRAMING


@dataclass(frozen=True)
class GapPrompt:
    """What a model reads before it writes, left to right, the tokens of a gap of any length."""

    parts: tuple[str, ...]
    """In order: `before` and `after` for the text on the gap's two sides, `end`, `cls`, `sep` or `mask`, and
    the objective's own tokens. The last slot predicts the gap's first token."""
    stop: str
    """The token that it writes when the gap is full."""
    bidirectional: bool = False
    """Whether all but the last slot of the prompt see one another."""


@dataclass(frozen=True)
class Abilities:
    """The defaults promise nothing, so an objective states only what it teaches."""

    attention: Literal["causal", "bidirectional"] = "causal"
    """The natural attention, for export and fine-tuning. A prefix model's is causal."""
    framing: Framing = LM_FRAMING
    """How a text or a pair is framed under that attention."""
    left_to_right: bool = False
    """Under causal attention, each slot of `</s> text` (all of type 0) predicts the next token."""
    prefix: bool = False
    """`left_to_right` also holds after a bidirectional prefix, as `prefix_reveal` lays it out."""
    filling: Filling | None = None
    append_mask: Framing | None = None
    """It generates by appending a mask and filling it in place, in this framing but without `close`.
    If the two types differ, the prompt is the first text, bidirectional up to and including `between`,
    and what is generated is the second, left to right. If they are equal, all is one text, left to right.
    Generating `sep` means stop."""
    append_mask_causal: Framing | None = None
    """For a mixture that teaches both forms of `append_mask`: the left-to-right one. `combine` sets it."""
    diffusion: bool = False
    """Its loss bounds the likelihood: masks in place at any rate in `</s> text`, all bidirectional."""
    gap: GapPrompt | None = None


def combine(parts: Sequence[Abilities]) -> Abilities:
    """A mixture has every ability that one of its `parts` has, and uses it as the first such part does.

    If a later part fills masks in the same way and can also read a bidirectional prefix, its `Filling` wins.
    """
    fillings = [part.filling for part in parts if part.filling]
    wider = [replace(each, attention="prefix") for each in fillings[:1]]
    framings = [each for part in parts for each in (part.append_mask, part.append_mask_causal) if each]
    return replace(
        parts[0],
        append_mask_causal=next((each for each in framings if each.types[0] == each.types[1]), None),
        left_to_right=any(part.left_to_right for part in parts),
        prefix=any(part.prefix for part in parts),
        filling=next((each for each in (*wider, *fillings) if each in fillings), None),
        append_mask=min(framings, key=lambda each: each.types[0] == each.types[1], default=None),
        diffusion=any(part.diffusion for part in parts),
        gap=next((part.gap for part in parts if part.gap), None),
    )

"""The layout that the six variants and GPT-2 share: masks move to the end, and keep their positions.

With `b` masked, the document `a b c` becomes:

    tokens      </s>  a  c     <mask>
    positions   0     1  3     2
    labels      a     b  </s>  b        a token predicts the next one of the text, and a mask the one it hides
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ambilm.document import Document, Row, Vocabulary
from ambilm.example import Example, Ints, Targets
from ambilm.objectives.base import Context, Needs
from ambilm.objectives.drafts import Drafted

NO_MASKS: Ints = np.zeros(0, np.int64)
_NO_LABEL = -1


class Choice(NamedTuple):
    """All that is random about one document's example."""

    masked: Ints
    """Positions in `</s> document`, ascending. Position 1 is the first token."""
    n_bidir: int
    """How many slots at the start see one another. The rest are causal."""
    n_predict: int
    """How many slots at the end carry loss."""


class Rearranged(Drafted):
    """An objective with this layout. A subclass only draws each document's `Choice`."""

    @abstractmethod
    def choose(self, n: int, context: Context, rng: np.random.Generator) -> Choice:
        """For a document that takes `n` slots, its opening `</s>` included."""

    def draft(
        self, document: Document, context: Context, rng: np.random.Generator
    ) -> tuple[Document, Choice]:
        return document, self.choose(len(document.tokens) + 1, context, rng)

    def lay_out(self, drafts: Sequence[tuple[Document, Choice]], context: Context) -> Example:
        row, choices = zip(*drafts, strict=True)
        return rearrange(row, context.vocabulary, choices)

    def needs(self) -> Needs:
        return Needs(isolation=False)


def rearrange(row: Row, vocabulary: Vocabulary, choices: Sequence[Choice]) -> Example:
    """The packed examples of `</s> document`, for each document of `row`.

    The loop only collects slices and each field is joined once, so a row of many short documents costs little
    more than one long document.
    """
    end, sizes = np.array([vocabulary.end]), [len(document.tokens) + 1 for document in row]
    total = sum(sizes)
    slots, zeros, unmasked = np.arange(total), np.zeros(total, np.int64), np.ones(total, bool)
    ramp = np.concatenate([zeros, slots])  # every `prefix_reveal` is a slice of this
    orders: list[Ints] = []  # for each document, the positions of its unmasked tokens and then of its masks
    pieces = [end]  # of the row's text
    reveals, starts, start = [], [], 0  # each document's reveal order, and its first slot
    predicting = []  # each document's slots that have a target
    cut_off = []  # the last slot of each document that goes on in another row
    for document, n, (masked, n_bidir, n_predict) in zip(row, sizes, choices, strict=True):
        stop, first = start + n, total - max(n_bidir - 1, 0)
        pieces += document.tokens, end  # the `</s>` that ends one document also opens the next
        if len(masked):
            shown = unmasked[start:stop]
            shown[masked] = False
            orders += shown.nonzero()[0], masked
        else:
            orders.append(slots[:n])
        reveals.append(ramp[first : first + n])
        predicting.append(slots[stop - n_predict : stop])
        starts.append(start)
        if not document.ends:
            cut_off.append(stop - 1)
        start = stop
    text, positions, reveal, at = map(np.concatenate, (pieces, orders, reveals, predicting))

    tokens, labels = text[:-1], text[1:].copy()  # [total], still in the order of the text
    for last in cut_off:  # The document goes on in another piece, so `</s>` would be a wrong label.
        labels[last] = _NO_LABEL
    documents = slots[: len(row)].repeat(sizes)
    if len(orders) > len(row):  # Some are masked.
        masks = (~unmasked).nonzero()[0]
        labels[masks], tokens[masks] = tokens[masks], vocabulary.mask
        moved_from = positions + np.array(starts)[documents]
        tokens, labels = tokens[moved_from], labels[moved_from]
    if cut_off:
        at = at[labels[at] != _NO_LABEL]
    targets = {"token": Targets.of(at, labels[at])}
    return Example(tokens, positions, zeros, documents, reveal, reveal.copy(), targets)

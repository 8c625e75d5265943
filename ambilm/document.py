"""What a prepared corpus hands to an objective: unmasked documents and the vocabulary they are in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ambilm.example import Bools, Ints

SPECIAL_SLOTS = 3
"""Slots that packing reserves beside each document for special tokens, as in `[CLS] A [SEP] B [SEP]`."""

Part = Literal["all", "validation", "test"]
"""Of held-out text. Settings are chosen on `validation`, and scores reported on `test`."""


def in_part(number: int, part: Part) -> bool:
    """Documents take turns, by their id in a prepared corpus or their place in a file.

    An evaluation also drops copies from the test part: see `pipelines.corpus.copies`.
    """
    return part == "all" or number % 2 == (part == "test")


@dataclass(frozen=True, init=False)
class Document:
    """A document, or one piece of a document that was longer than a row. It holds no special token."""

    id: int
    """Shared by the pieces of one source document."""
    tokens: Ints
    """[length] ids."""
    word_start: Bools
    """[length]: whether each token is the first of a word. `sentence_start` is alike."""
    sentence_start: Bools
    ends: bool = True
    """Whether the source document ends here. If not, the end token would be a wrong label after it."""

    def __init__(self, id: int, tokens: Ints, word_start: Bools, sentence_start: Bools, ends: bool = True):
        # The loader makes dozens for a row, and the constructor of a frozen dataclass is much slower.
        fields = self.__dict__
        fields["id"], fields["tokens"], fields["ends"] = id, tokens, ends
        fields["word_start"], fields["sentence_start"] = word_start, sentence_start

    def __len__(self) -> int:
        return len(self.tokens)


Row = Sequence[Document]
"""Documents that fit the sequence length together, each with its `SPECIAL_SLOTS`."""


@dataclass(frozen=True)
class Vocabulary:
    """The ids that objectives need. A tokenizer without `cls` or `sep` of its own uses `end` for them."""

    size: int
    end: int
    mask: int
    cls: int
    sep: int
    special: tuple[int, ...]
    """Every special id, the ones above included. None is ever a random replacement."""

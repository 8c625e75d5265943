"""A block as the loader holds it. There is one per lane, and a batch can have thousands of lanes."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from ambilm.example import Bools
from ambilm.pipelines.document import Document, Row, Vocabulary


class HeldBlock(Sequence[Document]):
    """The documents of a block, in a little over two bytes a token rather than ten and an object each."""

    def __init__(self, rows: Sequence[Row], vocabulary: Vocabulary) -> None:
        documents = [document for row in rows for document in row]
        self._end = vocabulary.end
        self._row_edges = np.cumsum([0, *map(len, rows)])
        self._edges = np.cumsum([0, *map(len, documents)])
        self._ids = np.array([document.id for document in documents], np.int64)
        self._ends = np.array([document.ends for document in documents], bool)
        self._tokens = np.empty(self._edges[-1], np.min_scalar_type(vocabulary.size - 1))
        starts = np.empty((2, self._edges[-1]), bool)
        if documents:
            np.concatenate([document.tokens for document in documents], out=self._tokens, casting="unsafe")
            np.concatenate([document.word_start for document in documents], out=starts[0])
            np.concatenate([document.sentence_start for document in documents], out=starts[1])
        self._start_bits = np.packbits(starts, axis=1)

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: int | slice) -> Document | list[Document]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        start, stop = self._edges[chosen : chosen + 2].tolist()
        starts = self._starts(start, stop)
        tokens = self._tokens[start:stop].astype(np.int64)
        return Document(int(self._ids[chosen]), tokens, starts[0], starts[1], bool(self._ends[chosen]))

    def row(self, index: int) -> Row:
        return self[self._row_edges[index] : self._row_edges[index + 1]]

    def stream(self) -> Document:
        """All of the block as one text, with the end token after each document that ends."""
        ends = self._edges[1:][self._ends]
        words, sentences = self._starts(0, len(self._tokens))
        tokens = np.insert(self._tokens, ends, self._end).astype(np.int64)
        return Document(
            0, tokens, np.insert(words, ends, True), np.insert(sentences, ends, False), ends=False
        )

    def _starts(self, start: int, stop: int) -> Bools:
        """[2, stop - start]: word starts and sentence starts."""
        bits = np.unpackbits(self._start_bits[:, start // 8 : (stop + 7) // 8], axis=1)
        return bits[:, start % 8 : start % 8 + stop - start].view(np.bool_)

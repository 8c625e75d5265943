"""A block: up to 64 unmasked rows, stored as one WebDataset sample so that one range read fetches it.

A row holds *pieces*: whole documents, or parts of documents that did not fit. The sample's three files are:

    pieces.npy   [pieces] of `PIECE`, sorted by row
    starts.npy   [2, ceil(tokens / 8)] uint8: packed bits that mark the tokens which start words and sentences
    tokens.npy   [tokens] uint16 or uint32: the ids of all the pieces, end to end
"""

import io
import tarfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import IO, Any, overload

import numpy as np
from numpy.typing import NDArray

from ambilm.document import Document, Row
from ambilm.example import Bools

PIECE = np.dtype([("row", "<u2"), ("document", "<i8"), ("offset", "<u4"), ("length", "<u4"), ("ends", "?")])
"""One entry of `pieces.npy`. `offset` is the piece's place in its source document, in tokens."""
ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8"), ("checksum", "V16")])
"""One entry of a shard's index: where a block lies in the tar."""

Table = NDArray[np.void]
"""A numpy structured array."""


def dump_array(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


def load_array(data: bytes) -> NDArray[Any]:
    """A read-only view of what `dump_array` wrote. It copies nothing, and cannot unpickle."""
    header = io.BytesIO(data).readline()  # a .npy header is one line
    shape, dtype = _parse_header(header)
    return np.frombuffer(data, dtype, offset=len(header)).reshape(shape)


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Cached, because numpy takes about as long over a header as masking a row does, and shapes recur."""
    np.lib.format.read_magic(stream := io.BytesIO(header))
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    return shape, dtype


def encode_block(pieces: Table, tokens: NDArray[Any], word: Bools, sentence: Bools) -> dict[str, bytes]:
    """The files of a block's sample, by extension. `word` and `sentence` mark the `tokens` that start one."""
    arrays = {"pieces.npy": pieces, "starts.npy": np.packbits([word, sentence], axis=1), "tokens.npy": tokens}
    return {extension: dump_array(array) for extension, array in arrays.items()}


def untar(stream: IO[bytes]) -> dict[str, bytes]:
    """The files of one block's range of a shard, by extension. Importing webdataset would import torch."""
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        return {each.name.partition(".")[2]: file.read() for each in tar if (file := tar.extractfile(each))}


class Block(Sequence[Document]):
    """The pieces of a block. They stay compact until asked for, since a batch holds a block for each row."""

    def __init__(self, sample: Mapping[str, bytes], rows: int) -> None:
        """`sample` is what `encode_block` made."""
        self.pieces: Table = load_array(sample["pieces.npy"])
        self._start_bits = load_array(sample["starts.npy"])
        self._tokens = load_array(sample["tokens.npy"])
        # Piece i is the tokens from `_edges[i]` to `_edges[i + 1]`, and likewise for the pieces of a row.
        self._edges = np.concatenate([[0], self.pieces["length"].cumsum(dtype=np.int64)])
        self._row_edges: list[int] = self.pieces["row"].searchsorted(np.arange(rows + 1)).tolist()

    def __len__(self) -> int:
        return len(self.pieces)

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: int | slice) -> Document | list[Document]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self.pieces))[index]]
        piece: Any = self.pieces.item(index)
        _, document, _, length, ends = piece
        low = self._edges.item(index % len(self.pieces))
        span = slice(low, low + length)
        words, sentences = _all_starts(self)
        return Document(document, self._tokens[span].astype(np.int64), words[span], sentences[span], ends)

    def row(self, index: int) -> Row:
        """The pieces of one row, with int64 tokens as objectives take them."""
        return self._unpack(self._row_edges[index], self._row_edges[index + 1])

    def rows(self) -> list[Row]:
        """Every row, as `row` gives it. The last block of a shard may end in empty rows."""
        return [self.row(index) for index in range(len(self._row_edges) - 1)]

    def stream(self, end: int) -> Document:
        """All of the block as one text, with the token `end` after each document that ends."""
        ends = self._edges[1:][self.pieces["ends"]]
        words, sentences = self._starts(0, len(self._tokens))
        tokens = np.insert(self._tokens, ends, end).astype(np.int64)
        return Document(
            0, tokens, np.insert(words, ends, True), np.insert(sentences, ends, False), ends=False
        )

    def _unpack(self, first: int, stop: int) -> list[Document]:
        """The pieces from number `first` up to `stop`."""
        low, high = self._edges.item(first), self._edges.item(stop)
        tokens, starts = self._tokens[low:high].astype(np.int64), self._starts(low, high)
        words, sentences = starts[0], starts[1]
        documents, at = [], 0
        for _, document, _, length, ends in self.pieces[first:stop].tolist():
            span = slice(at, at := at + length)
            documents.append(Document(document, tokens[span], words[span], sentences[span], ends))
        return documents

    def _starts(self, low: int, high: int) -> Bools:
        """[2, high - low]: word starts and sentence starts."""
        bits = np.unpackbits(self._start_bits[:, low // 8 : (high + 7) // 8], axis=1)
        return bits[:, low % 8 : low % 8 + high - low].view(np.bool_)


@lru_cache(maxsize=1)
def _all_starts(block: Block) -> tuple[Bools, Bools]:
    """The word starts and sentence starts of a whole block, read-only.

    Masking a row looks up many pieces of its block. Only the latest block is kept unpacked.
    """
    starts = block._starts(0, len(block._tokens))
    starts.flags.writeable = False
    return starts[0], starts[1]

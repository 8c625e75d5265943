"""A block of rows as bytes: one WebDataset sample of three `.npy` members, which can be read by itself."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from ambilm.document import Document, Row
from ambilm.example import Bools

PIECE = np.dtype([("row", "<u2"), ("document", "<i8"), ("offset", "<u4"), ("length", "<u4"), ("ends", "?")])
"""One entry of `pieces.npy`. `offset` is the piece's place in its source document, in tokens."""
ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8"), ("checksum", "V16")])
"""One entry of a shard's index: where a block lies in the tar."""
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)

Table = NDArray[np.void]


def dump_array(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def load_array(data: bytes) -> NDArray[Any]:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def dump_block(key: str, pieces: Table, tokens: NDArray[Any], word: Bools, sentence: Bools) -> bytes:
    """The sample's tar entries. webdataset's own writer would import torch into every worker."""
    members = {"pieces": pieces, "starts": np.packbits([word, sentence], axis=1), "tokens": tokens}
    entries = []
    for name, array in members.items():
        content, header = dump_array(array), tarfile.TarInfo(f"{key}.{name}.npy")
        header.size = len(content)
        entries += [header.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE)]
    return b"".join(entries)


class Block(Sequence[Document]):
    """The pieces of a block, kept as stored: a batch holds a block for each of its thousands of rows."""

    def __init__(self, data: bytes, rows: int) -> None:
        """`data` is what `dump_block` made, and has passed its checksum."""
        (_, pieces), (_, starts), (header, tokens) = _members(data)
        self.pieces: Table = np.frombuffer(pieces, PIECE)
        self._start_bits = np.frombuffer(starts, np.uint8).reshape(2, -1)
        self._tokens = np.frombuffer(tokens, "<u2" if b"<u2" in header else "<u4")
        self._edges = np.concatenate([[0], self.pieces["length"].cumsum(dtype=np.int64)])
        self._row_edges: list[int] = self.pieces["row"].searchsorted(np.arange(rows + 1)).tolist()

    def __len__(self) -> int:
        return len(self.pieces)

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: int | slice) -> Document | list[Document]:
        chosen = range(len(self.pieces))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self._unpack(chosen, chosen + 1)[0]

    def row(self, index: int) -> Row:
        return self._unpack(self._row_edges[index], self._row_edges[index + 1])

    def rows(self) -> list[Row]:
        """The last block of a shard may end in empty rows."""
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
        low, high = self._edges.item(first), self._edges.item(stop)
        tokens, starts = self._tokens[low:high].astype(np.int64), self._starts(low, high)
        documents, at = [], 0
        for _, document, _, length, ends in self.pieces[first:stop].tolist():
            span = slice(at, at := at + length)
            documents.append(Document(document, tokens[span], starts[0, span], starts[1, span], ends))
        return documents

    def _starts(self, low: int, high: int) -> Bools:
        """[2, high - low]: word starts and sentence starts."""
        bits = np.unpackbits(self._start_bits[:, low // 8 : (high + 7) // 8], axis=1)
        return bits[:, low % 8 : low % 8 + high - low].view(np.bool_)


def _members(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each member's `.npy` header and its values. tarfile and numpy take longer than masking several rows."""
    at = 0
    while at < len(data):
        size, start = int(data[at + 124 : at + 135], 8), at + tarfile.BLOCKSIZE
        values = start + 10 + int.from_bytes(data[start + 8 : start + 10], "little")
        yield data[start:values], memoryview(data)[values : start + size]
        at = start + size + -size % tarfile.BLOCKSIZE

"""A block of rows as bytes: one WebDataset sample of three `.npy` members, which can be read by itself."""

import io
import tarfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ambilm.example import Bools
from ambilm.pipelines.document import Document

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


def load_block(data: bytes) -> tuple[Table, list[Document]]:
    """The block's table of pieces, and the pieces themselves in the same order."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        members = {
            member.name.split(".")[-2]: load_array(
                data[member.offset_data : member.offset_data + member.size]
            )
            for member in tar
        }
    table, tokens = members["pieces"], members["tokens"].astype(np.int64)
    word, sentence = np.unpackbits(members["starts"], axis=1, count=len(tokens)).view(bool)
    pieces, start = [], 0
    for _, document, _, length, ends in table.tolist():
        span = slice(start, start + length)
        pieces.append(Document(document, tokens[span], word[span], sentence[span], ends))
        start += length
    return table, pieces

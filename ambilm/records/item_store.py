"""A result's item scores. Its header holds a small index of them, and the arrays are read only on demand.

A run keeps the arrays in a NumPy `.npz` file beside the header. A result that is printed or returned must
stand alone, so there each array is a string. Neither form holds a pickle.
"""

import base64
import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ambilm.stats.items import Array, ItemScores

ReadArrays = Callable[[Sequence[int]], list[Array]]
"""A function from the places of some arrays to those arrays."""

READ_ERRORS = (
    *(OSError, EOFError, LookupError, TypeError, ValueError, AttributeError),
    *(zlib.error, zipfile.BadZipFile),
)
"""What reading a missing or damaged array can raise."""


@dataclass(frozen=True)
class IndexEntry:
    """The places of one metric's arrays, with the flags of its `ItemScores`."""

    totals: int
    counts: int
    ids: int
    exponential: bool
    accuracy: bool
    pseudo: bool = False
    clusters: int | None = None
    baseline: int | None = None

    @property
    def places(self) -> list[int]:
        optional = [place for place in (self.clusters, self.baseline) if place is not None]
        return [self.totals, self.counts, self.ids, *optional]


@dataclass(frozen=True)
class ItemStore:
    """The item scores of a result's metrics. Metrics share an array where theirs are equal."""

    index: Mapping[str, IndexEntry]
    read_arrays: ReadArrays

    @classmethod
    def of(cls, scores: Mapping[str, ItemScores]) -> Self:
        """Hold these scores in memory, by metric."""
        arrays: list[Array] = []
        places: dict[tuple[str, bytes], int] = {}

        def place_of(array: Array) -> int:
            compact = _compact(array)
            content = compact.dtype.str, hashlib.sha256(compact.tobytes()).digest()
            if content not in places:
                places[content] = len(arrays)
                arrays.append(compact)
            return places[content]

        index = {}
        for metric, items in scores.items():
            assert items.ids is not None, "an item is given its identity before it is stored"
            index[metric] = IndexEntry(
                totals=place_of(items.totals),
                counts=place_of(items.counts),
                ids=place_of(items.ids),
                clusters=None if items.clusters is None else place_of(items.clusters),
                baseline=None if items.baseline is None else place_of(items.baseline),
                exponential=items.exponential,
                accuracy=items.accuracy,
                pseudo=items.pseudo,
            )
        return cls(index, lambda wanted: [arrays[place] for place in wanted])

    def load(self, metric: str) -> ItemScores:
        entry = self.index[metric]
        totals, counts, ids, *optional = self.read_arrays(entry.places)
        if any(array.shape != counts.shape for array in (ids, *optional)):
            raise ValueError("their arrays differ in length")
        return ItemScores(
            totals=totals.astype(float).reshape(-1, len(counts)),
            counts=counts.astype(float),
            ids=ids,
            clusters=None if entry.clusters is None else optional[0],
            baseline=None if entry.baseline is None else optional[-1].astype(float),
            exponential=entry.exponential,
            accuracy=entry.accuracy,
            pseudo=entry.pseudo,
        )

    def as_text(self) -> list[str]:
        """Return each array as `DTYPE:BASE64` of its compressed bytes."""
        texts = []
        for array in self._all_arrays():
            data = base64.b64encode(zlib.compress(array.tobytes())).decode()
            texts.append(f"{array.dtype.str}:{data}")
        return texts

    def as_npz(self) -> bytes:
        """Return the content of the binary file. Equal scores give equal bytes."""
        content = io.BytesIO()
        np.savez(content, *self._all_arrays())
        return content.getvalue()

    def _all_arrays(self) -> list[Array]:
        count = max((max(entry.places) + 1 for entry in self.index.values()), default=0)
        return self.read_arrays(range(count)) if count else []


def arrays_in_npz(file: Path, places: Sequence[int]) -> list[Array]:
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
        return [archive[f"arr_{place}"] for place in places]


def arrays_in_text(texts: Sequence[str], places: Sequence[int]) -> list[Array]:
    arrays = []
    for place in places:
        dtype, _, data = texts[place].partition(":")
        arrays.append(np.frombuffer(zlib.decompress(base64.b64decode(data)), dtype))
    return arrays


def _compact(array: Array) -> Array:
    """Flatten an array, in the smallest little-endian type that loses nothing."""
    whole = (array == array.round()).all() and array.min() >= 0 and array.max() < 2**32
    dtype = np.min_scalar_type(int(array.max())) if whole else np.dtype(float)
    return array.astype(dtype.newbyteorder("<")).ravel()

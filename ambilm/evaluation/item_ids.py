"""An item's identity comes from its content, so that two results can be paired item by item."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping

import numpy as np

from ambilm.stats.items import Array


def content_ids(contents: Iterable[object]) -> Array:
    """Return 32 bits for each item, which are equal for equal contents on any machine."""
    digests = (hashlib.blake2b(json.dumps(_plain(each)).encode(), digest_size=4) for each in contents)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4")


def copy_clusters(ids: Array, contents: Iterable[object]) -> Array | None:
    """Return a cluster for each item: the id of the first item with its content.

    None means that the `ids` already tell which items are copies.
    """
    first_ids: dict[int, int] = {}
    pairs = zip(content_ids(contents).tolist(), ids.tolist(), strict=True)
    clusters = np.array([first_ids.setdefault(content, own) for content, own in pairs], ids.dtype)
    return None if np.array_equal(clusters, ids) else clusters


def _plain(value: object) -> object:
    """Turn any value into JSON that depends on neither a memory address nor the order of a set."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":  # tokens, which JSON would spell slowly
        return hashlib.blake2b(value.astype("<i8").tobytes()).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    if isinstance(value, set | frozenset):
        return sorted(content_ids(value).tolist())
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text

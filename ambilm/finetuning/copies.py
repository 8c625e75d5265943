"""Which items are copies of one another, and which are not independent. Only their inputs decide."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from ambilm.example import Ints
from ambilm.finetuning.catalogue import Kind, TaskSpec
from ambilm.finetuning.items import Item


def input_of(item: Item, task: TaskSpec) -> tuple[str, ...]:
    """Return what the model is given, in a form that is equal for copies.

    Copies may differ in case, in white space, in their labels and in the order of their options. A
    pair of a symmetric task is a copy in either order, and a contrastive one whatever its hard negative.
    """
    texts = [_plain(text) for text in item.texts]
    if task.symmetric:
        return tuple(sorted(texts))
    return (*texts, *sorted(_plain(option) for option in item.options))


def clusters_of(items: Sequence[Item], task: TaskSpec) -> list[int]:
    """Number the sets of items that are not independent, from 0 in the order of their first items.

    Those are copies, the questions on one passage, and the pairs that share a text.
    """
    inputs = [input_of(item, task) for item in items]
    if task.kind in ("choice", "qa"):
        by_passage = _linked([[each[0] or each] for each in inputs])
        if max(by_passage) > 0:
            return by_passage
    elif len(items[0].texts) == 2:
        # A text that links most of the items is a template, such as a fixed question, and not a sample.
        for columns in (0, 1), (0,), (1,):
            texts = [[_plain(item.texts[column]) for column in columns] for item in items]
            clusters = _linked([[each, *filter(None, own)] for each, own in zip(inputs, texts, strict=True)])
            if max(Counter(clusters).values()) <= len(items) / 2:
                return clusters
    return _linked([[each] for each in inputs])


def cluster_name(clusters: Sequence[int], kind: Kind) -> str:
    """Return what standard errors are taken over, in the singular."""
    if max(clusters) + 1 == len(clusters):
        return "item"
    return "passage" if kind in ("choice", "qa") else "cluster"


def halves_of(items: Sequence[Item], clusters: Sequence[int], task: TaskSpec) -> Ints:
    """Return 0 or 1 for each item, so that the halves are about equally large and no cluster is divided.

    Neither the labels nor the order of the items has a say.
    """
    digests: dict[int, bytes] = {}
    for item, cluster in zip(items, clusters, strict=True):
        digest = hashlib.blake2b(json.dumps(input_of(item, task)).encode(), digest_size=8).digest()
        digests[cluster] = min(digest, digests.get(cluster, digest))
    sizes, totals, half_of_cluster = Counter(clusters), [0, 0], {}
    for cluster in sorted(digests, key=lambda cluster: (-sizes[cluster], digests[cluster])):
        smaller = int(totals[1] < totals[0])
        half_of_cluster[cluster] = smaller
        totals[smaller] += sizes[cluster]
    return np.array([half_of_cluster[cluster] for cluster in clusters], np.int64)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _linked(keys: Sequence[Sequence[Hashable]]) -> list[int]:
    """Number the connected sets of items, where two are connected if they share one of their `keys`."""
    parents = list(range(len(keys)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with_key: dict[Hashable, int] = {}
    for index, own in enumerate(keys):
        for key in own:
            parents[root(index)] = root(first_with_key.setdefault(key, index))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(root(index), len(numbers)) for index in range(len(keys))]

"""Several runs' item scores, lined up item by item and summed into independent clusters."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ambilm.errors import UserError
from ambilm.stats.items import Array, ItemScores

Seeds = Sequence[ItemScores]
"""One objective's scores on one metric: an entry for each of its runs."""


@dataclass(frozen=True)
class Sample:
    """One objective's seeds, with the items summed by cluster."""

    values: Array
    """[seeds]: the metric."""
    shares: Array
    """[clusters]: how far leaving out each cluster moves the mean over seeds.

    They are scaled so that the sum of their squares is the jackknife's variance.
    """
    freedom: float
    """The effective degrees of freedom of that variance. A few large clusters leave few."""
    noise: float
    """The part of that variance which comes from the seeds' disagreeing on each cluster."""
    totals: Array
    """[clusters]: the mean over seeds of the scores themselves."""
    counts: Array
    """[clusters]: how many parts, such as tokens, each cluster has."""
    runs: int

    @property
    def mean(self) -> float:
        return float(self.values.mean())


def item_mismatch(a: ItemScores, b: ItemScores) -> str | None:
    """Say how the items of the two differ, or return None if they are the same ones in whatever order."""
    assert a.ids is not None and b.ids is not None, "stored scores have identities"
    if np.array_equal(a.ids, b.ids) or np.array_equal(np.sort(a.ids), np.sort(b.ids)):
        return None
    shared = (Counter(a.ids.tolist()) & Counter(b.ids.tolist())).total()  # an item may be repeated
    return f"they are on different items ({len(a.ids):,} and {len(b.ids):,}, with {shared:,} in common)"


def cluster_of_items(items: ItemScores) -> Array:
    """Number the independent samples from 0, and return each item's: [items].

    Items are one sample if they share a cluster, or if they are copies, which have the same identity.
    """
    identities, identity = np.unique(np.asarray(items.ids), return_inverse=True)
    if items.clusters is None:
        return identity
    labels, label = np.unique(items.clusters, return_inverse=True)
    if len(identities) == len(identity):
        return label

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Each item links its cluster to its identity, so two clusters that hold the same item become one.
    nodes = len(labels) + len(identities)
    links = coo_array((np.ones(len(label)), (label, len(labels) + identity)), shape=(nodes, nodes))
    return np.asarray(connected_components(links, directed=False)[1][label])


def line_up(objectives: Sequence[Seeds]) -> list[Sample]:
    """Make a sample of each objective, with every run's items in the clusters of the very first run.

    Each run is asked for once, so a sequence may read them from disk.
    """
    if not objectives:
        return []
    if not all(objectives):
        raise UserError("An objective without any run cannot be compared.")
    first = objectives[0][0]
    in_order_of_ids = cluster_of_items(first)[np.argsort(np.asarray(first.ids), kind="stable")]
    return [_sample(runs, first, in_order_of_ids) for runs in objectives]


def _sample(runs: Seeds, first: ItemScores, clusters_in_order_of_ids: Array) -> Sample:
    """Sum one objective's runs by cluster.

    A lone run's repeats, which are fine-tuning's seeds, stand in for seeds. Several runs are each the mean
    of their repeats, whose noise then shows between the runs.
    """
    values, shares, totals, counts = [], [], [], []
    for run in runs:
        mismatch = item_mismatch(first, run)
        if mismatch:
            raise UserError(f"These scores cannot be compared: {mismatch}.")
        cluster = np.empty_like(clusters_in_order_of_ids)
        cluster[np.argsort(np.asarray(run.ids), kind="stable")] = clusters_in_order_of_ids
        own_values, own_shares = run.values, run.shares()
        if len(runs) > 1:
            own_values, own_shares = own_values.mean(keepdims=True), own_shares.mean(0, keepdims=True)
        values += list(own_values)
        shares += [np.bincount(cluster, row) for row in own_shares]
        totals.append(np.bincount(cluster, run.totals.mean(0)))
        counts.append(np.bincount(cluster, run.counts))

    sizes = np.mean(counts, 0)
    factors, freedom = _jackknife(sizes)
    rows = np.array(shares) * factors  # [seeds, clusters]
    return Sample(
        values=np.array(values),
        shares=rows.mean(0),
        freedom=freedom,
        noise=float((rows - rows[0]).var(0, ddof=1).sum()) / len(rows) if len(rows) > 1 else 0.0,
        totals=np.mean(totals, 0),
        counts=sizes,
        runs=len(runs),
    )


def _jackknife(sizes: Array) -> tuple[Array, float]:
    """Return the factor from each cluster's share to the jackknife's, and the degrees of freedom.

    A large cluster pulls the mean towards itself, so its share understates its error. Leaving it out moves
    a ratio of sums by exactly its share over the part that remains. The degrees of freedom are one less than
    Kish's effective number of clusters. With equal sizes, all this is the ordinary t-test.
    """
    clusters = np.count_nonzero(sizes)
    if clusters < 2:
        return np.ones(len(sizes)), 0.0
    remaining = sizes.sum() - sizes
    weights = sizes / remaining
    effective = float(weights.sum() ** 2 / np.square(weights).sum())
    return math.sqrt((clusters - 1) / clusters) * sizes.sum() / remaining, max(effective - 1, 1.0)

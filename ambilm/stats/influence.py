"""Metrics that are no means get a score for each item here, and all their errors come from those scores.

Each function takes the predictions [items] and the answers [items]. The metrics of classes leave each item
out in turn (the jackknife). The others use their derivative by an item's weight (the influence function).
"""

from collections.abc import Callable

import numpy as np

from ambilm.stats.items import Array, ItemScores


def matthews(given: Array, right: Array) -> ItemScores:
    def statistic(classes: Array, said: Array, true: Array, hits: Array) -> Array:
        n = true.sum(1)
        spread = np.sqrt((n * n - (said * said).sum(1)) * (n * n - (true * true).sum(1)))
        return _ratio(n * hits.sum(1) - (said * true).sum(1), spread)

    return _jackknife(statistic, given, right)


def macro_f1(given: Array, right: Array) -> ItemScores:
    def statistic(classes: Array, said: Array, true: Array, hits: Array) -> Array:
        return _ratio(_ratio(2 * hits, said + true).sum(1), (said + true > 0).sum(1))

    return _jackknife(statistic, given, right)


def binary_f1(given: Array, right: Array) -> ItemScores:
    def statistic(classes: Array, said: Array, true: Array, hits: Array) -> Array:
        return np.asarray(_ratio(2 * hits, said + true) @ (classes == "1"))

    return _jackknife(statistic, given, right)


def _jackknife(
    statistic: Callable[[Array, Array, Array, Array], Array], given: Array, right: Array
) -> ItemScores:
    """Leave out each item in turn, and return the pseudo-values of `statistic`.

    It takes the classes, and how often each was predicted, right, and both [samples, classes].
    The items in one cell of the confusion matrix are alike, so one sample for each cell is enough.
    """
    classes, ids = np.unique([given, right], return_inverse=True)
    cells, cell_of_item, sizes = np.unique(
        ids[0] * len(classes) + ids[1], return_inverse=True, return_counts=True
    )
    said, true = (np.eye(len(classes))[each] for each in divmod(cells, len(classes)))  # [cells, classes]
    # The first sample has all the items, and each further one lacks an item of one cell.
    tallies = (np.vstack([sizes @ each, sizes @ each - each]) for each in (said, true, said * true))
    values = statistic(classes, *tallies)
    return ItemScores.jackknifed(values[0], values[1:][cell_of_item])


def pearson(given: Array, right: Array) -> ItemScores:
    return _correlation(given.astype(float), right.astype(float), ranked=False)


def spearman(given: Array, right: Array) -> ItemScores:
    from scipy.stats import rankdata

    return _correlation(rankdata(given.astype(float)), rankdata(right.astype(float)), ranked=True)


def _correlation(x: Array, y: Array, ranked: bool) -> ItemScores:
    if not (np.ptp(x) and np.ptp(y)):  # it counts as 0
        return ItemScores.linearised(0.0, np.zeros(len(x)))
    u, v = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    r = float(np.mean(u * v))
    influence = u * v - r * (u * u + v * v) / 2
    if ranked:  # an item also lifts the ranks of those above it
        influence += _sum_above(x, v - r * u) / x.std() + _sum_above(y, u - r * v) / y.std()
    return ItemScores.linearised(r, influence)


def _sum_above(ranks: Array, values: Array) -> Array:
    """Return for each item the sum of the `values` of those that rank higher, with ties counting half."""
    level = np.unique(ranks, return_inverse=True)[1]
    by_level = np.bincount(level, values)
    return np.asarray(by_level.sum() - by_level.cumsum() + by_level / 2)[level]


def rmse(given: Array, right: Array) -> ItemScores:
    squares = np.square(given.astype(float) - right.astype(float))
    value = float(np.sqrt(squares.mean()))
    return ItemScores.linearised(value, squares / (2 * value) if value else squares)


def _ratio(above: Array, below: Array) -> Array:
    """Divide, and give 0 where `below` is 0."""
    return np.asarray(np.divide(above, below, out=np.zeros(above.shape), where=below > 0))

"""Statistics by their plain definitions, for tests to compare with."""

import math

import numpy as np
from scipy import stats


def jackknife_interval(totals, counts):
    """The 95% interval of sum(totals) / sum(counts), from leaving out each item in turn."""
    n, ratio = len(totals), totals.sum() / counts.sum()
    left_out = np.array([np.delete(totals, i).sum() / np.delete(counts, i).sum() for i in range(n)])
    stderr = math.sqrt((n - 1) / n * np.square(left_out - ratio).sum())
    odds = counts / (counts.sum() - counts)
    return stats.t.interval(0.95, odds.sum() ** 2 / np.square(odds).sum() - 1, ratio, stderr)

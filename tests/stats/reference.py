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


def clustered_stderr(totals, counts, labels):
    """The standard error of sum(totals) / sum(counts), where the items of one label are one sample."""
    totals, counts, labels = np.asarray(totals, float), np.asarray(counts, float), np.asarray(labels)
    ratio = totals.sum() / counts.sum()
    residuals = [(totals - ratio * counts)[labels == label].sum() for label in set(labels.tolist())]
    n = len(residuals)
    return math.sqrt(n / (n - 1) * sum(each**2 for each in residuals)) / counts.sum()

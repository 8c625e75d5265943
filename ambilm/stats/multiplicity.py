"""Correcting p-values for the number of claims that are made together."""

from collections.abc import Mapping, Sequence

import numpy as np

Pair = tuple[str, str]


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return list(np.minimum(adjusted, 1.0).tolist())


def correct_rankings(rankings: Sequence[Mapping[Pair, float]]) -> list[dict[Pair, float]]:
    """Adjust the two-sided p-value of every pair in several rankings. Each begins with a pair of its leader.

    That a leader beats all its rivals is one claim, which is as doubtful as its weakest pair. So Holm's
    correction for winners counts the rankings. Any other pair is a claim of its own, and is corrected for
    all the pairs of all the rankings. A leader's pair gets the smaller of the two.
    """
    leaders = [next(iter(pairs))[0] for pairs in rankings]
    weakest = []
    for leader, pairs in zip(leaders, rankings, strict=True):
        weakest.append(max(p for (a, _), p in pairs.items() if a == leader))
    as_pairs = iter(holm([p for pairs in rankings for p in pairs.values()]))

    corrected = []
    for leader, pairs, as_winner in zip(leaders, rankings, holm(weakest), strict=True):
        adjusted = {}
        for a, b in pairs:
            as_pair = next(as_pairs)
            adjusted[a, b] = min(as_pair, as_winner) if a == leader else as_pair
        corrected.append(adjusted)
    return corrected

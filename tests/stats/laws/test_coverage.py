"""A few studies of each simulated design. The docs have the figures from more of them."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import binomtest

from tests.stats.laws.simulation import WORLDS, simulate

NOT_COVERAGE = ("refused", "power", "false crossing", "half width")


@cache
def outcomes(title):
    return simulate(WORLDS[title], 3 if WORLDS[title].budgets > 1 else 8)


def pooled(name):
    return [each for title in WORLDS for each in outcomes(title)[name]]


@pytest.mark.parametrize("title", WORLDS)
def test_intervals_cover_the_truth_and_are_seldom_refused(title):
    found = outcomes(title)
    hits = [each for name, own in found.items() if name not in NOT_COVERAGE for each in own]
    assert np.mean(hits) >= 0.9 and np.mean(found["prediction"]) >= 0.9
    assert np.mean(found["refused"]) <= 0.4


def test_equal_objectives_seldom_lead_and_a_real_multiplier_is_mostly_found():
    """The second objective differs only in its FLOPs, so an interval that misses is a false lead."""
    covers = pooled("multiplier")
    assert binomtest(covers.count(False), len(covers), 0.05, "greater").pvalue > 0.05
    assert not any(pooled("false crossing"))
    assert np.mean(pooled("power")) > 0.55 and np.median(pooled("half width")) < 0.08

"""Where a law earns an interval, and where it says what it lacks."""

from dataclasses import replace
from itertools import product

import numpy as np

from ambilm.stats.laws.law import fit_law
from ambilm.stats.laws.law_set import fit_laws
from ambilm.stats.laws.runs import Observations, Unfit
from tests.stats.laws.simulation import SIZES, TRUTH, draw_runs, true_loss


def runs(seed=0, **world):
    return draw_runs(np.random.default_rng(seed), **{"noise": 0.001} | world)


def at(points, seeds=3):
    n, d = np.array(points * seeds).T
    return Observations(n, d, true_loss(TRUTH, n, d) * np.random.default_rng(0).normal(1, 0.001, len(n)))


def test_three_sizes_give_intervals_between_them_and_none_beyond():
    law = fit_law(runs(sizes=3, budgets=1))
    near, far = law.predict(5e7), law.predict(1e9)
    assert near.loss.low < true_loss(TRUTH, 5e7, 1e9) < near.loss.high and near.no_interval is None
    assert far.loss.low is None and "a fourth size" in far.no_interval
    assert law.E.low is None and law.alpha.low is None


def test_three_token_counts_allow_a_larger_size_and_no_longer_run():
    law = fit_law(runs(budgets=3))
    assert law.predict(1e9, 1e9).loss.low and law.alpha.low and law.beta.low is None
    assert "a fourth token count" in law.predict(1e8, 3e10).no_interval


def test_three_budgets_give_no_interval_at_a_larger_one():
    grid = [(n, flops / 6 / n) for n, flops in product(SIZES, [1e18, 3e18, 1e19])]
    far = fit_law(at(grid, seeds=1)).predict(
        3e8, 3e10
    )  # although some run has that size, and some as many tokens
    assert far.extrapolated and "a fourth FLOP budget" in far.no_interval


def test_a_size_just_above_the_third_is_no_check():
    law = fit_law(at([(n, 1e9) for n in (1e7, 3e7, 1e8, 1.15e8)]))
    assert "well above the others" in law.predict(1e9).no_interval


def test_one_seed_of_four_sizes_has_no_luck_to_check_the_fourth_against():
    assert "one more size, or another seed" in fit_law(runs(seeds=1)).predict(1e9, 1e9).no_interval


def test_unchecked_laws_are_compared_within_their_runs_alone():
    observed = {"a": runs(sizes=3, budgets=1), "b": runs(1, sizes=3, budgets=1, law=TRUTH | {"A": 540})}
    within = fit_laws(observed).comparisons["a", "b"]
    assert within.leader == "a" and not within.extrapolated and within.searched[1] <= 1.01 * 6e17
    assert "a fourth size" in str(fit_laws(observed, 1e20).comparisons["a", "b"])


def test_a_rejected_form_gives_no_interval_multiplier_or_crossing():
    found = fit_laws({"a": runs(sizes=5, budgets=1), "b": runs(1, sizes=5, budgets=1, penalty=0.02)})
    law = found.laws["b"]
    assert "at the largest size" in law.form.rejection and "above" in law.form.rejection
    assert law.predict(1e10).loss.low is law.predict(1e8).loss.low is law.alpha.low is None
    assert isinstance(found.comparisons["a", "b"], Unfit) and found.laws["a"].form.rejection is None


def test_a_size_in_the_middle_that_is_off_the_curve_rejects_the_form():
    data = runs(sizes=5, budgets=1)
    bumped = replace(data, loss=data.loss * np.where(data.parameters == 3e7, 1.02, 1))
    assert "means over seeds" in fit_law(bumped).form.rejection


def test_size_and_tokens_that_interact_as_in_kaplans_form_reject_it():
    data = runs()
    loss = ((8.8e13 / data.parameters) ** (0.076 / 0.095) + 5.4e13 / data.tokens) ** 0.095
    assert fit_law(replace(data, loss=loss * data.loss / runs(noise=0).loss)).form.rejection

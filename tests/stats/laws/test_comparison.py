"""Multipliers and crossings against searches on the true laws."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq

from ambilm.stats.laws.comparison import compare_laws
from ambilm.stats.laws.law import fit_law
from ambilm.stats.laws.law_set import fit_laws
from ambilm.stats.laws.runs import Unfit
from tests.stats.laws.simulation import (
    RIVAL,
    TRUTH,
    World,
    draw_runs,
    searched_budget,
    searched_optimum,
    true_loss,
)


def fitted(law=TRUTH, seed=0, cost=6, noise=0, **design):
    data = draw_runs(np.random.default_rng(seed), law, noise=noise, **design)
    return fit_law(replace(data, flops=cost * data.parameters * data.tokens), stream=seed)


@pytest.mark.parametrize("budgets", [1, 4])
def test_an_objective_whose_tokens_cost_twice_as_much_needs_twice_the_compute(budgets):
    cheap, dear = fitted(budgets=budgets), fitted(cost=12, budgets=budgets)
    found = compare_laws(cheap, dear, 1e18)
    assert found.multiplier.value == pytest.approx(2) and not found.extrapolated and not found.crossings
    assert compare_laws(dear, cheap).multiplier.value == pytest.approx(0.5)
    assert compare_laws(cheap, dear, 1e22).extrapolated


def test_the_multiplier_is_what_a_search_finds():
    loss = searched_optimum(TRUTH, 1e20)[1]
    needed = searched_budget(lambda flops: searched_optimum(RIVAL, flops)[1], loss)
    found = compare_laws(fitted(), fitted(RIVAL), 1e20)
    assert (found.loss, found.multiplier.value) == pytest.approx((loss, needed / 1e20), rel=1e-4)


def test_a_loss_below_the_others_floor_is_out_of_reach():
    found = compare_laws(fitted(), fitted(TRUTH | {"E": 3}))
    assert found.multiplier.low == np.inf and found.extrapolated


@pytest.mark.parametrize(("floor", "beyond"), [(1.6, False), (1.72, True)])
def test_the_crossing_is_where_a_search_finds_it(floor, beyond):
    late = TRUTH | {"E": floor, "B": 2900}

    def gap(log_flops):
        return searched_optimum(TRUTH, np.exp(log_flops))[1] - searched_optimum(late, np.exp(log_flops))[1]

    flops = np.exp(brentq(gap, 35, 60))
    [crossing] = compare_laws(fitted(), fitted(late)).crossings
    assert crossing.flops == pytest.approx(flops, rel=1e-3)
    assert (crossing.better_above, crossing.extrapolated) == ("b", beyond)
    [noisy] = compare_laws(fitted(noise=3e-4), fitted(late, seed=1, noise=3e-4)).crossings
    assert flops / 10 < noisy.low < flops < noisy.high < flops * 10


def test_two_laws_luck_in_training_does_not_cancel():
    runs = draw_runs(np.random.default_rng(0), sizes=5, budgets=1, seeds=1)
    found = fit_laws({"a": runs, "b": runs}, 1e18).comparisons["a", "b"].multiplier
    assert found.value == pytest.approx(1) and found.low < 0.9 and found.high > 1.1


def test_items_that_are_hard_for_both_cancel_and_those_that_favour_one_do_not():
    def compared(item_noise):
        rng = np.random.default_rng(0)
        world = World(sizes=5, budgets=1, noise=1e-4, item_noise=item_noise)
        difficulty = 0.1 * rng.standard_normal(50)
        found = fit_laws({name: world.draw(rng, difficulty=difficulty) for name in "ab"}, 1e18)
        loss, multiplier = found.laws["a"].predict(flops=1e18).loss, found.comparisons["a", "b"].multiplier
        return loss.high / loss.low, multiplier.high / multiplier.low

    (loss, alike), (_, unlike) = compared(1e-6), compared(0.005)
    assert loss > 1.04 and alike < 1.03 and unlike > 1.4


def test_equal_objectives_that_cross_by_chance_get_no_interval():
    pairs = [(fitted(seed=seed, noise=0.005), fitted(seed=seed + 9, noise=0.005)) for seed in range(3)]
    crossings = [each for pair in pairs for each in compare_laws(*pair).crossings]
    assert crossings and all(each.low is None or each.high is None for each in crossings)


def test_laws_at_one_token_count_compare_with_each_other_only():
    a, b = fitted(budgets=1), fitted(RIVAL, budgets=1)
    found = compare_laws(a, b)
    size = found.flops / 6e9
    assert 1.8e8 < size < size * found.multiplier.value < 3.03e8 and not found.extrapolated
    assert true_loss(RIVAL, size * found.multiplier.value, 1e9) == pytest.approx(true_loss(TRUTH, size, 1e9))
    with pytest.raises(Unfit, match="single token count"):
        compare_laws(a, fitted())

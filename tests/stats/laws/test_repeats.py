"""Repeated data, against Muennighoff et al.'s formula written out and against searches."""

from dataclasses import replace

import numpy as np
import pytest

from ambilm.stats.laws.law import fit_law
from ambilm.stats.laws.law_set import fit_laws
from ambilm.stats.laws.repeats import Repeats, Source
from ambilm.stats.laws.runs import Unfit
from tests.stats.laws.simulation import TRUTH, draw_runs, searched_budget, searched_optimum, true_loss, worth

UNIQUE = 1e11 / 16


def runs(**world):
    return draw_runs(np.random.default_rng(0), **{"budgets": 5, "seeds": 2, "noise": 0, "passes": 16} | world)


def test_each_corpus_of_a_mix_is_discounted_by_its_own_passes():
    repeats = Repeats.on((Source(0.9, 1e12), Source(0.1, 1e8)), 1e11)
    assert repeats.worth(1 / 15) * 1e11 == pytest.approx(9e10 + worth(1e10, 1e8, 15))
    slope = (repeats.worth(0.1 + 1e-6) - repeats.worth(0.1 - 1e-6)) / 2e-6
    assert repeats.worth_slope(0.1) == pytest.approx(slope, rel=1e-5)
    assert repeats.passes == pytest.approx(100) and not repeats.are_slight


def test_each_objective_gets_its_own_r_star_and_they_are_compared_on_the_runs_corpus():
    def curve(r_star):
        return lambda flops: searched_optimum(TRUTH, flops, discount=lambda d: worth(d, UNIQUE, r_star))[1]

    observed = {"causal": runs(), "diffusion": runs(r_star=500)}
    found = fit_laws(observed, 1e21)
    for law, r_star in zip(found.laws.values(), (15.39, 500), strict=True):
        assert {name: each.value for name, each in law.values.items()} == pytest.approx(
            TRUTH | {"R_star": r_star}, rel=1e-3
        )
        assert law.predict(flops=1e21).loss.value == pytest.approx(curve(r_star)(1e21), rel=1e-5)
        assert law.on_corpus(1e15).predict(1e9, 1e12).loss.value == pytest.approx(true_loss(TRUTH, 1e9, 1e12))
        assert law.on_corpus(1e15).predict(1e8, 1e11).extrapolated == (r_star < 1000)
    needed = searched_budget(curve(500), curve(15.39)(1e21))
    assert found.comparisons["causal", "diffusion"].multiplier.value == pytest.approx(needed / 1e21, rel=1e-3)


def test_an_r_star_near_its_bound_does_not_push_the_exponents_interval_to_one_side():
    law = fit_law(runs(r_star=500, noise=0.003))
    low, high = np.quantile(law.draws.beta, [0.03, 0.97])
    assert law.beta.low <= low < TRUTH["beta"] < high <= law.beta.high


def test_two_passes_need_no_r_star_and_the_intervals_allow_for_any_plausible_one():
    for r_star in (6, 100):
        law = fit_law(runs(budgets=4, passes=1.9, r_star=r_star, noise=1e-4))
        far = law.predict(1e9, 1e11).loss
        assert law.R_star is None and far.low < true_loss(TRUTH, 1e9, 1e11) < far.high < far.low * 1.03


def test_at_one_token_count_the_repeats_are_part_of_e_and_say_nothing_of_other_data():
    law = fit_law(runs(budgets=1))
    assert law.predict(1e9).loss.value == pytest.approx(true_loss(TRUTH, 1e9, worth(1e9, 1e9 / 16, 15.39)))
    with pytest.raises(Unfit, match="do not show what repeats are worth"):
        law.on_corpus(1e12).predict(1e9)


def test_runs_that_cannot_tell_what_repeats_are_worth_give_no_law():
    with pytest.raises(Unfit, match=r"up to 16 times.* a fourth token count"):
        fit_law(runs(budgets=3))
    with pytest.raises(Unfit, match=r"cannot tell what that is worth.* more seeds"):
        fit_law(runs(budgets=4, passes=2.5, noise=0.02))
    fixed = runs(budgets=1)
    with pytest.raises(Unfit, match="the same corpus for all"):
        fit_law(replace(fixed, corpora=[(Source(1, n * 10),) for n in fixed.parameters]))


def test_the_token_count_that_fits_r_star_is_not_also_the_check():
    assert "one more token count" in fit_law(runs(budgets=4)).predict(1e8, 1e11).no_interval

"""The law against Epoch AI's published fit, scipy's optimiser, brute-force searches and known truths."""

import csv
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import huber, logsumexp

from ambilm.stats.laws.law import fit_law
from ambilm.stats.laws.luck import draw_luck
from ambilm.stats.laws.runs import Observations, Unfit
from ambilm.stats.laws.solver import Solver
from tests.paths import PUBLIC_DATA
from tests.stats.laws.simulation import TRUTH, draw_runs, searched_optimum, true_loss

CHINCHILLA = PUBLIC_DATA / "chinchilla" / "svg_extracted_data.csv"


def runs(seed=0, **design):
    return draw_runs(np.random.default_rng(seed), **{"knows_seeds": False} | design)


def width(estimate):
    return estimate.high - estimate.low


@pytest.mark.skipif(not CHINCHILLA.is_file(), reason="the public data files are not beside the repository")
def test_epochs_fit_of_the_chinchilla_runs():
    rows = sorted(csv.DictReader(CHINCHILLA.read_text().splitlines()), key=lambda row: float(row["loss"]))[
        :-5
    ]
    n, flops, loss = (
        np.array([float(row[key]) for row in rows]) for key in ("Model Size", "Training FLOP", "loss")
    )
    law = fit_law(Observations(n, flops / 6 / n, loss))
    published = {"E": 1.817, "A": 477.8, "B": 2144, "alpha": 0.3473, "beta": 0.3672}
    assert {name: getattr(law, name).value for name in published} == pytest.approx(published, rel=0.01)
    for name, (low, high) in {"E": (1.77, 1.87), "alpha": (0.317, 0.373), "beta": (0.331, 0.415)}.items():
        ours = getattr(law, name)
        assert (ours.low, ours.high) == pytest.approx((low, high), abs=0.1 * (high - low))
    # The largest of those runs lie above the curve of the rest, so Chinchilla's own budget gets no interval.
    far = law.predict(flops=5.76e23)
    assert far.parameters.value == pytest.approx(73e9, rel=0.01) and far.loss.low is None
    assert "at the largest size" in law.form.rejection


def test_every_resample_is_fitted_as_well_as_scipy_fits_it_from_several_starts():
    data = runs(noise=0.01, budgets=3)
    x, log_loss = np.log([data.parameters, data.tokens]), np.log(data.loss)
    x, log_loss = x - x.mean(1, keepdims=True), log_loss - log_loss.mean()
    counts = np.random.default_rng(0).multinomial(36, np.full(36, 1 / 36), 4).astype(float)

    def cost(values, weights):
        e, a, b, alpha, beta = values
        fitted = logsumexp([a - alpha * x[0], b - beta * x[1], np.full(36, e)], axis=0)
        return weights @ huber(1e-3, fitted - log_loss)

    for ours, weights in zip(Solver(x).refit(np.tile(log_loss, (4, 1)), counts), counts, strict=True):
        options = {"ftol": 1e-15, "gtol": 1e-12}
        found = [
            minimize(cost, [-1, -1, -1, p, p], (weights,), "L-BFGS-B", options=options) for p in (0.2, 0.6)
        ]
        best = min(found, key=lambda each: each.fun)
        assert cost([*np.log(ours[:3]), *ours[3:]], weights) <= best.fun * (1 + 1e-7)
        assert ours[3:] == pytest.approx(best.x[3:], rel=0.01)


def test_exact_points_give_their_law_and_hoffmanns_optimum():
    law = fit_law(runs(noise=0))
    assert {name: getattr(law, name).value for name in TRUTH} == pytest.approx(TRUTH, rel=1e-5)
    _, a, b, alpha, beta = TRUTH.values()
    size = (alpha * a / (beta * b)) ** (1 / (alpha + beta)) * (1e21 / 6) ** (beta / (alpha + beta))
    best = law.predict(flops=1e21)
    assert (best.parameters.value, best.tokens.value) == pytest.approx((size, 1e21 / 6 / size), rel=1e-4)
    assert (
        best.extrapolated and not law.predict(5e7, 2e9).extrapolated and law.predict(5e7, 6e10).extrapolated
    )
    for named in ({"parameters": 1e9, "flops": 6e20}, {"tokens": 1e11, "flops": 6e20}):
        assert law.predict(**named).loss.value == pytest.approx(true_loss(TRUTH, 1e9, 1e11), rel=1e-5)


def test_one_diverged_run_barely_moves_the_fit():
    data = runs(noise=0)
    data.loss[7] *= 2
    assert fit_law(data).alpha.value == pytest.approx(TRUTH["alpha"], rel=0.01)


@pytest.mark.parametrize("flops", [1e15, 3e17, 1e18, 1e19, 1e23])
def test_the_optimum_uses_the_runs_own_flops(flops):
    def cost(n):  # attention and the head weigh more in a small model, and beyond the runs nothing is known
        return 6 * n * (np.clip(n, 1e7, 3e8) / 3e8) ** -0.3

    data = runs(noise=0)
    law = fit_law(replace(data, flops=cost(data.parameters) * data.tokens, corpora=[()] * 48))
    best = law.predict(flops=flops)
    assert (best.parameters.value, best.loss.value) == pytest.approx(
        searched_optimum(TRUTH, flops, cost), 1e-3
    )
    assert law.draws.flops_to_reach(np.array([[best.loss.value]]))[0, 0] == pytest.approx(flops, rel=1e-6)
    assert not law.notes


def test_the_largest_size_is_held_out():
    data = runs(noise=0)
    largest = data.parameters == 3e8
    clean = data.loss[largest].mean()
    data.loss[largest] *= 1.05
    held = fit_law(data).held_out
    assert tuple(vars(held).values()) == pytest.approx((3e8, 1.05 * clean, clean, 0.05 / 1.05), rel=1e-4)
    three = fit_law(runs(sizes=3))
    assert three.held_out is None and "needs a fourth size" in three.notes[0]


def test_one_token_count_gives_a_law_in_size_that_speaks_of_no_other_count():
    law = fit_law(runs(noise=0, sizes=5, budgets=1, seeds=1))
    assert (law.B, law.beta, law.fixed_tokens) == (None, None, 1e9)
    assert (law.E.value, law.alpha.value) == pytest.approx((true_loss(TRUTH, np.inf, 1e9), 0.35), rel=1e-5)
    for named in ({"parameters": 7e9}, {"flops": 6 * 7e9 * 1e9}):
        assert law.predict(**named).loss.value == pytest.approx(true_loss(TRUTH, 7e9, 1e9), rel=1e-5)
    for named in ({"tokens": 2e9}, {"flops": 6 * 7e9 * 2e9}):
        with pytest.raises(Unfit, match="says nothing about 2B"):
            law.predict(7e9, **named)


def test_the_order_of_the_runs_changes_nothing():
    data = runs(trunk_noise=0.01, knows_seeds=True)
    backwards = Observations(
        data.parameters[::-1], data.tokens[::-1], data.loss[::-1], seeds=data.seeds[::-1]
    )
    a, b = fit_law(data), fit_law(backwards)
    assert (a.E, a.beta) == (b.E, b.beta)


def test_copies_of_a_run_from_one_trunk_do_not_narrow_the_intervals(monkeypatch):
    class SameDraws:
        """Equal requests get equal numbers, so that the two widths do not differ by their 500 draws."""

        def chisquare(self, degrees, shape):
            return np.random.default_rng([0, degrees]).chisquare(degrees, shape)

        def standard_normal(self, shape):
            return np.random.default_rng([1, *shape]).standard_normal(shape)

    monkeypatch.setattr(
        "ambilm.stats.laws.estimation.draw_luck", lambda *of: draw_luck(*of[:-1], SameDraws())
    )
    data = runs(sizes=5, budgets=1, knows_seeds=True)
    n, d, loss, seeds = (np.tile(each, 4) for each in (data.parameters, data.tokens, data.loss, data.seeds))

    def within(observed):
        return width(fit_law(observed).predict(1e8).loss)

    alone = within(data)
    assert within(Observations(n, d, loss, seeds=seeds)) == pytest.approx(alone, rel=1e-3)
    monkeypatch.undo()
    assert within(Observations(n, d, loss)) < 0.8 * within(data)


def test_a_seed_for_every_run_is_as_good_as_none():
    data = runs(sizes=5, budgets=1)
    assert fit_law(replace(data, seeds=np.arange(15))).alpha == fit_law(data).alpha


def test_intervals_within_the_runs_are_not_much_wider_than_the_fits_scatter():
    estimates = [fit_law(runs(seed, sizes=5, budgets=1)).predict(5e8).loss for seed in range(15)]
    scatter = 2 * 1.96 * np.std([each.value for each in estimates], ddof=1)
    widths = [width(each) for each in estimates if each.low]
    assert len(widths) >= 14 and 0.7 < np.median(widths) / scatter < 1.8


def test_values_at_a_bound_and_flops_that_size_does_not_explain_are_noted():
    data = runs(law=TRUTH | {"E": -0.3})
    flops = 6 * data.parameters * data.tokens * np.resize([1, 1, 2], 48)
    notes = " ".join(fit_law(replace(data, flops=flops)).notes)
    assert "E is at its bound of 0" in notes and "do not follow from the size" in notes


GRID = list(product([1e7, 3e7, 1e8, 3e8], [1e9, 3e9, 1e10]))
LADDER = np.geomspace(1e7, 1e9, 8)


@pytest.mark.parametrize(
    ("points", "loss", "missing"),
    [
        ([], None, "needs 3 sizes.* has 0"),
        (GRID[:6] * 3, None, "needs 3 sizes.* has 2"),
        ([point for point in GRID if point[1] < 1e10], None, "needs 3 token counts.* has 2"),
        (GRID[::3], None, "needs 5 runs.* has 4"),
        (GRID[:5] + GRID[6:7], None, "needs 7 runs.* has 6"),
        ([GRID[index] for index in (0, 2, 4, 6)] * 3, None, "needs 5 different pairs.* has 4"),
        ([(n, 20 * n) for n in LADDER], None, "cannot be told apart"),
        ([(n, 1e18 / n) for n in LADDER], None, "cannot be told apart"),
        (GRID, lambda n, d: 3 + 0 * n, "does not fall with size"),
        (GRID, lambda n, d: 1 / true_loss(TRUTH, n, d), "does not fall with size"),
        (GRID, lambda n, d: true_loss(TRUTH, n, 1e19 / d), "does not fall with tokens"),
        (GRID, lambda n, d: true_loss(TRUTH, 1e8, d) + (n == 1e7), "alpha is at its bound of 3"),
        (GRID[::3] * 2, lambda n, d: 3 + 0.01 * (n < 2e8) + np.repeat([0, 0.1], 4), "more than its noise"),
        (GRID, lambda n, d: np.where(n == 1e7, np.nan, 3), "every loss must be a positive number"),
    ],
)
def test_a_fit_that_the_points_cannot_support_is_refused_with_what_is_missing(points, loss, missing):
    n, d = np.reshape(points, (-1, 2)).T
    with pytest.raises(Unfit, match=missing):
        fit_law(Observations(n, d, loss(n, d) if loss else true_loss(TRUTH, n, d)))


def test_three_trunks_say_nothing_of_the_noise():
    with pytest.raises(Unfit, match="needs 4 runs that share no training"):
        fit_law(runs(sizes=3, seeds=1, knows_seeds=True))


def test_an_isoflop_minimum_comes_from_the_law_and_is_refused_at_the_edge():
    n, flops = np.array(list(product([2e7, 4e7, 8e7, 16e7], [1e16, 1e18, 1e20]))).T
    law = fit_law(Observations(n, flops / 6 / n, true_loss(TRUTH, n, flops / 6 / n)))
    assert law.isoflop_minimum(1e18).parameters.value == pytest.approx(searched_optimum(TRUTH, 1e18)[0], 1e-4)
    for budget, missing in ((1e16, "a size below 20M"), (1e20, "a size above 160M"), (1e19, "and has 0")):
        with pytest.raises(Unfit, match=missing):
            law.isoflop_minimum(budget)

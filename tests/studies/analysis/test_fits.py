import numpy as np
import pytest
from scipy import stats

from ambilm.studies.analysis.fits import Unfit, fit_power_law, mean_interval

SIZES = np.array([125e6, 355e6, 1.3e9, 2.7e9, 6.7e9])


@pytest.mark.parametrize("exponent", [-0.076, -0.34, 0.5])
def test_exact_points_give_their_law(exponent):
    law = fit_power_law(SIZES, 7 * SIZES**exponent)
    assert (law.coefficient, law.low, law.exponent, law.high) == pytest.approx((7, *[exponent] * 3))


def test_noisy_points_give_scipys_regression():
    y = 7 * SIZES**-0.1 * np.random.default_rng(0).lognormal(0, 0.05, 5)
    law, reference = fit_power_law(SIZES, y), stats.linregress(np.log(SIZES), np.log(y))
    assert (law.exponent, law.r_squared) == pytest.approx((reference.slope, reference.rvalue**2))


@pytest.mark.parametrize("x", [SIZES[:3], SIZES, np.repeat(SIZES, 3)], ids=len)
def test_the_interval_holds_the_true_exponent_about_as_often_as_it_says(x):
    rng = np.random.default_rng(1)
    laws = [fit_power_law(x, 7 * x**-0.076 * rng.lognormal(0, 0.02, len(x))) for _ in range(400)]
    assert 0.92 <= np.mean([law.low <= -0.076 <= law.high for law in laws]) <= 0.99


@pytest.mark.parametrize(
    ("x", "y", "reason"),
    [
        ([1, 10], [2, 1], "there are 2"),
        ([100, 101, 102, 1000, 1001, 1002], [3, 3, 3, 2, 2, 2], "there are 2"),
        ([1, 10, 100], [2, 1, 0], "positive"),
        ([1, 10, 100], [2, 1, np.nan], "positive"),
    ],
)
def test_too_little_is_not_fitted(x, y, reason):
    with pytest.raises(Unfit, match=reason):
        fit_power_law(x, y)


def test_the_interval_over_seeds_is_students():
    values = [20.0, 21.5, 19.0]
    mean, reach = mean_interval(values)
    assert (mean - reach, mean + reach) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert mean_interval([20.0]) == (20.0, None)

"""Verdicts and intervals: against scipy where it has the test, and by simulation where it has not."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from ambilm.errors import UserError
from ambilm.stats.items import ItemScores
from ambilm.stats.multiplicity import correct_rankings, holm
from ambilm.stats.paired import against_baseline, compare_objectives, contrasts, estimate
from tests.stats.reference import jackknife_interval

ITEMS = 60
# The standard errors that a run's mean owes to its seed, to items that suit its objective, and to noise.
MIXES = {
    "seeds": (1, 0, 0.1),
    "items": (0.05, 1, 0.1),
    "noise": (0, 0, 1),
    "seeds and items": (1, 0.4, 0.1),
    "all": (1, 1, 1),
}


def run(totals, counts=1, **more):
    return replace(ItemScores.of(totals, counts), ids=np.arange(len(totals)), **more)


def versus(a, b, higher_is_better=True):
    return compare_objectives({"a": a, "b": b}, higher_is_better=higher_is_better)["a", "b"]


def simulate(rng, mix, means, seeds, binary=False):
    """An objective for each of the true `means`, on one sample of items of which some are hard for all."""
    by_seed, by_item, noise = MIXES[mix]
    hardness, found = rng.normal(size=ITEMS) * 2, {}
    for name, (mean, count) in enumerate(zip(means, seeds, strict=True)):
        per_item = hardness + by_item * rng.normal(size=ITEMS) + noise * rng.normal(size=(count, ITEMS))
        scores = mean + by_seed * rng.normal(size=(count, 1)) + per_item * math.sqrt(ITEMS)
        found[name] = [run(row > 0 if binary else row) for row in scores]
    return found


def rate_of_verdicts(mix, means, seeds, times, binary=False):
    """The share of studies with any verdict, and the share whose first interval covers the true gap."""
    rng, decided, covered = np.random.default_rng(0), 0, 0
    for _ in range(times):
        found = compare_objectives(simulate(rng, mix, means, seeds, binary), higher_is_better=True)
        decided += any(each.verdict != "undecided" for each in found.values())
        covered += found[0, 1].low <= means[0] - means[1] <= found[0, 1].high
    return decided / times, covered / times


@pytest.mark.parametrize(("mix", "binary"), [*((mix, False) for mix in MIXES), ("all", True)])
def test_equal_objectives_with_three_seeds_seldom_get_a_verdict(mix, binary):
    assert rate_of_verdicts(mix, [0, 0], [3, 3], 400, binary)[0] <= 0.05
    assert rate_of_verdicts(mix, [0] * 6, [3] * 6, 80, binary)[0] <= 0.05


@pytest.mark.parametrize("mix", MIXES)
def test_a_real_gap_is_covered_and_found(mix):
    by_seed, by_item, noise = MIXES[mix]
    stderr = math.sqrt(2 * (by_item**2 + (by_seed**2 + noise**2) / 3))
    decided, covered = rate_of_verdicts(mix, [4 * stderr, 0], [3, 3], 150)
    assert decided >= 0.7 and covered >= 0.9


@pytest.mark.parametrize("seeds", [(1, 3), (2, 5)])
def test_unequal_numbers_of_seeds_keep_the_coverage(seeds):
    assert rate_of_verdicts("seeds", [0, 0], seeds, 300)[1] >= 0.93


@pytest.mark.parametrize("mix", ["seeds", "all"])
def test_an_error_bar_covers_the_true_mean(mix):
    rng = np.random.default_rng(0)
    bars = [estimate(simulate(rng, mix, [7], [3])[0]) for _ in range(300)]
    assert 0.9 <= np.mean([bar.low <= 7 <= bar.high for bar in bars]) < 0.995


def test_one_seed_is_the_paired_t_test_in_any_order_of_items():
    rng = np.random.default_rng(0)
    a = rng.normal(size=500)
    b, order = a + rng.normal(0.1, 0.5, size=500), rng.permutation(500)
    found, expected = versus([run(a)], [replace(run(b[order]), ids=order)]), stats.ttest_rel(a, b)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert found.p_value == pytest.approx(expected.pvalue) and found.one_seed
    assert found.detectable == pytest.approx(2.8 * stats.sem(a - b), rel=0.005)
    assert (found.verdict, versus([run(a)], [run(b)], higher_is_better=False).verdict) == ("b", "a")


def test_seeds_that_differ_only_by_a_shift_give_welchs_test():
    items, a, b = np.random.default_rng(0).normal(size=50), [1.0, 1.4, 2.1], [0.2, 0.3, 0.5]
    found = versus([run(items + shift) for shift in a], [run(items + shift) for shift in b])
    expected = stats.ttest_ind(a, b, equal_var=False)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert found.p_value == pytest.approx(expected.pvalue) and not found.one_seed

    lone = versus([run(items + a[0])], [run(items + shift) for shift in b])
    assert lone.p_value == pytest.approx(stats.ttest_ind(a[:1], b).pvalue) and lone.one_seed
    tuned = [replace(run(items), totals=items + np.array(shifts)[:, None]) for shifts in (a, b)]
    repeats = versus(tuned[:1], tuned[1:])
    assert repeats.p_value == pytest.approx(expected.pvalue) and repeats.one_seed


def test_a_cluster_counts_once():
    a, b = np.random.default_rng(0).normal(size=(2, 30))
    found = versus(*([run(each.repeat(4), clusters=np.arange(30).repeat(4))] for each in (a, b)))
    assert found.p_value == pytest.approx(stats.ttest_rel(a, b).pvalue)


def test_a_difference_of_perplexities_has_the_bootstraps_interval():
    rng = np.random.default_rng(0)
    tokens = rng.integers(5, 400, size=600)
    a = tokens * rng.normal(3, 0.4, size=600) + 30
    b = a + tokens * rng.normal(0.2, 0.1, size=600)

    def gap(a, b, tokens, axis=-1):
        return np.exp(a.sum(axis) / tokens.sum(axis)) - np.exp(b.sum(axis) / tokens.sum(axis))

    found = versus([run(a, tokens, exponential=True)], [run(b, tokens, exponential=True)])
    expected = stats.bootstrap((a, b, tokens), gap, paired=True, n_resamples=3000, random_state=rng)
    assert found.difference == pytest.approx(gap(a, b, tokens))
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.03)


def test_holm_by_hand_and_in_the_verdicts():
    assert holm([0.04, 0.01, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])
    noise = stats.zscore(np.random.default_rng(0).normal(size=400))
    scores = {"a": [run(noise + 0.11)], "b": [run(noise * 0)], "c": [run(noise * 3)]}
    assert versus(scores["a"], scores["b"]).verdict == "a"
    among_three = compare_objectives(scores, higher_is_better=True)["a", "b"]
    assert among_three.verdict == "undecided" and among_three.p_holm == pytest.approx(3 * among_three.p_value)


def test_a_baseline_is_the_one_sample_t_test():
    hits = np.random.default_rng(0).random(200) < 0.4
    found, expected = (
        against_baseline([run(hits)], 0.25, higher_is_better=True),
        stats.ttest_1samp(hits, 0.25),
    )
    assert found.verdict == "a" and found.p_value == pytest.approx(expected.pvalue)
    assert against_baseline([run(hits)], 0.38, higher_is_better=True).verdict == "undecided"
    bar = estimate([run(hits)])
    assert (bar.low, bar.high, bar.stderr) == pytest.approx(
        (*expected.confidence_interval(), stats.sem(hits))
    )


def test_too_little_evidence_gives_no_verdict():
    wins = versus([run([1] * 4 + [0] * 19)], [run([0] * 23)])
    assert wins.verdict == "undecided" and wins.low == 0
    assert wins.p_value == pytest.approx(stats.binomtest(4, 4).pvalue)
    same = versus([run([1, 0] * 9)] * 3, [run([1, 0] * 9)] * 3)
    assert (same.low, same.high, same.p_value, same.detectable) == (0, 0, 1, math.inf)
    alone = versus([run([5])], [run([1])])
    assert (alone.difference, alone.low, alone.high, alone.verdict) == (4, -math.inf, math.inf, "undecided")


def test_other_items_are_refused():
    with pytest.raises(UserError, match=r"different items \(3 and 3, with 2 in common\)"):
        versus([run([1, 2, 3])], [replace(run([1, 2, 3]), ids=np.array([0, 1, 9]))])
    with pytest.raises(UserError, match=r"\(3 and 2, with 2 in common\)"):
        versus([replace(run([1, 2, 1]), ids=np.array([0, 1, 0]))], [run([1, 2])])


def test_uneven_documents_are_left_out_one_at_a_time():
    rng = np.random.default_rng(0)
    tokens = np.ceil(500 * np.exp(1.5 * rng.normal(size=20)))
    a, b = tokens * rng.normal(3, 0.3, size=(2, 20))
    expected = jackknife_interval(a - b, tokens)
    found, bar = versus([run(a, tokens)], [run(b, tokens)]), estimate([run(a - b, tokens)])
    assert (found.low, found.high) == pytest.approx(expected)
    assert (bar.low, bar.high) == pytest.approx(expected)


@pytest.mark.parametrize("clusters", [None, np.arange(120)])
def test_copies_of_an_item_count_once_whatever_their_clusters(clusters):
    a, b = np.random.default_rng(0).normal(size=(2, 30))
    copied = [replace(run(each.repeat(4)), ids=np.arange(30).repeat(4), clusters=clusters) for each in (a, b)]
    assert versus(copied[:1], copied[1:]).p_value == pytest.approx(stats.ttest_rel(a, b).pvalue)


def test_a_baseline_with_item_scores_is_the_paired_t_test():
    majority = np.arange(200) < 85  # the commonest label in training is the rarer one here
    other_label = run(~majority)
    assert against_baseline([other_label], 0.425, higher_is_better=True).verdict == "a"

    expected = stats.ttest_rel(1.0 * ~majority, 1.0 * majority)
    paired = against_baseline([other_label.with_baseline(majority)], 0.425, higher_is_better=True)
    at_its_worst = against_baseline([other_label], 0.425, higher_is_better=True, varies=True)
    assert paired.p_value == pytest.approx(expected.pvalue) == at_its_worst.p_value


def test_an_error_bar_with_few_hits_reaches_wilsons():
    for hits in (0, 2):
        bar = estimate([run(np.arange(80) < hits)])
        thrice = estimate([replace(run(np.arange(80).repeat(3) < hits), ids=np.arange(80).repeat(3))])
        assert thrice.high == pytest.approx(bar.high)
        assert bar.high == pytest.approx(stats.binomtest(hits, 80).proportion_ci(method="wilson").high, 1e-4)


def test_a_winner_is_one_claim_and_every_other_pair_is_one_of_all():
    three = {("a", "b"): 0.02, ("a", "c"): 0.001, ("b", "c"): 0.03}
    first, second = correct_rankings([three, {("b", "a"): 0.5}])
    assert first == pytest.approx({("a", "b"): 0.04, ("a", "c"): 0.004, ("b", "c"): 0.06})
    assert second == {("b", "a"): 0.5}


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_of_several_sizes_pays_for_its_choice_and_must_beat_every_size(sign):
    def seeds(*shifts):
        return [run(sign * (np.arange(50.0) + shift)) for shift in shifts]

    best, steady, erratic = (5.0, 5.2, 5.5), (4.0, 4.1, 4.3), (2.0, 3.5, 5.1)
    sizes = {"a": [seeds(1, 2, 3), seeds(*best), seeds(0, 1, 2)], "b": [seeds(*steady), seeds(*erratic)]}
    [found] = contrasts(sizes, higher_is_better=sign > 0).values()
    weakest = stats.ttest_ind(best, erratic, equal_var=False)
    assert sign * found.difference == pytest.approx(np.mean(best) - np.mean(steady))
    assert found.p_value == pytest.approx(3 * weakest.pvalue)
    assert min(sign * found.low, sign * found.high) == pytest.approx(
        weakest.confidence_interval(1 - 0.05 / 3).low
    )


def test_the_seeds_that_a_gap_needs_are_those_of_the_t_tests_power():
    items, shifts = np.random.default_rng(0).normal(size=50), np.array([-1.0, 0.0, 1.0])
    sides = {"a": [[run(items + shift + 1) for shift in shifts]], "b": [[run(items + s) for s in shifts]]}
    [found] = contrasts(sides, higher_is_better=True).values()

    def power(seeds):
        freedom = 2 * seeds - 2
        return stats.nct.sf(stats.t.ppf(0.975, freedom), freedom, math.sqrt(seeds / 2))

    needed = found.seeds_needed(1)
    assert power(needed - 1) < 0.8 <= power(needed) and found.seeds_needed(10) > needed

"""Choosing and widening, on made-up predictions that go through the real scoring and summary."""

import math

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.choosing import choosers
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.items import Item
from ambilm.finetuning.scoring import ScoredItems, score_trial
from ambilm.finetuning.summary import summarise
from ambilm.stats.paired import estimate

RTE_ITEMS = 277


def split(count, name="dev"):
    """Items whose labels are 0 and 1 in turn."""
    items = [Item("", (f"{name} {index}",), (str(index % 2),)) for index in range(count)]
    return ScoredItems.of(TASKS["sst2"], items[:2], items, range(count))


def search(splits, is_right, **grid):
    """Run a grid to its end. `is_right(trial, split)` says which items a trial gets right."""
    one = {"attention": "causal", "batch": 16, "seed": 0}
    config, outcomes, predicted = FinetuneConfig(task="sst2", data="unread", **one | grid), {}, {}
    while waiting := [
        trial for trial in choosers(config, outcomes)["whole"].trials() if trial not in outcomes
    ]:
        for trial in waiting:
            predicted[trial] = {}
            for name, scored in splits.items():
                labels = np.arange(len(scored.split)) % 2
                predicted[trial][name] = (
                    np.where(is_right(trial, name), labels, 1 - labels).astype(str).tolist()
                )
            outcomes[trial] = trial._asdict() | score_trial(splits, predicted[trial])
    return summarise(config, outcomes, splits, lambda trial, name: predicted[trial][name])


def share_right(scored, share):
    """That share of the items of each half."""
    right = np.zeros(len(scored.split), bool)
    for half in scored.halves:
        right[half.places[: round(share * len(half.places))]] = True
    return right


def by_rate(accuracy, count=1000, **grid):
    dev = split(count)
    metrics, details = search({"dev": dev}, lambda trial, _: share_right(dev, accuracy(trial)), **grid)
    return metrics, details, sorted({row["lr"] for row in details["grid"]})


@pytest.mark.parametrize(("widen", "studies"), [(0, 200), (6, 60)])
def test_the_best_of_twelve_coin_flips_is_no_longer_high(widen, studies):
    splits, rng = {"dev": split(RTE_ITEMS)}, np.random.default_rng(0)
    reported, best_trials, luckiest, covered = [], [], [], []
    for _ in range(studies):
        metrics, details = search(
            splits, lambda *_: rng.random(RTE_ITEMS) < 0.5, batch=[16, 32, 64], widen=widen
        )
        reported.append(metrics["accuracy"].value)
        best_trials.append(metrics["accuracy_best"].value)
        luckiest.append(details["grid"][0]["metrics"]["accuracy"])
        interval = estimate([metrics["accuracy"].item_scores])
        covered.append(interval.low <= 0.5 <= interval.high)
    print(
        f"reported {np.mean(reported):.4f}, luckiest {np.mean(luckiest):.4f}, covered {np.mean(covered):.3f}"
    )
    error = np.std(reported) / math.sqrt(studies)
    assert np.mean(luckiest) > 0.545
    assert abs(np.mean(reported) - 0.5) < 3 * error and abs(np.mean(best_trials) - 0.5) < 3 * error
    assert np.mean(covered) > 0.9 - 2 * math.sqrt(0.9 * 0.1 / studies)


def test_each_half_is_scored_by_what_the_other_chose():
    dev = split(40)
    first, second = (np.isin(np.arange(40), half.places) for half in dev.halves)
    right = {
        ("causal", 1.0): first,
        ("causal", 2.0): second,
        ("bidirectional", 1.0): share_right(dev, 0.6),
        ("bidirectional", 2.0): share_right(dev, 0.4),
    }
    metrics, details = search(
        {"dev": dev},
        lambda trial, _: right[trial.attention, trial.lr],
        attention="causal,bidirectional",
        lr=[1.0, 2.0],
        widen=0,
    )
    values = {name: metric.value for name, metric in metrics.items()}
    assert values == {"accuracy": 0, "accuracy_best": 0, "bidirectional/accuracy": 0.6, "causal/accuracy": 0}
    assert not metrics["accuracy"].item_scores.totals.any() and metrics["accuracy"].stderr == 0
    assert [details["chosen"][part]["lr"] for part in ("first_half", "second_half")] == [1.0, 2.0]
    assert details["best"]["attention"] == details["chosen"]["whole"]["attention"] == "bidirectional"


def test_the_headline_is_the_best_mean_and_not_the_luckiest_seed():
    scores = {"causal": [0.5, 0.95, 0.5], "bidirectional": [0.7, 0.8, 0.9]}
    grid = {"attention": list(scores), "lr": 1e-5, "seed": [0, 1, 2]}
    metrics, details, _ = by_rate(lambda trial: scores[trial.attention][trial.seed], 200, **grid)
    assert next(iter(metrics)) == "accuracy"
    assert metrics["accuracy"].value == metrics["bidirectional/accuracy"].value == pytest.approx(0.8)
    by_items = np.mean([p * (1 - p) / 199 for p in scores["bidirectional"]])
    assert metrics["accuracy"].stderr == pytest.approx(math.sqrt(by_items + 0.1**2 / 3))
    assert (metrics["accuracy_best"].value, metrics["causal/accuracy"].value) == pytest.approx((0.95, 0.65))
    assert details["grid"][0]["deviation"] == pytest.approx(0.1)


def test_dev_chooses_even_where_test_disagrees_with_every_choice():
    scores = {
        ("causal", 1.0): {"dev": [0.9, 0.8], "test": [0.1, 0.2]},
        ("causal", 2.0): {"dev": [0.5, 0.5], "test": [0.9, 0.9]},
        ("bidirectional", 1.0): {"dev": [0.4, 0.4], "test": [1.0, 1.0]},
        ("bidirectional", 2.0): {"dev": [0.3, 0.95], "test": [0.5, 0.3]},
    }
    splits = {name: split(40, name) for name in ("dev", "test")}
    metrics, _ = search(
        splits,
        lambda trial, name: share_right(splits[name], scores[trial.attention, trial.lr][name][trial.seed]),
        attention="causal,bidirectional",
        lr=[1.0, 2.0],
        seed=[0, 1],
        widen=0,
    )
    test = {"accuracy": 0.15, "accuracy_best": 0.3, "bidirectional/accuracy": 0.4, "causal/accuracy": 0.15}
    dev = dict(zip((f"dev/{name}" for name in test), (0.85, 0.95, 0.625, 0.85), strict=True))
    assert {name: metric.value for name, metric in metrics.items()} == pytest.approx(test | dev)


def peak_at(rate):
    return lambda trial: max(0.9 - 0.3 * abs(math.log10(trial.lr / rate)), 0.5)


def test_the_default_rates_leave_a_flat_region_and_stop_past_the_peak():
    metrics, details, rates = by_rate(peak_at(1.3e-3))
    assert rates == [5e-6, 1e-5, 2e-5, 5e-5, 1.5e-4, 4.5e-4, 1.4e-3, 4.2e-3]
    assert metrics["accuracy"].value == pytest.approx(0.89) and details["at_edge"] == {}


def test_a_flat_region_above_the_baseline_is_left_too():
    metrics, *_ = by_rate(lambda trial: 0.9 if trial.lr > 1e-3 else 0.7 + 0.01 * (trial.lr == 1e-5))
    assert metrics["accuracy"].value == 0.9


def test_rates_that_are_all_too_high_widen_downwards():
    metrics, _, rates = by_rate(peak_at(1e-3), lr=[0.1, 0.3])
    assert metrics["accuracy"].value > 0.85 and max(rates) == 0.3


@pytest.mark.parametrize(("peak", "added"), [(2e-5, []), (5e-6, [1.7e-6]), (5e-5, [1.5e-4])])
def test_only_an_edge_adds_rates_to_a_grid_that_is_not_flat(peak, added):
    assert by_rate(peak_at(peak))[2] == sorted([5e-6, 1e-5, 2e-5, 5e-5, *added])


def test_each_attention_widens_by_itself():
    peaks = {"causal": peak_at(2e-5), "bidirectional": peak_at(5e-5)}
    _, details, _ = by_rate(lambda trial: peaks[trial.attention](trial), attention=list(peaks))
    assert [row["attention"] for row in details["grid"] if row["lr"] > 5e-5] == ["bidirectional"]


def test_the_cost_is_bounded_and_a_best_rate_that_is_still_at_an_edge_is_named():
    _, details, rates = by_rate(lambda trial: 0.95 + 0.1 * math.log10(trial.lr / 1e-3), widen=2)
    assert len(rates) == 6 and details["at_edge"] == {"causal": "highest"}
    assert len(by_rate(lambda _: 0.5)[2]) == 9


def test_a_single_rate_stays_as_it_is():
    _, details, rates = by_rate(lambda _: 0.5, lr=1e-5)
    assert rates == [1e-5] and details["at_edge"] == {}
    with pytest.raises(UserError, match="a single --lr stays as it is"):
        FinetuneConfig.parse({"task": "rte", "data": "unread", "lr": 1e-5, "widen": 2})


def test_a_half_never_chooses_a_rate_that_only_the_other_half_asked_for():
    """The first half's peak is inside the grid, though it would score best of all at the second's rate."""
    dev = split(1000)
    in_first = np.isin(np.arange(1000), dev.halves[0].places)

    def is_right(trial, _):
        for_first = 1.0 if trial.lr > 5e-5 else peak_at(1e-5)(trial)
        return np.where(in_first, share_right(dev, for_first), share_right(dev, peak_at(1.5e-4)(trial)))

    chosen = search({"dev": dev}, is_right)[1]["chosen"]
    assert (chosen["first_half"]["lr"], chosen["second_half"]["lr"]) == (1e-5, 1.5e-4)


def test_a_trial_that_diverged_is_never_the_best():
    assert TASKS["stsb"].sort_key(math.nan) > TASKS["stsb"].sort_key(-1.0) > TASKS["stsb"].sort_key(1.0)

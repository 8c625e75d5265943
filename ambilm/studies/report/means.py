"""The mean of an objective's seeds, its 95% interval, and whether it is clear of the baseline.

A mean needs only the results' headers. Its interval reads the item scores of its own seeds, and lets them go.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from ambilm.comparison.results import refusal
from ambilm.records.result import StoredMetric
from ambilm.stats.items import ItemScores
from ambilm.stats.paired import NORMAL_95, against_baseline, estimate
from ambilm.studies.report.columns import Column
from ambilm.studies.report.scores import Axis, RunLabel, Score, group_by


@dataclass(frozen=True)
class SeedMean:
    """The seeds of one objective at one scale and point of training. `with_interval` fills in the rest."""

    scores: Sequence[Score]
    half_width: float | None = None
    """Half of the 95% interval, which is what "±" and an error bar show."""
    at_baseline: bool = False
    """Whether it has a baseline, and is not clearly better."""
    unpaired: str | None = None
    """Why the seeds cannot be paired item by item, if they cannot."""

    @property
    def value(self) -> float:
        return fmean(score.value for score in self.scores)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(score.value) for score in self.scores)

    @property
    def measured(self) -> StoredMetric:
        """One seed's metric, for its direction and baseline. A result may have been stored without one."""
        metrics = [score.measured for score in self.scores]
        return next((metric for metric in metrics if metric.baseline), metrics[0])

    @property
    def run(self) -> RunLabel:
        """The first seed's run, whose size, objective and budget the others share."""
        return self.scores[0].run

    def at(self, axis: Axis) -> float:
        """Return the seeds' mean parameters, tokens or FLOPs."""
        return fmean(score.at(axis) for score in self.scores)


def seed_means(column: Column) -> list[SeedMean]:
    """Average a column over its seeds. A mean with a score that is not finite is left out."""
    groups = group_by(column.scores, lambda each: (each.run.scale, each.run.objective, each.evaluation.share))
    means = [SeedMean(scores) for scores in groups.values()]
    return [mean for mean in means if mean.is_finite]


def with_interval(mean: SeedMean) -> SeedMean:
    """Measure a mean's interval over seeds and items, and test it against its baseline."""
    unpaired = why_unpaired(mean.scores)
    if unpaired:
        return _without_items(replace(mean, unpaired=unpaired))
    seeds = [read_items(score) for score in mean.scores]
    found = estimate(seeds)
    half_width = found.high - found.mean if math.isfinite(found.high) else None
    # Two seeds that differ have a vast interval, even where each is far from the baseline.
    clear = _beats_baseline(mean, seeds) or all(_beats_baseline(mean, [seed]) for seed in seeds)
    return replace(mean, half_width=half_width, at_baseline=not clear)


def why_unpaired(scores: Sequence[Score]) -> str | None:
    """Say why these scores cannot be paired item by item, or return None if they can."""
    for score in scores:
        if not score.measured.has_items:
            return f"the result of {score.run.name} has no item scores"
    first, *others = scores
    for score in others:
        reason = refusal(first.result, score.result, first.metric)
        if reason:
            return reason
    return None


def read_items(score: Score) -> ItemScores:
    """Read the item scores of a score that `why_unpaired` has passed."""
    items = score.item_scores()
    assert items is not None, "its header says that it has item scores"
    return items


def _beats_baseline(mean: SeedMean, seeds: Sequence[ItemScores]) -> bool:
    metric = mean.measured
    if metric.baseline is None:
        return True
    difference = against_baseline(
        seeds, metric.baseline.value, higher_is_better=bool(metric.higher_is_better)
    )
    return difference.verdict == "a"


def _without_items(mean: SeedMean) -> SeedMean:
    """Take Student's interval over the seeds, or with one seed the normal one from its standard error."""
    from scipy.special import stdtrit  # the quantile of Student's t. scipy is slow to import.

    metric = mean.measured
    values = [score.value for score in mean.scores]
    half_width = None
    if len(values) > 1:
        half_width = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    elif metric.stderr:
        half_width = NORMAL_95 * metric.stderr
    if metric.baseline is None:
        return replace(mean, half_width=half_width)
    lead = (mean.value - metric.baseline.value) * (1 if metric.higher_is_better else -1)
    return replace(mean, half_width=half_width, at_baseline=lead <= (half_width or 0))

"""The mean of an objective's seeds, its 95% interval, and whether it is clear of baseline and control.

A mean needs only the results' headers. Its interval reads the item scores of its own seeds, and lets them go.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Literal, overload

from ambilm.comparison.results import beats_baseline, refusal
from ambilm.records.result import StoredMetric
from ambilm.stats.items import ItemScores
from ambilm.stats.paired import NORMAL_95, compare_objectives, estimate
from ambilm.stats.samples import Seeds
from ambilm.studies.report.columns import Column
from ambilm.studies.report.scores import Axis, RunLabel, Score, group_by


@dataclass(frozen=True)
class SeedMean:
    """The seeds of one objective at one scale and point of training. `with_interval` fills in the rest."""

    scores: Sequence[Score]
    half_width: float | None = None
    """Half of the 95% interval, which is what "±" and an error bar show."""
    unbeaten: Literal["baseline", "control"] | None = None
    """The first of the two that it has, and is not clearly better than."""
    unpaired: str | None = None
    """Why the seeds cannot be paired item by item, if they cannot."""
    control: "SeedMean | None" = None
    """The score of its control, which its seeds share."""

    @property
    def at_baseline(self) -> bool:
        """Whether it is not clearly better than its baseline, or than its control."""
        return self.unbeaten is not None

    @property
    def lacks_control(self) -> bool:
        return self.control is None and any(score.needs_control for score in self.scores)

    @property
    def mixes_recipes(self) -> bool:
        """Whether some of its seeds have the settings of release 0.1.0, and others have today's."""
        return len({run.superseded for run in self.runs}) > 1

    @property
    def is_sound(self) -> bool:
        """Whether it is a score of runs that learnt, by a scorer that a verdict may rest on."""
        faulty = any(score.stuck or score.result.why_no_verdict for score in self.scores)
        return not (faulty or self.at_baseline)

    @property
    def share(self) -> float:
        """The share of the runs' budget that had been spent."""
        return self.scores[0].evaluation.share

    @property
    def runs(self) -> list[RunLabel]:
        return [score.run for score in self.scores]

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
    means = []
    for scores in groups.values():
        controls = [score.control for score in scores if score.control and math.isfinite(score.control.value)]
        means.append(SeedMean(scores, control=SeedMean(controls[:1]) if controls else None))
    return [mean for mean in means if mean.is_finite]


def with_interval(mean: SeedMean) -> SeedMean:
    """Measure a mean's interval over seeds and items, and test it against its baseline and its control."""
    mean = replace(mean, control=mean.control and with_interval(mean.control))
    unpaired = why_unpaired(mean.scores)
    if unpaired:
        return _without_items(replace(mean, unpaired=unpaired))
    seeds = [read_items(score) for score in mean.scores]
    found = estimate(seeds)
    mean = replace(mean, half_width=found.high - found.mean if math.isfinite(found.high) else None)

    # Two seeds that differ have a vast interval, even where each is far ahead. A baseline has no luck of its
    # own, so each seed may beat it by itself. A control is a run, and may only have been unlucky.
    beats_together = beats_baseline(seeds, mean.measured)
    if not (beats_together or all(beats_baseline([seed], mean.measured) for seed in seeds)):
        return replace(mean, unbeaten="baseline")
    if not _beats_control(seeds, mean):
        return replace(mean, unbeaten="control")
    return mean


def why_means_unpaired(means: Sequence[SeedMean]) -> str | None:
    """Say why these means, which have their intervals, cannot be tested against one another."""
    unpaired = next((mean.unpaired for mean in means if mean.unpaired), None)
    return unpaired or why_unpaired([mean.scores[0] for mean in means])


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


class ItemsOnDisk(Sequence[ItemScores]):
    """The item scores of some seeds, each read when it is asked for, so that few are in memory at once."""

    def __init__(self, scores: Sequence[Score]) -> None:
        self._scores = scores

    def __len__(self) -> int:
        return len(self._scores)

    @overload
    def __getitem__(self, index: int) -> ItemScores: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[ItemScores]: ...
    def __getitem__(self, index: int | slice) -> ItemScores | Sequence[ItemScores]:
        if isinstance(index, slice):
            return ItemsOnDisk(self._scores[index])
        return read_items(self._scores[index])


def _beats_control(seeds: Seeds, mean: SeedMean) -> bool:
    """Test the seeds against their control, whose one run is taken to vary as much as each of them."""
    if mean.control is None:
        return True
    if why_means_unpaired([mean, mean.control]):
        return _is_beyond_control(mean, mean.control)
    control = read_items(mean.control.scores[0])
    readings = [control]
    if len(seeds) > 1 and len(control.totals) > 1:
        # Its fine-tuning's repeats would stand in for seeds, though they all start from the same weights.
        readings.append(replace(control, totals=control.totals.mean(0, keepdims=True)))
    for reading in readings:
        sides = {"ours": seeds, "control": [reading]}
        [found] = compare_objectives(sides, higher_is_better=bool(mean.measured.higher_is_better)).values()
        if found.verdict != "a":
            return False
    return True


def _is_beyond_control(mean: SeedMean, control: SeedMean) -> bool:
    """Compare the two intervals, where the control's is at least as wide as the luck of one of the seeds."""
    return _is_beyond(mean, control.value, max(control.half_width or 0, _luck_of_one_seed(mean)))


def _luck_of_one_seed(mean: SeedMean) -> float:
    """Return half of Student's 95% interval for a single run, or 0 if there is only one."""
    from scipy.special import stdtrit  # the quantile of Student's t. scipy is slow to import.

    values = [score.value for score in mean.scores]
    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) if len(values) > 1 else 0.0


def _is_beyond(mean: SeedMean, value: float, half_width: float | None = None) -> bool:
    """Tell whether a mean's interval lies on the better side of one around `value`."""
    lead = (mean.value - value) * (1 if mean.measured.higher_is_better else -1)
    return lead > (mean.half_width or 0) + (half_width or 0)


def _without_items(mean: SeedMean) -> SeedMean:
    """Take Student's interval over the seeds, or with one seed the normal one from its standard error."""
    metric = mean.measured
    half_width = None
    if len(mean.scores) > 1:
        half_width = _luck_of_one_seed(mean) / math.sqrt(len(mean.scores))
    elif metric.stderr:
        half_width = NORMAL_95 * metric.stderr
    mean = replace(mean, half_width=half_width)
    if metric.baseline and not _is_beyond(mean, metric.baseline.value):
        return replace(mean, unbeaten="baseline")
    if mean.control and not _is_beyond_control(mean, mean.control):
        return replace(mean, unbeaten="control")
    return mean

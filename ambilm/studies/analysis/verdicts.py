"""Who wins: for each column and scale, every objective's mean, and the paired test of every two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ambilm.comparison.results import refusal
from ambilm.comparison.statistics import Difference, against_baseline, compare_objectives, estimate
from ambilm.evaluation.item_scores import ItemScores, unpack
from ambilm.studies.analysis.fits import mean_interval
from ambilm.studies.analysis.results import Column, Score, group_by

_NORMAL_95 = 1.96  # standard errors


@dataclass(frozen=True)
class Standing:
    """One objective's seeds at one scale."""

    scores: Sequence[Score]
    items: Sequence[ItemScores] | None
    """For each seed. None unless all have them, on the same items."""
    mean: float
    reach: float | None
    """Half of the 95% interval, over seeds and items. Without item scores: over seeds, or else over items."""
    at_baseline: bool
    """Whether it has a baseline, and is not clearly better."""

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "Standing":
        first, baseline = scores[0], scores[0].baseline
        higher = bool(first.higher_is_better)
        if _obstacle(scores):
            mean, reach = mean_interval([score.value for score in scores])
            reach = _NORMAL_95 * first.stderr if reach is None and first.stderr else reach
            lead = math.inf if baseline is None else (mean - baseline) * (1 if higher else -1)
            return cls(scores, None, mean, reach, at_baseline=lead <= (reach or 0))
        items = [each for score in scores if (each := unpack(score.result, score.metric))]
        found = estimate(items)
        stuck = (
            baseline is not None and against_baseline(items, baseline, higher_is_better=higher).verdict != "a"
        )
        return cls(
            scores, items, found.mean, found.high - found.mean if math.isfinite(found.high) else None, stuck
        )


@dataclass(frozen=True)
class Contest:
    """The objectives of one scale, under one column."""

    column: Column
    scale: str
    standings: Mapping[str, Standing]
    """By objective, the best mean first."""
    differences: Mapping[tuple[str, str], Difference]
    """For each two, of which the first has the better mean."""
    obstacle: str | None
    """Why there are no `differences`, if there should be."""

    @property
    def contenders(self) -> list[str]:
        """Those that are clear of the baseline, the best mean first."""
        return [name for name, each in self.standings.items() if not each.at_baseline]

    @property
    def rivals(self) -> list[str]:
        """Those that the first contender has not been shown to beat."""
        leader = self.contenders[0]
        beaten = {b for (a, b), each in self.differences.items() if a == leader and each.verdict == "a"}
        return [name for name in self.standings if name != leader and name not in beaten]

    @property
    def winner(self) -> str | None:
        return self.contenders[0] if self.contenders and self.differences and not self.rivals else None


def contests(columns: Sequence[Column]) -> list[Contest]:
    """An objective with a score that is not finite takes no part."""
    found = []
    for column in columns:
        for scale, of_scale in group_by(column.scores, "scale").items():
            groups = group_by(of_scale, "objective").items()
            finite = {name: own for name, own in groups if all(math.isfinite(score.value) for score in own)}
            if finite:
                found.append(
                    _contest(column, scale, {name: Standing.of(own) for name, own in finite.items()})
                )
    return found


def clear_of_baseline(column: Column, held: Sequence[Contest]) -> Column:
    """The column with only the scores that a law may be fitted to."""
    standings = (each for contest in held if contest.column is column for each in contest.standings.values())
    return replace(
        column, scores=tuple(score for each in standings if not each.at_baseline for score in each.scores)
    )


def _contest(column: Column, scale: str, standings: Mapping[str, Standing]) -> Contest:
    sign = 1 if column.lower_is_better else -1
    ranked = dict(sorted(standings.items(), key=lambda entry: sign * entry[1].mean))
    scores = [score for each in ranked.values() for score in each.scores]
    if len(ranked) < 2 or (obstacle := _obstacle(scores)):
        return Contest(column, scale, ranked, {}, obstacle if len(ranked) > 1 else None)
    items = {name: each.items or () for name, each in ranked.items()}
    differences = compare_objectives(items, higher_is_better=not column.lower_is_better)
    for (a, b), each in differences.items():
        if ranked[b if each.verdict == "b" else a].at_baseline:
            differences[a, b] = replace(each, verdict="undecided")
    return Contest(column, scale, ranked, differences, None)


def _obstacle(scores: Sequence[Score]) -> str | None:
    """Why these scores cannot be paired item by item."""
    first = scores[0]
    if old := next((score for score in scores if not score.has_items), None):
        return f"the result of {old.run} has no item scores"
    return next(filter(None, (refusal(first.result, score.result, first.metric) for score in scores)), None)

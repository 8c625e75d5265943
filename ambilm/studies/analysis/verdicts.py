"""Who wins: for each column and scale, every objective's mean, and the paired test of every two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ambilm.comparison.results import refusal
from ambilm.stats.items import ItemScores
from ambilm.stats.paired import Difference, against_baseline, compare_objectives, estimate
from ambilm.studies.analysis.fits import mean_interval
from ambilm.studies.analysis.results import Column, group_by
from ambilm.studies.analysis.scores import Score
from ambilm.studies.cells import budget_label
from ambilm.studies.study import Study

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
        items = [each for score in scores if (each := score.result.item_scores(score.metric))]
        found = estimate(items)
        reach = found.high - found.mean if math.isfinite(found.high) else None

        def is_clear(seeds: Sequence[ItemScores]) -> bool:
            return (
                baseline is None or against_baseline(seeds, baseline, higher_is_better=higher).verdict == "a"
            )

        # Two seeds that differ have a vast interval, even where each is far from the baseline.
        return cls(
            scores, items, found.mean, reach, not (is_clear(items) or all(is_clear([each]) for each in items))
        )


@dataclass(frozen=True)
class Contest:
    """The objectives of one scale, under one column."""

    column: Column
    scale: str
    standings: dict[str, Standing]
    """By objective, the best mean first."""
    differences: Mapping[tuple[str, str], Difference]
    """For each two, of which the first has the better mean."""
    obstacle: str | None
    """Why there are no `differences`, if there should be."""
    gaps: Sequence[str]
    """A clause for each objective that should be there and is missing, wholly or in some seeds."""
    aside: dict[str, Standing]
    """Endings with a budget of their own, which are shown and not compared."""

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


def contests(study: Study, columns: Sequence[Column]) -> list[Contest]:
    """An objective with a score that is not finite takes no part."""
    found, cells = [], {cell.name: cell for cell in study.cells}
    for column in columns:
        scored = {s.run for each in columns if each.evaluation == column.evaluation for s in each.scores}
        due = (
            [c for c in study.cells if c.competes and not study.refusal(c, column.evaluation)]
            if column.scores
            else []
        )
        for scale, of_scale in group_by(column.scores, "scale").items():
            groups, gaps = group_by(of_scale, "objective"), []
            for name, seeds in group_by((cell for cell in due if cell.scale == scale), "objective").items():
                if lacking := sum(cell.name not in scored for cell in seeds):
                    gaps.append(
                        f"{name} has no score in {lacking} of {len(seeds)} seeds"
                        if seeds[1:]
                        else f"{name} has no score"
                    )
            if broken := [
                name for name, own in groups.items() if not all(math.isfinite(s.value) for s in own)
            ]:
                gaps += [f"{name} has a score that is not finite" for name in broken]
            standings = {name: Standing.of(own) for name, own in groups.items() if name not in broken}
            aside = {name: each for name, each in standings.items() if not cells[each.scores[0].run].competes}
            if standings:
                entrants = {name: each for name, each in standings.items() if name not in aside}
                found.append(_contest(column, scale, entrants, gaps, aside))
    return found


def frontier(held: Sequence[Contest]) -> list[Contest]:
    """For each column and budget, the contest in which every objective has its own best size."""
    groups: dict[tuple[int, float], list[Contest]] = {}
    for contest in (contest for contest in held if contest.standings):
        if budget := next(iter(contest.standings.values())).scores[0].budget:
            groups.setdefault((id(contest.column), budget), []).append(contest)
    found = []
    for (_, budget), sizes in groups.items():
        column, entries = sizes[0].column, [entry for each in sizes for entry in each.standings.items()]
        worst_first = sorted(entries, key=lambda entry: entry[1].mean, reverse=column.lower_is_better)
        gaps = [f"at {each.scale}, {gap}" for each in sizes for gap in each.gaps]
        found.append(_contest(column, f"{budget_label(budget)} FLOPs", dict(worst_first), gaps, {}))
    return found


def scores_at_baseline(held: Sequence[Contest]) -> set[Score]:
    """No law is fitted to these."""
    standings = (each for contest in held for each in (contest.standings | contest.aside).values())
    return {score for each in standings if each.at_baseline for score in each.scores}


def _contest(
    column: Column,
    scale: str,
    standings: Mapping[str, Standing],
    gaps: Sequence[str],
    aside: dict[str, Standing],
) -> Contest:
    sign = 1 if column.lower_is_better else -1
    ranked = dict(sorted(standings.items(), key=lambda entry: sign * entry[1].mean))
    obstacle = (
        _obstacle([score for each in ranked.values() for score in each.scores]) if len(ranked) > 1 else None
    )
    differences = {}
    if len(ranked) > 1 and not obstacle:
        items = {name: each.items or () for name, each in ranked.items()}
        differences = compare_objectives(items, higher_is_better=not column.lower_is_better)
    for (a, b), each in differences.items():
        if ranked[b if each.verdict == "b" else a].at_baseline:
            differences[a, b] = replace(each, verdict="undecided")
    return Contest(column, scale, ranked, differences, obstacle, gaps, aside)


def _obstacle(scores: Sequence[Score]) -> str | None:
    """Why these scores cannot be paired item by item."""
    first = scores[0]
    if old := next((score for score in scores if not score.has_items), None):
        return f"the result of {old.run} has no item scores"
    return next(filter(None, (refusal(first.result, score.result, first.metric) for score in scores)), None)

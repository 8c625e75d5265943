"""Who wins: the objectives of each column and scale in order, and the verdict on every two.

This is the one place that decides. A verdict needs a paired test that holds after the correction for all the
report's verdicts, and none of the `obstacles.py`. Every output only asks a `Ranking`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ambilm.stats.multiplicity import Pair, correct_rankings
from ambilm.stats.paired import Contrast, Difference, contrasts
from ambilm.studies.design import Obstacle
from ambilm.studies.report.columns import Column
from ambilm.studies.report.curves import best_first
from ambilm.studies.report.means import ItemsOnDisk, SeedMean, why_means_unpaired
from ambilm.studies.report.obstacles import Entrant, Rules
from ambilm.studies.report.scores import Scale, Score, ScoreTable, group_by
from ambilm.studies.report.trend import earlier_points


@dataclass(frozen=True)
class Ranking:
    """The objectives that compete at one scale, under one column."""

    column: Column
    scale: Scale
    entrants: Mapping[str, Entrant]
    """By objective, the best first."""
    missing: Sequence[str]
    """A clause for each objective that lacks a finite score in some seed, at the end or along training."""
    unpaired: str | None = None
    """Why there are no tests, although there are several objectives."""
    tests: Mapping[Pair, Contrast] = field(default_factory=dict)
    """The paired test of each two objectives, of which the first has the better mean."""
    obstacles: Mapping[Pair, Sequence[Obstacle]] = field(default_factory=dict)
    """What rules out a verdict on each of those pairs, whatever its test says."""
    differences: Mapping[Pair, Difference] = field(default_factory=dict)
    """Each pair's corrected test, with the verdict that it has earned."""
    among: int = 0
    """The number of rankings that its tests are corrected for, this one included."""
    barred: bool = False
    """Whether the study's design alone rules out a verdict on every pair."""
    trend_checked: bool = False
    """Whether scores along training show how the best objective's lead over each other has changed."""

    @property
    def means(self) -> dict[str, SeedMean]:
        """Each objective's mean, the best first."""
        return {name: entrant.best for name, entrant in self.entrants.items()}

    @property
    def leader(self) -> str | None:
        """The objective with the best mean among those that are clear of the baseline and the control."""
        return next((name for name, mean in self.means.items() if not mean.at_baseline), None)

    @property
    def rivals(self) -> list[str]:
        """The objectives that the leader has not been shown to beat."""
        leader = self.leader
        beaten = {b for (a, b), each in self.differences.items() if a == leader and each.verdict == "a"}
        return [name for name in self.entrants if name != leader and name not in beaten]

    @property
    def winner(self) -> str | None:
        """The leader, if it beats every other objective and none is missing."""
        earned = bool(self.differences) and not self.rivals and not self.missing
        return self.leader if earned else None


def rank_each_scale(rules: Rules, means: Sequence[SeedMean], scored_runs: set[str]) -> Iterator[Ranking]:
    """Rank the objectives at each scale that has any. `scored_runs` have a score of the evaluation."""
    competing = [mean for mean in means if mean.run.competes]
    for scale, of_scale in group_by(competing, lambda mean: mean.run.scale).items():
        yield _rank(rules, scale, of_scale, _missing(rules.table, rules.column, scale, scored_runs))


def rank_each_budget(rules: Rules, means: Sequence[SeedMean], scored_runs: set[str]) -> Iterator[Ranking]:
    """Rank the objectives at each budget, with every one at its own best size."""
    competing = [mean for mean in means if mean.run.competes and mean.run.budget]
    for budget, of_budget in group_by(competing, lambda mean: mean.run.budget).items():
        missing = []
        for scale in rules.table.scales:
            if scale.budget == budget:
                for objective, clause in _missing(rules.table, rules.column, scale, scored_runs):
                    missing.append((objective, f"at {scale}, {clause}"))
        yield _rank(rules, Scale(None, budget), of_budget, missing)


def decide(rankings: Sequence[Ranking]) -> list[Ranking]:
    """Give the verdicts of all a report's rankings, with each test corrected for all that could give one.

    A ranking that the design bars can name no false winner, so it costs the others no power. Its own
    p-values, which only say whether anything leads, are corrected for all the rankings.
    """
    among_all = _corrected_together(rankings)
    among_open = iter(_corrected_together([ranking for ranking in rankings if not ranking.barred]))
    return [ranking if ranking.barred else next(among_open) for ranking in among_all]


def _corrected_together(rankings: Sequence[Ranking]) -> list[Ranking]:
    tested = [ranking for ranking in rankings if ranking.tests]
    pairs = sum(len(ranking.tests) for ranking in tested)
    p_values = [{pair: test.p_value for pair, test in ranking.tests.items()} for ranking in tested]
    corrected = iter(correct_rankings(p_values))
    decided = []
    for ranking in rankings:
        first = next(iter(ranking.entrants))
        differences = {}
        for pair, p_holm in (next(corrected) if ranking.tests else {}).items():
            comparisons = len(tested) if pair[0] == first else pairs
            found = ranking.tests[pair].judged(p_holm, comparisons, bool(ranking.column.higher_is_better))
            differences[pair] = replace(found, verdict="undecided") if ranking.obstacles[pair] else found
        decided.append(replace(ranking, differences=differences, among=len(tested)))
    return decided


def _missing(table: ScoreTable, column: Column, scale: Scale, scored_runs: set[str]) -> list[tuple[str, str]]:
    """List the objectives that lack a finite score in some seed, each with a clause that says so."""
    due = [run for run in table.runs if run.scale == scale and run.competes]
    due = [run for run in due if run.name in column.evaluation.runs]
    clauses = []
    for objective, seeds in group_by(due, lambda run: run.objective).items():
        lacking = sum(run.name not in scored_runs for run in seeds)
        if lacking:
            clauses.append((objective, f"{objective} has no score{_in_seeds(lacking, len(seeds))}"))
    of_scale = [score for score in column.scores if score.run.scale == scale]
    for objective, scores in group_by(of_scale, lambda score: score.run.objective).items():
        if not SeedMean(scores).is_finite:
            clauses.append((objective, f"{objective} has a score that is not finite"))
        clauses += [(objective, clause) for clause in _missing_along(table, column, scores)]
    return clauses


def _missing_along(table: ScoreTable, column: Column, finals: Sequence[Score]) -> Iterator[str]:
    """Name the points of `at` that the seeds with these final scores could have a score at, and have not."""
    for point in table.evaluations:
        if point.base != column.evaluation.name or point.share == 1:
            continue
        scores = [score for score in table.scores if score.evaluation.name == point.name]
        scored = {score.run.name for score in scores}
        for score in scores:
            if score.metric == column.metric and not math.isfinite(score.value):
                scored.discard(score.run.name)
        lacking = sum(final.run.name in point.runs and final.run.name not in scored for final in finals)
        if lacking:
            where = f"at {point.share:.0%} of training{_in_seeds(lacking, len(finals))}"
            yield f"{finals[0].run.objective} has no score {where}"


def _in_seeds(lacking: int, seeds: int) -> str:
    return f" in {lacking} of {seeds} seeds" if seeds > 1 else ""


def _rank(
    rules: Rules, scale: Scale, means: Sequence[SeedMean], missing: Sequence[tuple[str, str]]
) -> Ranking:
    """Order the objectives, and test each two. `decide` adds the verdicts."""
    column = rules.column
    entrants = {}
    for name, candidates in group_by(best_first(column, means), lambda mean: mean.run.objective).items():
        entrants[name] = Entrant(candidates, [clause for objective, clause in missing if objective == name])
    ranking = Ranking(column, scale, entrants, [clause for _, clause in missing])
    if len(entrants) == 1:
        return ranking
    unpaired = why_means_unpaired(best_first(column, means))
    if unpaired:
        return replace(ranking, unpaired=unpaired)

    items = {name: [ItemsOnDisk(mean.scores) for mean in each.candidates] for name, each in entrants.items()}
    tests = contrasts(items, higher_is_better=bool(column.higher_is_better))
    obstacles = {(a, b): rules.obstacles(entrants[a], entrants[b]) for a, b in tests}
    barred = all(rules.of_design(entrants[a], entrants[b]) for a, b in tests)
    best, *others = ranking.means.values()
    trend_checked = all(earlier_points(best, other, rules.along) for other in others)
    return replace(ranking, tests=tests, obstacles=obstacles, barred=barred, trend_checked=trend_checked)

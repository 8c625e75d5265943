"""A study's verdicts in plain sentences."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from ambilm.comparison.results import describe_information
from ambilm.stats.paired import LEVEL, MOST_SEEDS
from ambilm.studies.design import priced_obstacle
from ambilm.studies.report.columns import Column
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.means import SeedMean
from ambilm.studies.report.obstacles import describe_unbeaten, scorer_obstacle, stuck_obstacle
from ambilm.studies.report.scores import ScoreTable, group_by
from ambilm.studies.report.verdicts import Ranking
from ambilm.studies.report.wording import MOST_NAMED, listed, spell


def answers(found: Findings) -> dict[str, str]:
    """Give each column's verdict at its largest scale, and in short at the others, by the column's title."""
    texts = {}
    for column, rankings in group_by(found.by_budget or found.by_scale, lambda each: each.column).items():
        main = max(rankings, key=_importance)
        others = [ranking for ranking in rankings if ranking is not main and ranking.differences]
        where = f"At {main.scale}, " if len(rankings) > 1 else ""
        sentences = [where + _verdict(main, opens_sentence=not where)]
        if main.winner and not main.trend_checked:
            sentences.append(
                "That holds at this budget, and nothing checked whether the ranking has settled."
            )
        if main.leader is None:  # that is then why nothing wins
            sentences += _at_baseline(main)
        sentences += [*_what_it_takes(main, found.table), *_unsound(main, found.table), *_beaten(main)]
        sentences += [*_best_sizes(main), *_scored_otherwise(column, found.columns), *_missing(main)]
        if main.leader is not None:
            sentences += _at_baseline(main)
        sentences += _elsewhere(others)
        texts[column.title] = " ".join(sentences)
    return texts


def _importance(ranking: Ranking) -> tuple[bool, float, float]:
    """A ranking of several objectives comes before one of a single one, and then the larger scale."""
    size = fmean(mean.at("parameters") for mean in ranking.means.values())
    return len(ranking.means) > 1, ranking.scale.budget or 0, size


def _verdict(ranking: Ranking, opens_sentence: bool) -> str:
    def opening(word: str) -> str:  # never an objective's name, which keeps its case
        return word.capitalize() if opens_sentence else word

    leader = ranking.leader
    if leader is None:
        first, mean = next(iter(ranking.means.items()))
        return f"{opening('nothing')} wins. The best mean is that of {first}, {spell(mean.value)}."
    best = ranking.means[leader].value
    score = spell(best)
    if len(ranking.means) == 1:
        return f"{opening('only')} {leader} has this score{' so far' if ranking.missing else ''}: {score}."
    if ranking.unpaired:
        tied = [name for name, mean in ranking.means.items() if mean.value == best]
        subject = f"{listed(tied)} {'have' if len(tied) > 1 else 'has'}"
        return f"{subject} the best mean, {score}, but there is no verdict: {ranking.unpaired}."

    others = [name for name in ranking.means if name != leader]
    if (leader, others[0]) not in ranking.differences:  # that one is not clear of the baseline, yet is ahead
        return f"{opening('it')} cannot be told whether {leader} or {others[0]} is best."
    close = _too_close(ranking)
    second = (close or others)[0]
    gap = ranking.differences[leader, second]
    sign = 1 if ranking.column.higher_is_better else -1
    low, high = sorted((sign * gap.low, sign * gap.high))
    lead = spell(sign * gap.difference)
    interval = "on too few items"
    if math.isfinite(low):
        interval = f"95% interval {spell(low)} to {spell(high)}"
        interval += ", for these runs only" if gap.one_seed else ""
    if not close:
        verb = "wins" if ranking.winner else "leads so far" if ranking.missing else "leads"
        ending = "." if ranking.winner else ", but that is no verdict."
        return f"{leader} {verb} with {score}, by {lead} over {second} ({interval}){ending}"

    told = f"{opening('it')} cannot be told whether {listed([leader, *close], 'or')} is best."
    if not gap.difference:
        return f"{told} {leader} and {second} both have {score}."
    too_little = f", too little for one of {ranking.among} verdicts" if low > 0 else ""
    return f"{told} {leader} has {score}, which leads {second} by {lead} ({interval}){too_little}."


def _too_close(ranking: Ranking) -> list[str]:
    """Name the objectives that the corrected test does not set apart from the leader."""
    pairs = ranking.differences.items()
    return [b for (a, b), difference in pairs if a == ranking.leader and difference.p_holm >= LEVEL]


def _what_it_takes(ranking: Ranking, table: ScoreTable) -> Iterator[str]:
    """Say what keeps the leader from winning, with one obstacle of each cause, and what that would cost."""
    leader = ranking.leader or next(iter(ranking.entrants))
    obstacles = [each for (a, _), own in ranking.obstacles.items() if a == leader for each in own]
    for cause, alike in group_by(obstacles, lambda obstacle: obstacle.cause).items():
        if cause == "baseline" and ranking.leader is None:
            yield f"{alike[0].remedy} {alike[0].price}"  # `_at_baseline` gives the reason
        elif cause not in ("stuck", "scorer", "incomplete"):  # `_unsound` and `_missing` give these
            yield str(alike[0])
    close = _too_close(ranking)
    if close and not obstacles:
        yield from _seeds_needed(ranking, (leader, close[0]), table)


def _seeds_needed(ranking: Ranking, pair: tuple[str, str], table: ScoreTable) -> Iterator[str]:
    gap, test = ranking.differences[pair], ranking.tests[pair]
    if math.isfinite(gap.detectable):
        yield f"A gap of {spell(gap.detectable)} would have been detected four times in five."
    seeds = test.seeds_needed(ranking.among)
    if seeds is None:
        yield f"On these items, not even {MOST_SEEDS} seeds would show one like this, so it takes more items."
        return
    means = [mean for name in pair for mean in ranking.entrants[name].candidates]
    sentences = [f"If this one is real, about {seeds} seeds of the two would show it."]
    anew = any(run.superseded for mean in means for run in mean.runs)
    if anew:
        sentences.append(
            "New seeds would not get the settings of release 0.1.0, so train all in another `out`."
        )
    more_runs = []
    for mean in means:
        more_runs += [mean.run.name] * (seeds if anew else seeds - len(mean.scores))
    yield " ".join([*sentences, priced_obstacle("seeds", "", "", more_runs, table.costs).price])


def _beaten(ranking: Ranking) -> Iterator[str]:
    beaten = [name for name in ranking.means if name != ranking.leader and name not in ranking.rivals]
    if beaten and not ranking.winner:
        yield f"{ranking.leader} does beat {listed(beaten)}."


def _best_sizes(ranking: Ranking) -> Iterator[str]:
    if ranking.scale.size is None:
        sizes = [f"{name} at {mean.run.size}" for name, mean in ranking.means.items()]
        yield f"Each has its best size, and the test pays for that choice: {listed(sizes)}."


def _scored_otherwise(column: Column, columns: Sequence[Column]) -> Iterator[str]:
    """Name the objectives that have this metric in another column, since they had other information."""
    for other in columns:
        if other is not column and other.measure == column.measure:
            names = list(dict.fromkeys(score.run.objective for score in other.scores))
            given = describe_information(other.scores[0].result)
            yield f"This leaves out {listed(names)}, which {'were' if len(names) > 1 else 'was'} {given}."


def _unsound(ranking: Ranking, table: ScoreTable) -> Iterator[str]:
    """Name the runs that are stuck, and a score that is outdated, even where nothing is tested."""
    scores = [score for entrant in ranking.entrants.values() for score in entrant.scores]
    ahead, *behind = ranking.entrants.values()
    deciding = [*ahead.best.scores, *(score for entrant in behind for score in entrant.scores)]
    stuck = [score.run for score in deciding if score.stuck]
    if stuck:
        yield str(stuck_obstacle(stuck, table))
    barred = scorer_obstacle(scores)
    if barred:
        yield str(barred)


def _missing(ranking: Ranking) -> Iterator[str]:
    if ranking.missing:
        unnamed = len(ranking.missing) - MOST_NAMED
        more = f"; and {unnamed} more" if unnamed > 0 else ""
        yield f"This is incomplete: {'; '.join(ranking.missing[:MOST_NAMED])}{more}."


def _at_baseline(ranking: Ranking) -> Iterator[str]:
    def floor_of(mean: SeedMean) -> str | None:
        return mean.control.run.name if mean.control and mean.unbeaten == "control" else None

    unbeaten = [mean for mean in ranking.means.values() if mean.at_baseline]
    for means in group_by(unbeaten, floor_of).values():
        yield describe_unbeaten(means)


def _elsewhere(others: Sequence[Ranking]) -> Iterator[str]:
    by_winner = group_by(others, lambda ranking: ranking.winner)
    for winner, rankings in by_winner.items():
        where = listed([str(ranking.scale) for ranking in rankings])
        if len(rankings) > MOST_NAMED:
            how_many = "all" if len(by_winner) == 1 else f"{len(rankings)} of"
            where = f"{how_many} the {len(others)} other scales"
        outcome = f"{winner} wins" if winner else "there is no clear winner"
        if winner and not all(ranking.trend_checked for ranking in rankings):
            outcome += ", though nothing checked whether the ranking has settled"
        yield f"At {where}, {outcome}."

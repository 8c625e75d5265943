"""A study's verdicts in plain sentences."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from ambilm.studies.report.findings import Findings
from ambilm.studies.report.scores import group_by
from ambilm.studies.report.verdicts import Ranking

ONE_SEED = "A verdict from one seed ranks these runs and not the objectives. To rank those, run more seeds."
_MOST_NAMED = 4


def answers(found: Findings) -> dict[str, str]:
    """Give each column's verdict at its largest scale, and in short at the others, by the column's title."""
    texts = {}
    for column, rankings in group_by(found.by_budget or found.by_scale, lambda each: each.column).items():
        main = max(rankings, key=_importance)
        others = [ranking for ranking in rankings if ranking is not main and ranking.differences]
        where = f"At {main.scale}, " if len(rankings) > 1 else ""
        sentences = [where + _verdict(main, opens_sentence=not where)]
        sentences += [*_best_sizes(main), *_missing(main), *_at_baseline(main), *_elsewhere(others)]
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
        return f"{opening('nothing')} wins."
    best = ranking.means[leader].value
    score = _number(best)
    if len(ranking.means) == 1:
        return f"{opening('only')} {leader} has this score{' so far' if ranking.missing else ''}: {score}."
    if ranking.unpaired:
        tied = [name for name, mean in ranking.means.items() if mean.value == best]
        subject = f"{_listed(tied, 'and')} {'have' if len(tied) > 1 else 'has'}"
        return f"{subject} the best mean, {score}, but there is no verdict: {ranking.unpaired}."

    rivals = ranking.rivals
    second = rivals[0] if rivals else next(name for name in ranking.means if name != leader)
    gap = ranking.differences.get((leader, second))
    if gap is None:  # the second has the better mean, which is too uncertain to be clear of the baseline
        return f"{opening('it')} cannot be told whether {leader} or {second} is best."
    sign = 1 if ranking.column.higher_is_better else -1
    low, high = sorted((sign * gap.low, sign * gap.high))
    lead = _number(sign * gap.difference)
    interval = f"95% interval {_number(low)} to {_number(high)}" if math.isfinite(low) else "on too few items"
    if not rivals:
        verb = "wins" if ranking.winner else "leads so far"
        return f"{leader} {verb} with {score}, by {lead} over {second} ({interval})."

    sentences = [f"{opening('it')} cannot be told whether {_listed([leader, *rivals], 'or')} is best."]
    if gap.difference:
        too_little = f", too little for one of {len(ranking.differences)} comparisons" if low > 0 else ""
        sentences.append(f"{leader} has {score}, which leads {second} by {lead} ({interval}){too_little}.")
    else:
        sentences.append(f"{leader} and {second} both have {score}.")
    if math.isfinite(gap.detectable):
        sentences.append(f"A gap of {_number(gap.detectable)} would have been detected four times in five.")
    beaten = [name for name in ranking.means if name != leader and name not in rivals]
    if beaten:
        sentences.append(f"{leader} does beat {_listed(beaten, 'and')}.")
    return " ".join(sentences)


def _best_sizes(ranking: Ranking) -> Iterator[str]:
    if ranking.scale.size is None:
        sizes = [f"{name} at {mean.run.size}" for name, mean in ranking.means.items()]
        yield f"Each has its best size: {_listed(sizes, 'and')}."


def _missing(ranking: Ranking) -> Iterator[str]:
    if ranking.missing:
        unnamed = len(ranking.missing) - _MOST_NAMED
        more = f"; and {unnamed} more" if unnamed > 0 else ""
        yield f"This is incomplete: {'; '.join(ranking.missing[:_MOST_NAMED])}{more}."


def _at_baseline(ranking: Ranking) -> Iterator[str]:
    stuck = [name for name, mean in ranking.means.items() if mean.at_baseline]
    baseline = ranking.means[stuck[0]].scores[0].measured.baseline if stuck else None
    if baseline:
        subject = f"{_listed(stuck, 'and')} {'are' if len(stuck) > 1 else 'is'}"
        yield f"{subject} not clearly better than the {baseline.name} baseline, {_number(baseline.value)}."


def _elsewhere(others: Sequence[Ranking]) -> Iterator[str]:
    by_winner = group_by(others, lambda ranking: ranking.winner)
    for winner, rankings in by_winner.items():
        where = _listed([str(ranking.scale) for ranking in rankings], "and")
        if len(rankings) > _MOST_NAMED:
            how_many = "all" if len(by_winner) == 1 else f"{len(rankings)} of"
            where = f"{how_many} the {len(others)} other scales"
        outcome = f"{winner} wins" if winner else "there is no clear winner"
        yield f"At {where}, {outcome}."


def _listed(names: Sequence[str], last: str) -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else names[0]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

"""A study's verdicts in plain sentences."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from ambilm.studies.analysis.results import Column
from ambilm.studies.analysis.verdicts import Contest

ONE_SEED = "A verdict from one seed ranks these runs and not the objectives. To rank those, run more seeds."
_MOST_NAMED = 4


def answers(columns: Sequence[Column], held: Sequence[Contest]) -> dict[str, str]:
    """By each column's title: its verdict at the largest scale, and in short at the others."""
    found = {}
    for column in columns:
        if own := [contest for contest in held if contest.column is column and contest.standings]:
            main = max(own, key=_rank)
            others = [contest for contest in own if contest is not main and contest.differences]
            where = f"At {main.scale}, " if len(own) > 1 else ""
            sentences = [where + _verdict(main, bool(where)), *_sizes(main), *_gaps(main), *_baseline(main)]
            found[column.title] = " ".join([*sentences, *_elsewhere(others)])
    return found


def rests_on_one_seed(held: Sequence[Contest]) -> bool:
    return any(each.one_seed for contest in held for each in contest.differences.values())


def _rank(contest: Contest) -> tuple[bool, float, float]:
    """One with a comparison, then the largest budget or size."""
    scores = [each.scores[0] for each in contest.standings.values()]
    return len(scores) > 1, scores[0].budget or 0, fmean(score.parameters for score in scores)


def _verdict(contest: Contest, continues: bool) -> str:
    """An objective's name keeps its case at the start of a sentence."""

    def start(word: str) -> str:
        return word if continues else word.capitalize()

    if not contest.contenders:
        return f"{start('nothing')} wins."
    leader, rivals = contest.contenders[0], contest.rivals
    score = _number(contest.standings[leader].mean)
    if len(contest.standings) == 1:
        return f"{start('only')} {leader} has this score{' so far' if contest.gaps else ''}: {score}."
    if contest.obstacle:
        tied = [
            name for name, each in contest.standings.items() if each.mean == contest.standings[leader].mean
        ]
        best = f"{_listed(tied, 'and')} {'have' if tied[1:] else 'has'} the best mean"
        return f"{best}, {score}, but there is no verdict: {contest.obstacle}."
    second = rivals[0] if rivals else next(name for name in contest.standings if name != leader)
    gap = contest.differences.get((leader, second))
    if gap is None:  # a better mean that is too uncertain to be clear of the baseline
        return f"{start('it')} cannot be told whether {leader} or {second} is best."
    sign = -1 if contest.column.lower_is_better else 1
    low, high = sorted((sign * gap.low, sign * gap.high))
    lead = _number(sign * gap.difference)
    interval = f"95% interval {_number(low)} to {_number(high)}" if math.isfinite(low) else "on too few items"
    if not rivals:
        verb = "leads so far" if contest.gaps else "wins"
        return f"{leader} {verb} with {score}, by {lead} over {second} ({interval})."
    text = f"{start('it')} cannot be told whether {_listed([leader, *rivals], 'or')} is best. "
    if gap.difference:
        text += f"{leader} has {score}, which leads {second} by {lead} ({interval})"
    else:
        text += f"{leader} and {second} both have {score}"
    if low > 0:
        text += f", too little for one of {len(contest.differences)} comparisons"
    text += (
        f". A gap of {_number(gap.detectable)} would have been detected four times in five."
        if gap.detectable < math.inf
        else "."
    )
    beaten = [name for name in contest.standings if name not in (leader, *rivals)]
    return f"{text} {leader} does beat {_listed(beaten, 'and')}." if beaten else text


def _sizes(contest: Contest) -> Iterator[str]:
    if next(iter(contest.standings.values())).scores[0].scale != contest.scale:
        sizes = [f"{name} at {each.scores[0].size}" for name, each in contest.standings.items()]
        yield f"Each has its best size: {_listed(sizes, 'and')}."


def _gaps(contest: Contest) -> Iterator[str]:
    if contest.gaps:
        more = f"; and {len(contest.gaps) - _MOST_NAMED} more" if contest.gaps[_MOST_NAMED:] else ""
        yield f"This is incomplete: {'; '.join(contest.gaps[:_MOST_NAMED])}{more}."


def _baseline(contest: Contest) -> Iterator[str]:
    if stuck := [name for name, each in contest.standings.items() if each.at_baseline]:
        score = contest.standings[stuck[0]].scores[0]
        subject = f"{_listed(stuck, 'and')} {'are' if stuck[1:] else 'is'}"
        baseline = f"the {score.baseline_name} baseline, {_number(score.baseline or 0)}"
        yield f"{subject} not clearly better than {baseline}."


def _elsewhere(others: Sequence[Contest]) -> Iterator[str]:
    by_winner: dict[str | None, list[str]] = {}
    for contest in others:
        by_winner.setdefault(None if contest.gaps else contest.winner, []).append(contest.scale)
    for winner, scales in by_winner.items():
        where = _listed(scales, "and")
        if len(scales) > _MOST_NAMED:
            where = f"{'all' if len(by_winner) == 1 else f'{len(scales)} of'} the {len(others)} other scales"
        yield f"At {where}, {f'{winner} wins' if winner else 'there is no clear winner'}."


def _listed(names: Sequence[str], last: str) -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if names[1:] else names[0]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

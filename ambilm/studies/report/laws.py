"""Each objective's scaling law under one column. The page, laws.csv and MLflow all show these."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ambilm.stats.laws.comparison import LawComparison
from ambilm.stats.laws.law import Prediction, ScalingLaw
from ambilm.stats.laws.law_set import fit_laws
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.report.columns import Column
from ambilm.studies.report.law_runs import observe, select_runs
from ambilm.studies.report.means import SeedMean, why_unpaired
from ambilm.studies.report.scores import Score, group_by
from ambilm.studies.report.verdicts import Ranking

_Pair = tuple[str, str]


@dataclass(frozen=True)
class ColumnLaws:
    """The laws of one column's loss. Each mapping is by objective, and an `Unfit` in it is a refusal."""

    column: Column
    laws: Mapping[str, ScalingLaw]
    refused: Mapping[str, str]
    comparisons: Mapping[_Pair, LawComparison | Unfit]
    no_verdict: Mapping[_Pair, str | None]
    """Why each comparison may not call its leader the better. None only where it may."""
    predictions: Mapping[str, Prediction | Unfit]
    """What each law gives for the study's `predict`."""
    optima: Mapping[str, Mapping[float, Prediction | Unfit]]
    """The size that each law finds best at each of the study's `budgets`."""


def fit_column(
    column: Column, means: Sequence[SeedMean], target: Mapping[str, float], rankings: Sequence[Ranking]
) -> ColumnLaws:
    """Fit a law for each objective. `target` is `predict`, and `rankings` have the report's verdicts."""
    by_law = group_by(column.scores, lambda score: score.run.law)
    selections = {objective: select_runs(scores, means) for objective, scores in by_law.items()}
    observed = {}
    refused = {}
    for objective, selection in selections.items():
        try:
            if not selection.scores:
                raise Unfit("it has no run that a law can rest on")
            observed[objective] = observe(column, selection.scores)
        except Unfit as reason:
            refused[objective] = str(reason)

    counts = dict(target)
    corpus = counts.pop("unique_tokens", None)
    fitted = fit_laws(observed, counts.get("flops"), corpus)
    laws = dict(fitted.laws)
    refused |= fitted.refused
    for objective, selection in selections.items():
        if selection.omissions and objective in laws:
            notes = (f"The law leaves out {selection.omissions}.", *laws[objective].notes)
            laws[objective] = replace(laws[objective], notes=notes)
        elif selection.omissions:
            refused[objective] += f". It leaves out {selection.omissions}"

    comparisons = dict(fitted.comparisons)
    no_verdict = {}
    own_rankings = [ranking for ranking in rankings if ranking.column is column]
    for a, b in comparisons:
        obstacle = _why_incomparable(selections[a].scores, selections[b].scores)
        if obstacle:
            comparisons[a, b] = Unfit(obstacle)
        no_verdict[a, b] = _why_no_verdict(a, b, comparisons[a, b], own_rankings)

    budgets = sorted({score.run.budget for score in column.scores if score.run.budget})
    predictions = {name: _predict(law.on_corpus(corpus), counts) for name, law in laws.items() if counts}
    optima = {name: {flops: _optimum(law, flops) for flops in budgets} for name, law in laws.items()}
    return ColumnLaws(column, laws, refused, comparisons, no_verdict, predictions, optima)


def law_numbers(law: ScalingLaw) -> dict[str, float | None]:
    """Return a law's numbers under the names that laws.csv and MLflow give them."""
    numbers: dict[str, float | None] = {"runs": len(law.runs)}
    for name, fitted in law.values.items():
        numbers[name] = fitted.value if fitted else None
        numbers[f"{name}_low"] = fitted.low if fitted else None
        numbers[f"{name}_high"] = fitted.high if fitted else None
    numbers["passes"] = float(law.runs.repeats.passes.max()) if all(law.runs.corpora) else None
    numbers["held_out_error"] = law.held_out.error if law.held_out else None
    return numbers


def law_metrics(every: Sequence[ColumnLaws]) -> Iterator[tuple[str, float]]:
    """Yield the laws as named numbers for MLflow, such as `perplexity/nxtuni/alpha`."""
    for found in every:
        for objective, law in found.laws.items():
            for name, number in law_numbers(law).items():
                if number is not None:
                    yield f"{found.column.slug}/{objective}/{name}", number


def _why_incomparable(ours: Sequence[Score], theirs: Sequence[Score]) -> str | None:
    """Say why the scores behind two laws give no fair multiplier, if they give none."""
    for score in (*ours, *theirs):
        if score.result.why_no_verdict:
            return f"the result of {score.run.name} {score.result.why_no_verdict}"
        if not score.measured.has_items:
            return f"the result of {score.run.name} has no item scores"
    return why_unpaired([ours[0], theirs[0]])


def _why_no_verdict(
    a: str, b: str, comparison: LawComparison | Unfit, rankings: Sequence[Ranking]
) -> str | None:
    """A law adds no verdict of its own. It only repeats that of the runs which are nearest to its budget.

    So every rule of a verdict holds for it too, and it cannot raise the chance that a report names a false
    winner.
    """
    if isinstance(comparison, Unfit) or comparison.leader is None:
        return "neither leads"
    if comparison.extrapolated:
        return "only runs at that budget can give one"
    better, worse = (a, b) if comparison.leader == "a" else (b, a)
    of_both = [ranking for ranking in rankings if a in ranking.means and b in ranking.means]
    at_best_sizes = [ranking for ranking in of_both if ranking.scale.size is None]
    if not of_both:
        return "the two do not compete at any size"

    def distance(ranking: Ranking) -> float:
        return abs(math.log(ranking.means[a].at("flops") / comparison.flops))

    nearest = min(at_best_sizes or of_both, key=distance)
    difference = nearest.differences.get((better, worse))
    if difference and difference.verdict == "a":
        return None
    return f"the runs at {nearest.scale} earn none for {better}"


def _predict(law: ScalingLaw, target: Mapping[str, float]) -> Prediction | Unfit:
    try:
        return law.predict(**target)
    except Unfit as reason:
        return reason


def _optimum(law: ScalingLaw, flops: float) -> Prediction | Unfit:
    try:
        return law.isoflop_minimum(flops)
    except Unfit as reason:
        return reason

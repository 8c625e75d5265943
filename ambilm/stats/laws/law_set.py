"""The laws of several objectives for one loss. `ambilm fit` and a study's report both fit theirs here."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

from ambilm.stats.laws.comparison import LawComparison, compare_laws
from ambilm.stats.laws.law import ScalingLaw, fit_law
from ambilm.stats.laws.runs import Observations, Unfit


@dataclass(frozen=True)
class LawSet:
    """Each objective has a law or a reason for its refusal, and so has each pair of those with a law."""

    laws: Mapping[str, ScalingLaw]
    refused: Mapping[str, str]
    comparisons: Mapping[tuple[str, str], LawComparison | Unfit]


def fit_laws(
    observed: Mapping[str, Observations], flops: float | None = None, unique_tokens: float | None = None
) -> LawSet:
    """Fit each objective's law, and compare every two.

    They are compared at `flops` and on a corpus of `unique_tokens`, or else within their runs' range and on
    data like their runs'.
    """
    laws: dict[str, ScalingLaw] = {}
    refused: dict[str, str] = {}
    streams = sorted(observed)
    for name, runs in observed.items():
        try:
            laws[name] = fit_law(runs, streams.index(name))
        except Unfit as reason:
            refused[name] = str(reason)

    comparisons: dict[tuple[str, str], LawComparison | Unfit] = {}
    for a, b in combinations(laws, 2):
        try:
            comparisons[a, b] = compare_laws(*_on_the_same_data(laws[a], laws[b], unique_tokens), flops)
        except Unfit as reason:
            comparisons[a, b] = reason
    return LawSet(laws, refused, comparisons)


def _on_the_same_data(
    a: ScalingLaw, b: ScalingLaw, unique_tokens: float | None
) -> tuple[ScalingLaw, ScalingLaw]:
    """Keep a law whose runs barely repeated the corpus from being credited with new text for ever."""
    if unique_tokens is not None:
        return a.on_corpus(unique_tokens), b.on_corpus(unique_tokens)
    if a.corpora or b.corpora:
        return a.on(a.runs.largest_corpora), b.on(b.runs.largest_corpora)
    return a, b

"""The laws of several objectives for one loss. `ambilm fit` and a study's report both fit theirs here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from ambilm.stats.laws.comparison import LawComparison, compare_laws
from ambilm.stats.laws.law import ScalingLaw, fit_law
from ambilm.stats.laws.runs import Unfit


@dataclass(frozen=True)
class Observations:
    """One objective's runs, as the arguments of `fit_law`."""

    parameters: Sequence[float]
    tokens: Sequence[float]
    loss: Sequence[float]
    flops: Sequence[float] | None = None
    trunks: Sequence[int] | None = None


@dataclass(frozen=True)
class LawSet:
    """Each objective has a law or a reason for its refusal, and so has each pair of those with a law."""

    laws: Mapping[str, ScalingLaw]
    refused: Mapping[str, str]
    comparisons: Mapping[tuple[str, str], LawComparison | Unfit]


def fit_laws(observed: Mapping[str, Observations], flops: float | None = None) -> LawSet:
    """Fit each objective's law, and compare every two at `flops` or at the largest budget they share."""
    laws: dict[str, ScalingLaw] = {}
    refused: dict[str, str] = {}
    for name, runs in observed.items():
        try:
            laws[name] = fit_law(runs.parameters, runs.tokens, runs.loss, runs.flops, trunks=runs.trunks)
        except Unfit as reason:
            refused[name] = str(reason)

    comparisons: dict[tuple[str, str], LawComparison | Unfit] = {}
    for a, b in combinations(laws, 2):
        try:
            comparisons[a, b] = compare_laws(laws[a], laws[b], flops)
        except Unfit as reason:
            comparisons[a, b] = reason
    return LawSet(laws, refused, comparisons)

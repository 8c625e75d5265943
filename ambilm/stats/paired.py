"""Paired tests give intervals and verdicts over seeds and items together. Nothing here is random.

`samples.py` lines the items up, `uncertainty.py` measures the error, and `multiplicity.py` corrects.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ambilm.stats.items import ItemScores
from ambilm.stats.multiplicity import Pair, holm
from ambilm.stats.samples import Sample, Seeds, line_up
from ambilm.stats.uncertainty import Uncertainty

Verdict = Literal["a", "b", "undecided"]

LEVEL = 0.05
"""The chance of a false verdict, and of an interval that misses the truth."""
NORMAL_95 = 1.96
"""Half of the 95% interval in standard errors, for a metric of which only the standard error is known."""
MOST_SEEDS = 100
"""The largest number of seeds that `Contrast.seeds_needed` considers."""

_POWER = 0.8
_FEW_HITS = 5


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% interval. The interval is infinite if there is only one cluster."""

    mean: float
    low: float
    high: float
    stderr: float
    seeds: int


@dataclass(frozen=True)
class Difference:
    """A minus B, with its 95% interval. The interval is infinite if there is only one cluster."""

    difference: float
    low: float
    high: float
    p_value: float
    """The two-sided p-value. Neither it nor the interval is corrected for the number of comparisons."""
    p_holm: float
    """The p-value after Holm's correction."""
    verdict: Verdict
    """The better one, if `p_holm` is below 0.05."""
    detectable: float
    """The smallest true gap that would get a verdict about 80% of the time, with the correction at its
    strictest. Infinite if the items are too few, or if nothing varied, so that the noise is unknown."""
    one_seed: bool
    """Whether a side has only one run. The test is then of these runs, and not of the objectives."""


@dataclass(frozen=True)
class Contrast:
    """The test of A minus B, before any correction for the other comparisons that are made with it."""

    difference: float
    low: float
    high: float
    p_value: float
    uncertainty: Uncertainty
    clusters: int
    one_seed: bool
    candidates: int = 1
    """How many candidates the side that is ahead was chosen from. The p-value has paid for that."""

    def judged(self, p_holm: float, comparisons: int, higher_is_better: bool) -> Difference:
        """Give the verdict, from the p-value as it was corrected for this many `comparisons`."""
        better: Verdict = "a" if (self.difference > 0) == higher_is_better else "b"
        return Difference(
            difference=self.difference,
            low=self.low,
            high=self.high,
            p_value=self.p_value,
            p_holm=p_holm,
            verdict=better if p_holm < LEVEL else "undecided",
            detectable=self._detectable(self.uncertainty, comparisons),
            one_seed=self.one_seed,
        )

    def seeds_needed(self, comparisons: int) -> int | None:
        """Estimate how many seeds would detect a true gap of this size. None if `MOST_SEEDS` would not."""
        for seeds in range(self.uncertainty.seeds + 1, MOST_SEEDS + 1):
            if self._detectable(self.uncertainty.with_seeds(seeds), comparisons) <= abs(self.difference):
                return seeds
        return None

    def _detectable(self, uncertainty: Uncertainty, comparisons: int) -> float:
        level = LEVEL / comparisons / self.candidates
        if _sign_test(self.clusters) >= level:
            return math.inf
        # With many seeds and items, and one comparison, this is the usual 1.96 + 0.84 standard errors.
        return uncertainty.half_width(level) + uncertainty.half_width(2 * (1 - _POWER)) or math.inf


def compare_objectives(scores: Mapping[str, Seeds], *, higher_is_better: bool) -> dict[Pair, Difference]:
    """Test each pair (A, B), with A before B in `scores`. The chance of any false verdict is 5%."""
    found = contrasts({name: [seeds] for name, seeds in scores.items()}, higher_is_better=higher_is_better)
    corrected = holm([each.p_value for each in found.values()])
    differences = {}
    for (pair, contrast), p_holm in zip(found.items(), corrected, strict=True):
        differences[pair] = contrast.judged(p_holm, len(found), higher_is_better)
    return differences


def contrasts(candidates: Mapping[str, Sequence[Seeds]], *, higher_is_better: bool) -> dict[Pair, Contrast]:
    """Test each pair (A, B), with A before B. Each stands with the best of its candidates, such as sizes."""
    lined_up = iter(line_up([seeds for own in candidates.values() for seeds in own]))
    samples = {}
    for name, own in candidates.items():
        samples[name] = [next(lined_up) for _ in own]
        samples[name].sort(key=lambda sample: sample.mean, reverse=higher_is_better)
    found = {}
    for a, b in itertools.combinations(samples, 2):
        found[a, b] = _contrast_of_best(samples[a], samples[b], higher_is_better)
    return found


def estimate(seeds: Seeds) -> Estimate:
    """Estimate one objective's mean, for an error bar. Two bars may overlap where the paired test is sure."""
    [sample] = line_up([seeds])
    uncertainty, mean = Uncertainty.of(sample), sample.mean
    width = uncertainty.half_width(LEVEL)
    items = seeds[0]
    if _counts_hits(items) and not items.pseudo:
        without_copies = np.unique(np.asarray(items.ids), return_index=True)[1]
        width = max(width, _width_for_few_hits(mean, float(items.counts[without_copies].sum())))
    return Estimate(mean, mean - width, mean + width, uncertainty.stderr, len(seeds))


def against_baseline(
    seeds: Seeds, baseline: float, *, higher_is_better: bool, varies: bool = False
) -> Difference:
    """Test an objective (A) against its baseline (B). The verdict `a` says that A beats it.

    A baseline that has item scores is paired with them, and a perplexity is then compared as a loss. Without
    any, it is a constant such as chance, unless it `varies` from item to item, as the majority label does.
    It is then taken at its worst: to be right just where the objective is wrong.
    """
    runs = list(seeds)
    paired = next(filter(None, (run.of_baseline() for run in runs)), None)
    if paired and paired.adds_up_to(baseline):
        losses = [replace(run, exponential=False) for run in runs]
        ours, theirs = line_up([losses, [replace(paired, exponential=False)]])
    else:
        [ours] = line_up([runs])
        theirs = replace(
            ours,
            values=np.array([baseline]),
            shares=-ours.shares if varies else np.zeros_like(ours.shares),
            noise=0.0,
            totals=baseline * ours.counts,
        )
    # A baseline has no luck of its own. It is given the objective's seeds, all alike.
    theirs = replace(theirs, values=theirs.values.repeat(len(ours.values)), runs=ours.runs)
    found = _contrast(ours, theirs, by_signs_too=_counts_hits(runs[0]))
    return found.judged(found.p_value, 1, higher_is_better)


def _counts_hits(items: ItemScores) -> bool:
    return items.accuracy and not items.exponential


def _contrast_of_best(a: Sequence[Sample], b: Sequence[Sample], higher_is_better: bool) -> Contrast:
    """Test the first of `a` against the first of `b`, each of which was chosen for its mean.

    A side is better only if its choice beats every candidate of the other. That choice had as many chances
    to be lucky as it has candidates, which Bonferroni's correction pays for.
    """
    if len(a) == len(b) == 1:
        return _contrast(a[0], b[0])
    for_a = [_contrast(a[0], each, candidates=len(a)) for each in b]
    for_b = [_contrast(each, b[0], candidates=len(b)) for each in a]
    a_is_ahead = (for_a[0].difference > 0) == higher_is_better
    weakest = max(for_a if a_is_ahead else for_b, key=lambda each: each.p_value)
    decide_low, decide_high = (for_a, for_b) if higher_is_better else (for_b, for_a)
    return replace(
        weakest,
        difference=for_a[0].difference,
        low=min(each.low for each in decide_low),
        high=max(each.high for each in decide_high),
        one_seed=any(each.one_seed for each in (*for_a, *for_b)),
    )


def _contrast(a: Sample, b: Sample, candidates: int = 1, by_signs_too: bool = True) -> Contrast:
    gap, uncertainty = a.mean - b.mean, Uncertainty.of(a, b)
    width = uncertainty.half_width(LEVEL / candidates)
    low, high, p_value = gap - width, gap + width, uncertainty.p_value(gap)
    if by_signs_too:
        # The t-test can claim more than the signs allow, as for accuracies that differ on four questions.
        floor = _sign_test(int(np.count_nonzero(~np.isclose(a.totals, b.totals, rtol=1e-12, atol=0))))
        p_value = max(p_value, floor)
        if floor * candidates >= LEVEL:
            low, high = min(low, 0.0), max(high, 0.0)
    return Contrast(
        difference=gap,
        low=low,
        high=high,
        p_value=min(candidates * p_value, 1.0),
        uncertainty=uncertainty,
        clusters=len(a.totals),
        one_seed=min(a.runs, b.runs) == 1,
        candidates=candidates,
    )


def _sign_test(differing: int) -> float:
    """Return the probability that chance alone puts all of this many clusters on one side."""
    return min(2.0 ** (1 - differing), 1.0)


def _width_for_few_hits(accuracy: float, trials: float) -> float:
    """Return the distance to the far end of Wilson's interval where hits or misses are few, and else 0.

    The items' own spread then says too little: with no hit at all, it is 0.
    """
    rarer = min(accuracy, 1 - accuracy)
    if not 0 <= rarer * trials < _FEW_HITS:
        return 0.0
    pull = NORMAL_95**2 / trials
    spread = math.sqrt(pull * rarer * (1 - rarer) + pull**2 / 4)
    return (rarer + pull / 2 + spread) / (1 + pull) - rarer

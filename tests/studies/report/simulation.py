"""Made-up studies through the report's own code: how often they name a winner, and how often intervals cover.

python -m tests.studies.report.simulation 400     prints the table in docs/guides/reports.md

Any further arguments pick the rows whose names hold them.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ambilm.evaluation.results import Metric, identified, perplexity_of
from ambilm.records.provenance import Provenance
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.scores import Amounts, EvaluationLabel, RunLabel, ScoreTable, scores_in
from tests.records.samples import result_of

LOSS, PLATEAU = 3.0, 6.0
GAP = 0.1
"""The real gap at which power is measured, in nats."""
BY_SEED, BY_DOCUMENT, NOISE = 0.01, 0.05, 0.02
"""Standard deviations: of a run's luck, of how a document suits an objective, and of a run on a document."""


def run_of(objective, seed, size="s", budget=None):
    name = f"{size}-{objective}-s{seed}"
    return RunLabel(name, size, objective, seed, budget, competes=True, law=objective)


def table_of(metrics, stuck=()):
    """`metrics` is by run and evaluation. Every run has weights of its own."""
    runs = list(dict.fromkeys(run for run, _ in metrics))
    names = frozenset(run.name for run in runs)
    labels = {name: EvaluationLabel(name, name, 1.0, (), names) for _, name in metrics}
    scores = []
    for (run, name), metric in metrics.items():
        result = result_of(name, 1, {"score": metric}, provenance=Provenance(run.name, {}, None, 1))
        scores += scores_in(result, run, labels[name], Amounts(1000, 1000, 1000), run in stuck)
    return ScoreTable(runs, list(labels.values()), scores)


@dataclass(frozen=True)
class Perplexities:
    """Equally good objectives, but for the first, which is better by `gap` on the first evaluation."""

    objectives: int = 2
    seeds: int = 3
    documents: int = 60
    spread: float = 0.0
    """The standard deviation of the logarithm of a document's length."""
    evaluations: int = 1
    copies: int = 1
    stuck: float = 0.0
    """The chance that a run never leaves the plateau."""
    sizes: int = 1
    """At one budget. All are equally good for the second objective, and only one for any other."""
    by_seed: float = BY_SEED
    by_document: float = BY_DOCUMENT

    def draw(self, rng, gap):
        """Return a table of scores, and the true score of each run on each evaluation."""
        places = [(f"o{each}", f"n{size}") for each in range(self.objectives) for size in range(self.sizes)]
        budget = 1e9 if self.sizes > 1 else None
        sides = {
            place: [run_of(place[0], s, place[1], budget) for s in range(self.seeds)] for place in places
        }
        stuck = {run for runs in sides.values() for run in runs if rng.random() < self.stuck}
        metrics, truth = {}, {}
        for label in (f"e{index}" for index in range(self.evaluations)):
            tokens = np.ceil(500 * np.exp(self.spread * rng.normal(size=self.documents)))
            hardness = rng.normal(0, 0.3, self.documents)
            for (objective, size), runs in sides.items():
                true = LOSS - gap * ((objective, label) == ("o0", "e0"))
                true += 0.5 * (objective != "o1" and size != "n0")
                suits = rng.normal(0, self.by_document, self.documents)
                for run in runs:
                    luck = rng.normal(0, self.by_seed) + rng.normal(0, NOISE, self.documents)
                    losses = (PLATEAU if run in stuck else true) + hardness + suits + luck
                    metrics[run, label] = self._perplexity(losses, tokens)
                    truth[run, label] = math.exp(true)
        return table_of(metrics, stuck), truth

    def _perplexity(self, losses, tokens):
        """It has no baseline, which could only take verdicts away."""
        ids = np.arange(self.documents).repeat(self.copies)
        loss = Metric.mean((losses * tokens)[ids], tokens[ids], higher_is_better=False)
        return perplexity_of(identified(loss, ids))


@dataclass(frozen=True)
class Classifiers:
    """Two labels are equally common. One classifier gives the majority label of training, and one the other.

    The first also reads the answer off `3 * gap` of the items, which adds half as much to its accuracy.
    """

    items: int = 277

    def draw(self, rng, gap):
        is_majority = rng.random(self.items) < 0.5
        is_read = rng.random(self.items) < 3 * gap
        metrics, truth = {}, {}
        for objective, hits, true in (
            ("o0", ~is_majority | is_read, 0.5 + 1.5 * gap),
            ("o1", is_majority, 0.5),
        ):
            for seed in range(3):
                metrics[run_of(objective, seed), "e0"] = against_majority(hits, is_majority)
                truth[run_of(objective, seed), "e0"] = true
        return table_of(metrics), truth


def against_majority(hits, is_majority):
    metric = Metric.mean(hits, higher_is_better=True, baseline=is_majority.mean(), baseline_name="majority")
    metric = replace(metric, item_scores=metric.item_scores.with_baseline(is_majority))
    return identified(metric, np.arange(len(hits)))


STUDIES = {
    "Three seeds, 60 equal documents": Perplexities(),
    "Two seeds": Perplexities(seeds=2),
    "One seed": Perplexities(seeds=1),
    "Luck between seeds only": Perplexities(by_seed=0.02, by_document=0),
    "Six objectives": Perplexities(objectives=6),
    **{f"20 documents, σ = {s:g}": Perplexities(documents=20, spread=s, by_seed=0) for s in (1, 1.5, 2)},
    **{f"100 documents, σ = {s:g}": Perplexities(documents=100, spread=s, by_seed=0) for s in (1.5, 2)},
    "Ten copies of each document": Perplexities(copies=10, by_seed=0),
    "Six objectives, half the runs stuck": Perplexities(objectives=6, stuck=0.5),
    "17 columns": Perplexities(evaluations=17, by_seed=0),
    "The best of three sizes": Perplexities(sizes=3),
    "Classifiers that ignore the input": Classifiers(),
}


def rates(study, times, gap=0.0):
    """Return the share of studies in which each thing happens, and the share of intervals that cover."""
    rng, counts, covers = np.random.default_rng(0), Counter(), {"means": [], "differences": []}
    for _ in range(times):
        table, truth = study.draw(rng, gap)
        found = analyse(table, {})
        rankings = found.by_budget or found.by_scale
        verdicts = [each.verdict for ranking in rankings for each in ranking.differences.values()]
        counts["winner"] += any(ranking.winner for ranking in rankings)
        counts["verdict"] += any(verdict != "undecided" for verdict in verdicts)
        counts["first wins"] += rankings[0].winner == "o0"
        counts["first beats the baseline"] += not rankings[0].means["o0"].at_baseline
        _note_coverage(found, rankings, truth, covers)
    shares = {name: count / times for name, count in counts.items()}
    return shares | {name: float(np.mean(hits)) if hits else math.nan for name, hits in covers.items()}


def _note_coverage(found, rankings, truth, covers):
    """A stuck run and a single seed claim nothing about an objective, so their intervals are not counted."""

    def claims(mean):
        return len(mean.scores) > 1 and not any(score.stuck for score in mean.scores)

    for column in found.columns:
        for mean in filter(claims, found.means[column]):
            true = truth[mean.run, column.evaluation.name]
            covers["means"].append(abs(mean.value - true) <= mean.half_width)
    for ranking in rankings:
        best = {}
        for name, entrant in ranking.entrants.items():
            if claims(entrant.best):
                best[name] = min(
                    truth[mean.run, ranking.column.evaluation.name] for mean in entrant.candidates
                )
        for (a, b), difference in ranking.differences.items():
            if a in best and b in best:
                covers["differences"].append(difference.low <= best[a] - best[b] <= difference.high)


def main(times, patterns):
    print(
        "| Simulated study | Names a winner | Any verdict on a pair | Means covered | Gaps covered | Power |"
    )
    print("|---|---|---|---|---|---|")
    for name, study in STUDIES.items():
        if patterns and not any(pattern in name for pattern in patterns):
            continue
        placebo, real = rates(study, times), rates(study, times // 4, GAP)
        shares = [placebo[key] for key in ("winner", "verdict", "means", "differences")]
        power = real["first wins"]
        if isinstance(study, Classifiers):
            key = "first beats the baseline"
            name, shares[0], power = f"{name} (beat the majority)", placebo[key], real[key]
        cells = ["" if math.isnan(share) else f"{share:.1%}" for share in shares]
        print(f"| {name} | {' | '.join(cells)} | {power:.0%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

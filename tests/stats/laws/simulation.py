"""Runs drawn from known laws, and how often the intervals cover the truth.

`python -m tests.stats.laws.simulation` prints the table of docs/guides/scaling-laws.md.
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from ambilm.stats.laws.comparison import compare_laws
from ambilm.stats.laws.law import fit_law
from ambilm.stats.laws.runs import Unfit

TRUTH = {"E": 1.8, "A": 480.0, "B": 2100.0, "alpha": 0.35, "beta": 0.37}
RIVAL = TRUTH | {"A": 540.0}
SIZES, TOKENS = (1e7, 3e7, 1e8, 3e8, 1e9), (1e9, 3e9, 1e10)
DESIGNS = {
    "3 sizes, 3 token counts, 3 seeds": {"sizes": 3, "budgets": 3, "seeds": 3},
    "4 sizes, 3 token counts, 3 seeds": {"sizes": 4, "budgets": 3, "seeds": 3},
    "4 sizes, 3 token counts, 1 seed": {"sizes": 4, "budgets": 3, "seeds": 1},
    "3 sizes, 3 token counts from one trunk, 3 seeds": {"sizes": 3, "budgets": 3, "seeds": 3, "shared": True},
    "3 sizes, 1 token count, 3 seeds": {"sizes": 3, "budgets": 1, "seeds": 3},
    "5 sizes, 1 token count, 3 seeds": {"sizes": 5, "budgets": 1, "seeds": 3},
    "5 sizes, 1 token count, 1 seed": {"sizes": 5, "budgets": 1, "seeds": 1},
}


def true_loss(law, n, d):
    return law["E"] + law["A"] / n ** law["alpha"] + law["B"] / d ** law["beta"]


def searched_optimum(law, flops, cost=lambda n: 6 * n):
    """The best size and its loss, by search and not by formula."""

    def loss(log_n):
        return true_loss(law, np.exp(log_n), flops / cost(np.exp(log_n)))

    found = minimize_scalar(loss, bounds=(5, 40), method="bounded", options={"xatol": 1e-9})
    return np.exp(found.x), found.fun


def searched_budget(curve, loss):
    """The FLOPs at which `curve`, a function of them, reaches `loss`."""
    return np.exp(brentq(lambda log_c: curve(np.exp(log_c)) - loss, 30, 70, xtol=1e-10))


def draw_runs(rng, law=TRUTH, sizes=4, budgets=3, seeds=3, noise=0.005, shared=False):
    """The arguments of `fit_law`. If `shared`, most of the noise is common to a size and seed's budgets."""
    n, d, seed = np.array(list(product(SIZES[:sizes], TOKENS[:budgets], range(seeds)))).T
    errors, trunks = rng.standard_normal(len(n)), None
    if shared:
        trunks = np.unique(n + seed, return_inverse=True)[1]
        errors = 0.44 * errors + 0.9 * rng.standard_normal(len(n))[trunks]
    return {
        "parameters": n,
        "tokens": d,
        "loss": true_loss(law, n, d) * np.exp(noise * errors),
        "trunks": trunks,
    }


def coverage(repeats, **design):
    """For each quantity, the share of intervals that hold the truth. `fitted` is the share not refused."""
    rng, hits, laws = np.random.default_rng(1), defaultdict(list), ([], [])
    n, d = 10 * SIZES[design["sizes"] - 1], 10 * TOKENS[-1] if design["budgets"] > 1 else TOKENS[0]
    flops = 6 * n * d

    def curve(law):
        if design["budgets"] == 1:
            return lambda c: true_loss(law, c / 6 / d, d)
        return lambda c: searched_optimum(law, c)[1]

    for repeat in range(repeats):
        truth = (TRUTH, RIVAL)[repeat % 2]
        try:
            law = fit_law(**draw_runs(rng, truth, **design))
        except Unfit:
            continue
        laws[repeat % 2].append(law)
        pairs = {name: (getattr(law, name), value) for name, value in truth.items() if getattr(law, name)}
        pairs["loss"] = law.predict(n, d).loss, true_loss(truth, n, d)
        if law.fixed_tokens:
            pairs["E"] = law.E, true_loss(truth, np.inf, d)
        else:
            pairs["optimal size"] = law.predict(flops=flops).parameters, searched_optimum(truth, flops)[0]
        for name, (estimate, value) in pairs.items():
            hits[name].append(estimate.low <= value <= estimate.high)
    budget = laws[0][0].runs.flops.max()
    multiplier = searched_budget(curve(RIVAL), curve(TRUTH)(budget)) / budget
    for a, b in zip(*laws, strict=False):
        estimate = compare_laws(a, b).multiplier
        hits["multiplier"].append(estimate.low <= multiplier <= estimate.high)
    return {"fitted": sum(map(len, laws)) / repeats} | {name: np.mean(each) for name, each in hits.items()}


if __name__ == "__main__":
    for title, design in DESIGNS.items():
        shares = coverage(int(sys.argv[1]) if sys.argv[1:] else 300, **design)
        print(f"{title}: {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}", flush=True)

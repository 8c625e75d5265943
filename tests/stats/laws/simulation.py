"""Studies drawn from known laws, and how often the intervals cover the truth.

`python -m tests.stats.laws.simulation [PATTERN]` prints the table of docs/guides/scaling-laws.md, or the rows
whose titles match.
"""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from ambilm.stats.laws.comparison import LawComparison
from ambilm.stats.laws.law_set import fit_laws
from ambilm.stats.laws.repeats import Source
from ambilm.stats.laws.runs import ItemErrors, Observations

TRUTH = {"E": 1.8, "A": 480.0, "B": 2100.0, "alpha": 0.35, "beta": 0.37}
RIVAL = TRUTH | {"A": 540.0}
SIZES, TOKENS = (1e7, 3e7, 1e8, 3e8, 1e9), (1e9, 3e9, 1e10, 3e10, 1e11)
STUDIES = 50
DOCUMENTS = 50
REAL_MULTIPLIER = 1.5


def true_loss(law, n, d):
    return law["E"] + law["A"] / n ** law["alpha"] + law["B"] / d ** law["beta"]


def worth(tokens, unique, r_star):
    """The new tokens that `tokens` of a corpus are worth, as Muennighoff et al. write it."""
    read = np.minimum(tokens, unique)
    return read * (1 + r_star * (1 - np.exp(-(tokens / read - 1) / r_star)))


def searched_optimum(law, flops, cost=lambda n: 6 * n, discount=lambda d: d):
    """The best size and its loss, by search and not by formula."""

    def loss(log_n):
        return true_loss(law, np.exp(log_n), discount(flops / cost(np.exp(log_n))))

    found = minimize_scalar(loss, bounds=(5, 40), method="bounded", options={"xatol": 1e-9})
    return np.exp(found.x), found.fun


def searched_budget(curve, loss):
    """The FLOPs at which `curve`, a function of them, reaches `loss`."""
    return np.exp(brentq(lambda log_c: curve(np.exp(log_c)) - loss, 30, 70, xtol=1e-10))


@dataclass(frozen=True)
class World:
    """A study's design, the truth behind it, and its luck. Each kind of luck is a share of the loss."""

    sizes: int = 4
    budgets: int = 4
    seeds: int = 3
    noise: float = 0.005
    """Each run's own luck."""
    trunk_noise: float = 0.0
    seed_noise: float = 0.0
    item_noise: float = 0.0
    """How much a sample of documents favours one objective, at all its sizes and seeds."""
    knows_seeds: bool = True
    passes: float | None = None
    """The passes over the corpus at the most tokens."""
    r_star: float = 15.39
    penalty: float = 0.0
    """How much worse the largest size is than it would be if tuned. The truth does not have it."""
    drift: float = 0.0
    """How much alpha falls for each factor of e in size, which makes the law's form wrong."""
    kink: float = 1.0
    """The factor on alpha from the third size on, which makes it wrong in another way."""

    @property
    def unique(self):
        return TOKENS[self.budgets - 1] / self.passes if self.passes else np.inf

    def loss(self, n, d, law=TRUTH):
        bent = n * np.exp(-self.drift / 2 / law["alpha"] * np.log(n / SIZES[0]) ** 2)
        bent = bent * np.maximum(n / SIZES[2], 1) ** (self.kink - 1)
        return true_loss(law, bent, worth(d, self.unique, self.r_star))

    def draw(self, rng, law=TRUTH, difficulty=0.0):
        """One objective's runs. `difficulty` [documents] is what all objectives find hard."""
        size, budget, seed = np.array(list(product(*map(range, (self.sizes, self.budgets, self.seeds))))).T
        n, d = np.array(SIZES)[size], np.array(TOKENS)[budget]
        errors = self.noise * rng.standard_normal(len(n))
        errors += self.trunk_noise * rng.standard_normal((self.sizes, self.seeds))[size, seed]
        errors += self.seed_noise * rng.standard_normal(self.seeds)[seed]
        loss = self.loss(n, d, law) * np.exp(errors) * (1 + self.penalty * (size == self.sizes - 1))
        items = None
        if self.item_noise:
            taste = self.item_noise * np.sqrt(DOCUMENTS) * rng.standard_normal(DOCUMENTS)
            by_document = loss[:, None] * (1 + difficulty + taste)
            loss = by_document.mean(1)
            shares = (by_document - loss[:, None]) / np.sqrt(DOCUMENTS * (DOCUMENTS - 1))
            items = ItemErrors(shares, DOCUMENTS - 1)
        corpora = [(Source(1.0, self.unique),)] * len(n) if self.passes else None
        return Observations(
            n, d, loss, seeds=seed if self.knows_seeds else None, corpora=corpora, items=items
        )


def draw_runs(rng, law=TRUTH, **world):
    return World(**world).draw(rng, law)


IN_SIZE = World(sizes=5, budgets=1, noise=0.003)
GRID = World(noise=0.003)
REPEATED = World(budgets=5, seeds=2, noise=0.003, passes=16)
WORLDS = {
    "4 x 4 x 3": GRID,
    "4 x 4 x 1, as a table without seeds": replace(GRID, seeds=1, knows_seeds=False),
    "5 x 1 x 3": IN_SIZE,
    "5 x 1 x 3, luck of seeds and items": replace(IN_SIZE, seed_noise=0.003, item_noise=0.005),
    "5 x 1 x 1, luck of seeds and items": replace(IN_SIZE, seeds=1, seed_noise=0.003, item_noise=0.005),
    "4 x 5 x 2, 16 passes, R* = 15": REPEATED,
    "4 x 5 x 2, 16 passes, R* = 500": replace(REPEATED, r_star=500),
    "4 x 1 x 3, 1% penalty": replace(IN_SIZE, sizes=4, penalty=0.01),
    "5 x 1 x 3, 1% penalty": replace(IN_SIZE, penalty=0.01),
    "4 x 1 x 3, alpha drifts": replace(IN_SIZE, sizes=4, drift=0.05),
    "4 x 1 x 3, alpha breaks down by a fifth": replace(IN_SIZE, sizes=4, kink=0.8),
    "5 x 1 x 3, alpha breaks up by a fifth": replace(IN_SIZE, kink=1.2),
}


def simulate(world, studies):
    """Fit two equal objectives in each study, of which the second pays `REAL_MULTIPLIER` times the FLOPs.

    Returns lists of outcomes by name. A quantity's list says whether each interval that was given held the
    truth. `prediction` is at ten times the largest size and, where they vary, ten times the most tokens.
    """
    rng, outcomes = np.random.default_rng(1), defaultdict(list)
    for _ in range(studies):
        difficulty = 0.1 * rng.standard_normal(DOCUMENTS)
        a, b = (world.draw(rng, difficulty=difficulty) for _ in "ab")
        b = replace(b, flops=REAL_MULTIPLIER * 6 * b.parameters * b.tokens)
        fitted = fit_laws({"a": a, "b": b})
        outcomes["refused"] += [True] * len(fitted.refused)
        for law in fitted.laws.values():
            _judge_law(world, law, outcomes)

        comparison = fitted.comparisons.get(("a", "b"))
        is_given = isinstance(comparison, LawComparison)
        outcomes["power"].append(is_given and comparison.leader == "a")
        if is_given:
            outcomes["multiplier"].append(_holds(comparison.multiplier, REAL_MULTIPLIER))
            outcomes["false crossing"].append(any(each.low and each.high for each in comparison.crossings))
    return outcomes


def _holds(fitted, truth):
    return fitted.low <= truth <= fitted.high


def _judge_law(world, law, outcomes):
    n, d = 10 * SIZES[world.sizes - 1], TOKENS[world.budgets - 1] * (10 if world.budgets > 1 else 1)
    far = law.predict(n, d).loss
    outcomes["refused"].append(far.low is None)
    if far.low is None:
        return
    outcomes["prediction"].append(_holds(far, world.loss(n, d)))
    outcomes["half width"].append((far.high - far.low) / 2 / far.value)
    near = SIZES[1] * 2, TOKENS[min(world.budgets - 1, 1)]
    outcomes["within"].append(_holds(law.predict(*near).loss, world.loss(*near)))
    if world.drift or world.kink != 1:  # then there are no true values
        return
    truth = TRUTH | {"R_star": world.r_star}
    if law.fixed_tokens:
        truth["E"] = true_loss(TRUTH, np.inf, d)
    for name, fitted in law.values.items():
        if fitted:
            outcomes[name].append(_holds(fitted, truth[name]))
    if not law.fixed_tokens:
        flops, cost = 6 * n * d, law.draws.cost
        size = searched_optimum(TRUTH, flops, cost, lambda each: worth(each, world.unique, world.r_star))[0]
        outcomes["optimal size"].append(_holds(law.predict(flops=flops).parameters, size))


if __name__ == "__main__":
    for title, world in WORLDS.items():
        if sys.argv[1:] and not re.search(sys.argv[1], title):
            continue
        outcomes = simulate(world, STUDIES)
        width = np.median(outcomes.pop("half width"))
        shares = ", ".join(f"{name} {sum(each)}/{len(each)}" for name, each in outcomes.items())
        print(f"{title}: {shares}, median half width {width:.1%}", flush=True)

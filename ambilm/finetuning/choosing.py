"""Every choice among a grid's trials: which rates to add, and which setting or trial is the best.

A `Chooser` sees the scores on one part of dev and nothing else. It widens the grid by those scores, and
chooses only among the rates that it came to itself. So what one half of dev chooses owes nothing to the
other half, on which it is then scored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, Self

from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.config import Attention, FinetuneConfig, Trial
from ambilm.finetuning.scoring import CLEARLY, HALVES, Part, PartScore

Outcomes = Mapping[Trial, Mapping[str, Any]]
"""Each finished trial's record, with the keys of `scoring.score_trial`."""
Setting = tuple[Trial, ...]
"""The trials that differ only in their seeds."""
Edge = Literal["lowest", "highest"]

_STEP = 3
"""The factor between an added rate and its neighbour."""
_PLAUSIBLE_RATES = (1e-5, 2e-2)
"""Where a grid whose rates all score alike looks for one that does better."""


@dataclass(frozen=True)
class Chooser:
    """One part of dev, with the learning rates that it may choose among."""

    config: FinetuneConfig
    outcomes: Outcomes
    part: Part
    rates: Mapping[Attention, tuple[float, ...]]
    """The rates under each attention: those that were given, and then those that were added."""

    def settings(self, attention: Attention | None = None) -> list[Setting]:
        """List its settings, under one attention or all. Those of one batch size are adjacent."""
        settings = []
        for batch in self.config.batch:
            for each in (attention,) if attention else self.config.attention:
                for rate in self.rates[each]:
                    settings.append(tuple(Trial(batch, each, rate, seed) for seed in self.config.seed))
        return settings

    def trials(self, attention: Attention | None = None) -> list[Trial]:
        return [trial for setting in self.settings(attention) for trial in setting]

    def ranking(self, attention: Attention | None = None) -> list[Setting]:
        """Sort the settings by their means over seeds, best first. A tie goes by the settings' values."""
        return sorted(self.settings(attention), key=lambda setting: (self._badness(setting), setting))

    def best_trial(self) -> Trial:
        return min(self.trials(), key=lambda trial: (self._badness((trial,)), trial))

    def edge(self, attention: Attention) -> Edge | None:
        """Name the end of its rates that scores better than every other rate, if one does."""
        by_rate = self._badness_by_rate(attention)
        leaders = [rate for rate, badness in by_rate.items() if badness == min(by_rate.values())]
        if len(by_rate) == 1 or len(leaders) > 1:
            return None
        edges: dict[float, Edge] = {min(by_rate): "lowest", max(by_rate): "highest"}
        return edges.get(leaders[0])

    def widened(self) -> Self:
        """Add the rates that its scores ask for, up to the first whose trials have not all run."""
        chooser = self
        for attention in self.config.attention:
            while rate := chooser._next_rate(attention):
                chooser = replace(
                    chooser, rates={**chooser.rates, attention: (*chooser.rates[attention], rate)}
                )
        return chooser

    def _next_rate(self, attention: Attention) -> float | None:
        rates = self.rates[attention]
        if len(rates) >= len(self.config.lr) + self.config.most_added_rates:
            return None
        if any(trial not in self.outcomes for trial in self.trials(attention)):
            return None
        higher, lower = float(f"{max(rates) * _STEP:.2g}"), float(f"{min(rates) / _STEP:.2g}")
        if self._is_flat(attention):
            if higher <= _PLAUSIBLE_RATES[1]:
                return higher
            if lower >= _PLAUSIBLE_RATES[0]:
                return lower
        return {"highest": higher, "lowest": lower, None: None}[self.edge(attention)]

    def _is_flat(self, attention: Attention) -> bool:
        """Tell whether the best setting is at the baseline, or no rate is clearly worse than it.

        Which rate leads is then mostly luck. The second case is that of a task on which a model scores above
        the baseline before it has learnt anything.
        """
        best = [self._score(trial) for trial in self.ranking(attention)[0]]
        if not any(score["beats_baseline"] for score in best):
            return True
        badnesses = self._badness_by_rate(attention).values()
        return max(badnesses) - min(badnesses) <= CLEARLY * fmean(score["stderr"] for score in best)

    def _badness_by_rate(self, attention: Attention) -> dict[float, float]:
        """Return the badness of each rate's best setting."""
        by_rate: dict[float, float] = {}
        for setting in self.ranking(attention):
            by_rate.setdefault(setting[0].lr, self._badness(setting))
        return by_rate

    def _badness(self, setting: Setting) -> float:
        """Return a number that is lowest for the best mean over seeds."""
        mean = math.fsum(self._score(trial)["value"] for trial in setting) / len(setting)
        return TASKS[self.config.task].sort_key(round(mean, 12))  # rounding errors must not break a tie

    def _score(self, trial: Trial) -> PartScore:
        score: PartScore = self.outcomes[trial]["parts"][self.part]
        return score


def choosers(config: FinetuneConfig, outcomes: Outcomes) -> dict[Part, Chooser]:
    """Return the chooser of each part of dev. That of the whole has every trial that any of them needs."""
    given = dict.fromkeys(config.attention, config.lr)
    found = {half: Chooser(config, outcomes, half, given).widened() for half in HALVES}
    of_both = {}
    for attention in config.attention:
        of_both[attention] = tuple(
            dict.fromkeys(rate for half in HALVES for rate in found[half].rates[attention])
        )
    found["whole"] = Chooser(config, outcomes, "whole", of_both).widened()
    return found


def kept_trial(config: FinetuneConfig, outcomes: Outcomes) -> Trial:
    """Return the trial whose model is kept, which is the best of all on the whole of dev."""
    task = TASKS[config.task]
    return min(outcomes, key=lambda trial: (task.sort_key(outcomes[trial]["parts"]["whole"]["value"]), trial))

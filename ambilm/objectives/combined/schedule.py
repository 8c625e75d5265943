"""Objectives one after another, each for a share of the run."""

import math
from bisect import bisect_right
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document, Row
from ambilm.example import Example
from ambilm.objectives.abilities import Abilities
from ambilm.objectives.base import OBJECTIVES, ActiveObjective, AnyObjective, Context, Objective
from ambilm.objectives.combined.mixture import Composite, prefixed
from ambilm.objectives.validation import draw_row
from ambilm.settings import Settings


class Phase(Settings):
    objective: AnyObjective
    """A name, or a mapping with `name` and the objective's parameters."""
    share: float = Field(ge=1e-6, le=1)
    """Its share of the run's steps."""


@OBJECTIVES.register("schedule")
class Schedule(Composite):
    """The terms of phase k are prefixed `phasek/`, and have no targets outside it."""

    phases: list[Phase] = Field(min_length=1)
    """In order. The shares add up to 1."""

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        total = sum(phase.share for phase in self.phases)
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"the shares of the phases must add up to 1, not {total:g}.")
        self._refuse_memory("schedule")
        return self

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        return self._row_example([document], context, rng)

    def _row_example(self, row: Row, context: Context, rng: np.random.Generator) -> Example:
        phase = self._phase(context.progress)
        example = draw_row(phase.objective, row, replace(context, progress=phase.progress), rng)
        return prefixed(phase.prefix, example)

    def weighted(self) -> list[tuple[str, Objective, float]]:
        return [(f"phase{number}", phase.objective, 1.0) for number, phase in enumerate(self.phases, 1)]

    def abilities(self) -> Abilities:
        """Those of the last phase: a model soon unlearns what it no longer practises."""
        return self.phases[-1].objective.abilities()

    def at(self, progress: float) -> Objective:
        phase = self._phase(progress)
        return phase.objective.at(phase.progress)

    def tasks(self, progress: float) -> list[ActiveObjective]:
        phase = self._phase(progress)
        tasks = phase.objective.tasks(phase.progress)
        return [replace(task, prefix=phase.prefix + task.prefix) for task in tasks]

    def _phase(self, progress: float) -> ActiveObjective:
        """The phase at `progress` of the run, and how far through it that is."""
        edges = _edges(tuple(phase.share for phase in self.phases))
        now = _exact(progress)
        index = min(bisect_right(edges, now), len(self.phases)) - 1
        within = (now - edges[index]) / (edges[index + 1] - edges[index])
        return ActiveObjective(f"phase{index + 1}/", self.phases[index].objective, float(within))


@lru_cache
def _exact(share: float) -> Fraction:
    """The ratio that a float stands for. In floats 0.1 + 0.2 exceeds 3/10, and a phase would start late."""
    return Fraction(share).limit_denominator(10**8)


@lru_cache
def _edges(shares: tuple[float, ...]) -> list[Fraction]:
    """[phases + 1]: the progress at which each phase starts, and then 1."""
    sums = list(accumulate(map(_exact, shares), initial=Fraction(0)))
    return [edge / sums[-1] for edge in sums]

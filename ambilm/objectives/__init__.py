"""Objectives: pure functions from a document to an `Example`. They need only numpy."""

from ambilm.objectives.abilities import Abilities, Filling, Framing
from ambilm.objectives.base import Context, Needs, Objective
from ambilm.objectives.registry import OBJECTIVES, AnyObjective, objective_from

__all__ = [
    "OBJECTIVES",
    "Abilities",
    "AnyObjective",
    "Context",
    "Filling",
    "Framing",
    "Needs",
    "Objective",
    "objective_from",
]

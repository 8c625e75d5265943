"""Objectives: pure functions from a document to an `Example`. They need only numpy."""

from ambilm.objectives.abilities import Abilities, Filling, Framing, GapPrompt
from ambilm.objectives.base import OBJECTIVES, AnyObjective, Context, Needs, Objective, objective_from

__all__ = [
    "OBJECTIVES",
    "Abilities",
    "AnyObjective",
    "Context",
    "Filling",
    "Framing",
    "GapPrompt",
    "Needs",
    "Objective",
    "objective_from",
]

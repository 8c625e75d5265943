"""Objectives: pure functions from a document to an `Example`. They need only numpy."""

from ambilm.objectives.abilities import Abilities, Filling, Framing
from ambilm.objectives.base import Context, Needs, Objective
from ambilm.objectives.registry import AnyObjective, objective_from, objective_names

__all__ = [
    "Abilities",
    "AnyObjective",
    "Context",
    "Filling",
    "Framing",
    "Needs",
    "Objective",
    "objective_from",
    "objective_names",
]

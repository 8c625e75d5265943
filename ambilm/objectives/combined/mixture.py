"""A weighted mixture of objectives, which is itself an objective."""

import re
from abc import abstractmethod
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document
from ambilm.example import Example
from ambilm.objectives.abilities import Abilities, combine
from ambilm.objectives.base import OBJECTIVES, ActiveObjective, AnyObjective, Context, Needs, Objective
from ambilm.objectives.validation import draw
from ambilm.settings import Settings


class Composite(Objective):
    """An objective that is made of others. Each part's loss terms are prefixed with its label."""

    @abstractmethod
    def weighted(self) -> list[tuple[str, Objective, float]]:
        """Each part's label, its objective, and the weight of its loss."""

    def terms(self) -> dict[str, float]:
        return {
            f"{label}/{term}": share * weight
            for label, objective, share in self.weighted()
            for term, weight in objective.terms().items()
        }

    def needs(self) -> Needs:
        """What satisfies all the parts. None has memory: see `_refuse_memory`."""
        needs = [objective.needs() for _, objective, _ in self.weighted()]
        return Needs(
            segment_types=max(need.segment_types for need in needs),
            query_stream=any(need.query_stream for need in needs),
            isolation=any(need.isolation for need in needs),
            tokens=tuple(dict.fromkeys(name for need in needs for name in need.tokens)),
            extra_slots=max(need.extra_slots for need in needs),
            extra_slots_per_token=max(need.extra_slots_per_token for need in needs),
        )

    def _refuse_memory(self, whole: str) -> None:
        for _, objective, _ in self.weighted():
            if objective.needs().memory:
                raise ValueError(
                    f"{objective.name} with memory reads the corpus in an order of its own, so it cannot be "
                    f"part of a {whole}. Set its `memory: false`."
                )


class Blend(Composite):
    """Masks each document with one of its parts, drawn by its weight. The weights add up to 1."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        parts = self.weighted()
        edges = list(accumulate(share for _, _, share in parts[:-1]))
        label, objective, _ = parts[bisect_right(edges, rng.random())]
        return prefixed(f"{label}/", draw(objective, document, context, rng))

    def abilities(self) -> Abilities:
        # The heaviest part decides attention and framing. A tie goes to the encoder, so export keeps it one.
        parts = [(share, objective.abilities()) for _, objective, share in self.weighted()]
        parts.sort(key=lambda part: (-part[0], part[1].attention != "bidirectional"))
        return combine([abilities for _, abilities in parts])

    def tasks(self, progress: float) -> list[ActiveObjective]:
        return [
            replace(task, prefix=f"{label}/{task.prefix}")
            for label, objective, _ in self.weighted()
            for task in objective.tasks(progress)
        ]


class Part(Settings):
    objective: AnyObjective
    """A name, or a mapping with `name` and the objective's parameters."""
    weight: float = Field(1.0, gt=0)
    """Relative to the other parts."""


@OBJECTIVES.register("mixture")
class Mixture(Blend):
    parts: dict[str, Part] = Field(min_length=1)
    """Each part under a label of your choice, which prefixes its loss terms."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for label in self.parts:
            if not re.fullmatch(r"[\w-]+", label, re.ASCII):
                raise ValueError(f"the label '{label}' names metrics, so use only letters, digits, _ and -.")
        self._refuse_memory("mixture")
        return self

    def weighted(self) -> list[tuple[str, Objective, float]]:
        parts = sorted(self.parts.items())  # So that the order of a config's keys changes nothing.
        total = sum(part.weight for _, part in parts)
        return [(label, part.objective, part.weight / total) for label, part in parts]

    def at(self, progress: float) -> Objective:
        parts = {
            label: part.model_copy(update={"objective": part.objective.at(progress)})
            for label, part in self.parts.items()
        }
        return self.model_copy(update={"parts": parts})


def prefixed(prefix: str, example: Example) -> Example:
    """`example` with `prefix` before the name of each loss term."""
    return replace(example, targets={prefix + term: targets for term, targets in example.targets.items()})

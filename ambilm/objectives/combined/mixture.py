"""A weighted mixture of objectives, which is itself an objective."""

import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document, Row
from ambilm.example import Example, Targets, pack
from ambilm.objectives.abilities import Abilities, combine
from ambilm.objectives.base import OBJECTIVES, ActiveObjective, AnyObjective, Context, Needs, Objective
from ambilm.objectives.drafts import Drafted
from ambilm.objectives.validation import built_in, draw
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
        return self._row_example([document], context, rng)

    def _row_example(self, row: Row, context: Context, rng: np.random.Generator) -> Example:
        """Each part lays out its own documents together, and then they go back to their places in the row."""
        parts = self.weighted()
        edges = list(accumulate(share for _, _, share in parts[:-1]))
        shares: dict[int, _PartOfRow] = {}
        terms: dict[str, None] = {}  # in the order of their first use, which is the order of the loss's sums
        documents = 0
        for document in row:
            number = bisect_right(edges, rng.random())
            if number not in shares:
                label, objective, _ = parts[number]
                shares[number] = _PartOfRow(f"{label}/", objective)
            part = shares[number]
            own_terms, count = part.mask(document, context, rng)
            part.places += range(documents, documents + count)
            documents += count
            for term in own_terms:
                terms[part.prefix + term] = None
        examples = [part.example(context) for part in shares.values()]
        if len(examples) == 1:
            return examples[0]
        return _interleave(examples, [part.places for part in shares.values()], list(terms))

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


class _PartOfRow:
    """The documents of a row that one part of a mixture masks."""

    def __init__(self, prefix: str, objective: Objective) -> None:
        self.prefix, self._objective = prefix, objective
        self.places: list[int] = []
        """The number that each of its documents has in the row."""
        # A user's subclass of a built-in objective goes through `draw`, which checks its examples.
        self._drafted = objective if built_in(objective) and isinstance(objective, Drafted) else None
        self._drafts: list[Any] = []
        self._examples: list[Example] = []

    def mask(
        self, document: Document, context: Context, rng: np.random.Generator
    ) -> tuple[Iterable[str], int]:
        """Mask one more document. Returns its example's loss terms, and how many documents that holds."""
        if self._drafted is not None:
            draft = self._drafted.draft(document, context, rng)
            self._drafts.append(draft)
            return self._drafted.terms_of(draft), 1
        example = draw(self._objective, document, context, rng)
        self._examples.append(example)
        return example.targets, int(example.document[-1]) + 1 if len(example) else 0

    def example(self, context: Context) -> Example:
        """All of its documents, packed."""
        if self._drafted is not None:
            return prefixed(self.prefix, self._drafted.lay_out(self._drafts, context))
        return prefixed(self.prefix, self._examples[0] if len(self._examples) == 1 else pack(self._examples))


def _interleave(examples: list[Example], places: list[list[int]], terms: list[str]) -> Example:
    """One row of `examples` that share no loss term. Document j of example i becomes `places[i][j]`."""
    numbers = [np.array(own, np.int64)[each.document] for each, own in zip(examples, places, strict=True)]
    document = np.concatenate(numbers)
    source = document.argsort(kind="stable")  # for each slot of the row, its slot in the examples end to end
    destination = np.empty_like(source)
    destination[source] = np.arange(len(source))
    targets, start = {}, 0
    for example in examples:
        for term, own in example.targets.items():
            targets[term] = Targets(
                destination[start:][own.at], own.label, own.offset, own.weight, own.normaliser
            )
        start += len(example)
    return Example(
        tokens=np.concatenate([each.tokens for each in examples])[source],
        positions=np.concatenate([each.positions for each in examples])[source],
        types=np.concatenate([each.types for each in examples])[source],
        document=document[source],
        reveal=np.concatenate([each.reveal for each in examples])[source],
        horizon=np.concatenate([each.horizon for each in examples])[source],
        targets={term: targets[term] for term in terms},
    )

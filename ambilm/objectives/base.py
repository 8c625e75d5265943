"""What every objective is: settings, and a pure function from a document to an `Example`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import model_validator

from ambilm.changes import non_default
from ambilm.document import Document, Vocabulary
from ambilm.example import Example, Floats
from ambilm.objectives.abilities import Abilities
from ambilm.settings import Settings


@dataclass(frozen=True)
class Context:
    """All that an objective may know beyond its document."""

    vocabulary: Vocabulary
    others: Sequence[Document] = ()
    """The documents of the same block, from which a second segment is drawn."""
    unigram: Floats | None = None
    """Each token's share of the corpus."""
    progress: float = 0.0
    """The share of the run's steps that came before this one."""


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the model and of the corpus."""

    segment_types: int = 1
    query_stream: bool = False
    memory: int = 0
    """The most `MEMORY` slots in a row. Any at all need the stream packing."""
    isolation: bool = True
    """Whether the documents of a row must be blind to one another."""


class Objective(Settings):
    """Subclasses add their parameters as fields, and implement `example`."""

    name: str
    """A built-in objective, an entry point in the group `ambilm.objectives`, or `module:Class`."""

    @abstractmethod
    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        """Mask one document. The result may hold `SPECIAL_SLOTS` more tokens than the document."""

    def terms(self) -> dict[str, float]:
        """Every loss term that `example` can give targets, with its weight in the total loss."""
        return {"token": 1.0}

    def needs(self) -> Needs:
        return Needs()

    def abilities(self) -> Abilities:
        """What the model can do at the end of the run. For an earlier checkpoint, ask `at(progress)`."""
        return Abilities()

    def at(self, progress: float) -> "Objective":
        """The objective in force at this point of the run: itself, unless it is a schedule."""
        return self

    def tasks(self, progress: float) -> list["ActiveObjective"]:
        """The plain objectives in force at this point of the run. Held-out rows are scored under each."""
        return [ActiveObjective("", self, progress)]

    @model_validator(mode="before")
    @classmethod
    def _name_after_the_class(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_fields["name"].is_required():
            return {"name": f"{cls.__module__}:{cls.__qualname__}", **values}
        return values

    def _refuse_idle(self, *keys: str, because: str) -> None:
        """Refuse parameters that were changed in vain. Defaults pass, since a saved config lists them all."""
        for key in non_default(self, *keys):
            raise ValueError(f"{key} has no effect {because}. Remove it.")


@dataclass(frozen=True)
class ActiveObjective:
    """A plain objective inside a mixture or a schedule."""

    prefix: str
    """What its terms are prefixed with, such as `seq2seq/`."""
    objective: Objective
    progress: float
    """Measured within its phase."""

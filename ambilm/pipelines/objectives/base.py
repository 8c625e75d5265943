"""What every objective is: settings, and a pure function from a document to an `Example`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ambilm.example import Example, Floats
from ambilm.pipelines.document import Document, Vocabulary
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


class Objective(Settings):
    name: str

    @abstractmethod
    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        """Mask one document. The result may hold `SPECIAL_SLOTS` more tokens than the document."""

    def terms(self) -> dict[str, float]:
        """Every loss term that `example` can give targets, with its weight in the total loss."""
        return {"token": 1.0}

    def needs(self) -> Needs:
        return Needs()

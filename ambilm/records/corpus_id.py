"""A run knows its corpora by their content, so that they may move."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

FINGERPRINT_LENGTH = 16


@dataclass(frozen=True)
class CorpusId:
    """One corpus of a run's mix. Two mixes with equal lists of these give the same rows."""

    fingerprint: str
    """The first characters of the corpus's fingerprint."""
    share: float
    """The corpus's share of the rows."""

    @classmethod
    def of(cls, fingerprint: str, share: float) -> Self:
        """Shorten a whole fingerprint, and round the share so that weights of 1:2 and 0.1:0.2 are equal."""
        return cls(fingerprint[:FINGERPRINT_LENGTH], float(f"{share:.6g}"))

    def names(self, fingerprint: str) -> bool:
        """Tell whether this is the corpus with that whole fingerprint."""
        return fingerprint[:FINGERPRINT_LENGTH] == self.fingerprint

    def __str__(self) -> str:
        return f"corpus {self.fingerprint} at {self.share:g}"


def describe_corpora(corpora: Iterable[CorpusId]) -> str:
    """Name a mix in a message."""
    return " and ".join(str(corpus) for corpus in corpora)

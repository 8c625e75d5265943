"""What repeated tokens are worth, in the form of Muennighoff et al. (2023).

A run that reads D tokens of a corpus of U makes R = D / U - 1 repeats. They are worth as much as
U (1 + R* (1 - exp(-R / R*))) new tokens. Each corpus of a mix is discounted by its own repeats. The code
holds R* as its inverse, the decay, which is near 0 for an objective that loses nothing by repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ambilm.io.units import short

Floats = NDArray[np.float64]

DECAY_BOUNDS = (1e-4, 1.0)
"""A fit looks for R* between 1 and 10,000."""
PUBLISHED_DECAY = 1 / 15.39
"""The decay that Muennighoff et al. found for a causal model."""
FASTEST_PLAUSIBLE_DECAY = 1 / 5
_LARGEST_SLIGHT_LOSS = 0.05  # of the tokens' worth, which at that decay is two passes over one corpus


@dataclass(frozen=True)
class Source:
    """One corpus of the data that a run draws from."""

    share: float
    """Its share of the run's tokens."""
    unique_tokens: float
    """The tokens in one pass over it, however many of them the run reads."""


Corpora = tuple[Source, ...]
"""The data that a run draws from. With no corpus in it, every token is new."""


def describe_unique_tokens(corpora: Corpora) -> float | str | None:
    """Give the data as a table's `unique_tokens` holds it: a count, a text for a mix, or None if all new."""
    if len(corpora) < 2:
        return corpora[0].unique_tokens if corpora else None
    return " and ".join(f"{100 * each.share:.6g}% from {each.unique_tokens:.0f}" for each in corpora)


def describe_data(corpora: Corpora) -> str:
    """Name the data in a sentence, after the word "on"."""
    if not corpora:
        return "text that is never repeated"
    if len(corpora) == 1:
        return f"a corpus of {short(corpora[0].unique_tokens)} tokens"
    parts = [f"{100 * each.share:.3g}% from {short(each.unique_tokens)}" for each in corpora]
    return f"a mix of {' and '.join(parts)} tokens"


@dataclass(frozen=True, eq=False)
class Repeats:
    """How some runs, or some points of a prediction, repeat their data. Each array is [..., corpora]."""

    shares: Floats
    counts: Floats
    """R, the passes after the first."""

    @classmethod
    def of_runs(cls, tokens: Floats, corpora: Sequence[Corpora]) -> Self:
        """Work out the repeats of runs that each have their own data."""
        widest = max([1, *map(len, corpora)])
        shares, counts = np.zeros((2, len(tokens), widest))
        for run, own in enumerate(corpora):
            repeats = cls.on(own, tokens[run])
            shares[run, : len(repeats.shares)] = repeats.shares
            counts[run, : len(repeats.shares)] = repeats.counts
        return cls(shares, counts)

    @classmethod
    def on(cls, corpora: Corpora, tokens: Floats | float) -> Self:
        """Work out the repeats of any number of token counts on the same data."""
        sources = corpora or (Source(1.0, np.inf),)
        shares = np.array([each.share for each in sources])
        passes = np.asarray(tokens)[..., None] * shares / [each.unique_tokens for each in sources]
        return cls(shares, np.maximum(passes - 1, 0))

    @property
    def passes(self) -> Floats:
        """The passes over the corpus that is repeated most, and at least 1."""
        return np.asarray(1 + self.counts.max(-1))

    @property
    def are_slight(self) -> bool:
        """Whether they cost so little under any plausible R* that a law need not know its own."""
        return bool(np.all(self.worth(FASTEST_PLAUSIBLE_DECAY) >= 1 - _LARGEST_SLIGHT_LOSS))

    def worth(self, decay: Floats | float) -> Floats:
        """Return the number of new tokens that one of these is worth on average."""
        rate = np.asarray(decay)[..., None]
        useful = -np.expm1(-rate * self.counts) / rate
        return np.asarray(np.sum(self.shares * (1 + useful) / (1 + self.counts), -1))

    def worth_slope(self, decay: Floats | float) -> Floats:
        """Return the derivative of `worth` by the decay."""
        rate = np.asarray(decay)[..., None]
        lost = np.expm1(-rate * self.counts)
        slope = (self.counts * (1 + lost) + lost / rate) / rate
        return np.asarray(np.sum(self.shares * slope / (1 + self.counts), -1))

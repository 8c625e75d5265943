"""UL2's mixture of denoisers (Tay et al., arXiv 2205.05131), for a decoder with a bidirectional prefix.

    </s> MODE the <0> on the <1> mat | <0> cat sat <1> warm red STOP

The part before the bar sees itself. After it, each slot predicts the next from those on its left.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from ambilm import Abilities, Context, Document, Example, GapPrompt, Needs, Objective, Targets, prefix_reveal
from ambilm.objectives.base import OBJECTIVES

_REGULAR, _EXTREME, _SEQUENTIAL, _STOP = "<ul2:R>", "<ul2:X>", "<ul2:S>", "<ul2:end>"

Denoiser = tuple[Annotated[float, Field(ge=1)], Annotated[float, Field(gt=0, lt=1)]]


@OBJECTIVES.register("ul2")
class UL2(Objective):
    """Each hidden span becomes one sentinel, and is written out after the corrupted text."""

    denoisers: tuple[Denoiser, ...] = Field(
        ((3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5)), min_length=1
    )
    """Equally likely pairs of a mean span length and a share of tokens. From 12 or 0.3 up, the mode is X."""
    suffix_rate: float = Field(0.2, ge=0, lt=1)
    """The share of documents in mode S, which hides one suffix of up to half the tokens."""
    sentinels: PositiveInt = Field(100, le=10_000)
    """How many different sentinels there are. A document with more spans uses them again in turn."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        n = len(document)
        if rng.random() < self.suffix_rate:
            mode, edges = _SEQUENTIAL, np.array([n - rng.integers(1, max(n // 2, 1) + 1), n])
        else:
            denoiser = self.denoisers[rng.integers(len(self.denoisers))]
            mode, edges = _mode(denoiser), _span_edges(n, *denoiser, rng)
        pieces = np.split(document.tokens, edges)  # kept, hidden, kept, ..., kept
        shown, written = [np.array([context.vocabulary.end, context.token(mode)]), pieces[0]], []
        for index, (hidden, kept) in enumerate(zip(pieces[1::2], pieces[2::2], strict=True)):
            sentinel = np.array([context.token(_sentinel(index % self.sentinels))])
            shown += [sentinel, kept]
            written += [sentinel, hidden]
        prefix, tokens = sum(map(len, shown)), np.concatenate([*shown, *written, [context.token(_STOP)]])
        targets = Targets.of(np.arange(prefix, len(tokens) - 1), tokens[prefix + 1 :])
        return Example.of(tokens[:-1], {"token": targets}, reveal=prefix_reveal(len(tokens) - 1, prefix))

    def needs(self) -> Needs:
        tokens = (_REGULAR, _EXTREME, _SEQUENTIAL, _STOP, *map(_sentinel, range(self.sentinels)))
        growth = 2 * max(rate / mean for mean, rate in self.denoisers)  # each span's sentinel occurs twice
        return Needs(tokens=tokens, extra_slots=1, extra_slots_per_token=growth)

    def abilities(self) -> Abilities:
        mode = min(map(_mode, self.denoisers))  # R, if it has that
        parts = ("end", mode, "before", _sentinel(0), "after", _sentinel(0))
        return Abilities(gap=GapPrompt(parts, stop=_STOP, bidirectional=True))


def _sentinel(index: int) -> str:
    return f"<ul2:{index}>"


def _mode(denoiser: Denoiser) -> str:
    mean, rate = denoiser
    return _EXTREME if mean >= 12 or rate >= 0.3 else _REGULAR


def _span_edges(n: int, mean: float, rate: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """[2 × spans]: where each hidden span starts and stops. At least one kept token lies between two."""
    hidden = max(round(n * rate), 1)
    spans = min(max(round(hidden / mean), 1), n - hidden + 1)
    lengths = np.diff([0, *np.sort(1 + rng.permutation(hidden - 1)[: spans - 1]), hidden])
    kept_before = np.sort(rng.permutation(n - hidden + 1)[:spans])
    stops = kept_before + lengths.cumsum()
    return np.stack([stops - lengths, stops], 1).ravel()

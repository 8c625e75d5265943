"""UL2's mixture of denoisers (Tay et al., arXiv 2205.05131), for a decoder with a bidirectional prefix.

    </s> MODE the <0> on the <1> mat | <0> cat sat <1> warm red STOP

The part before the bar sees itself. After it, each slot predicts the next from those on its left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from ambilm.document import Document
from ambilm.example import Example, Ints, Targets
from ambilm.objectives.abilities import Abilities, GapPrompt
from ambilm.objectives.base import OBJECTIVES, Context, Needs
from ambilm.objectives.drafts import Drafted

_REGULAR, _EXTREME, _SEQUENTIAL, _STOP = "<ul2:R>", "<ul2:X>", "<ul2:S>", "<ul2:end>"

Denoiser = tuple[Annotated[float, Field(ge=1)], Annotated[float, Field(gt=0, lt=1)]]


@dataclass(slots=True)
class _Draft:
    text: Ints
    mode: str
    spans: list[tuple[int, int]]
    """Where each hidden span starts and stops."""


@OBJECTIVES.register("ul2")
class UL2(Drafted):
    """Each hidden span becomes one sentinel, and is written out after the corrupted text."""

    denoisers: tuple[Denoiser, ...] = Field(
        ((3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5)), min_length=1
    )
    """Equally likely pairs of a mean span length and a share of tokens. From 12 or 0.3 up, the mode is X."""
    suffix_rate: float = Field(0.2, ge=0, lt=1)
    """The share of documents in mode S, which hides one suffix of up to half the tokens."""
    sentinels: PositiveInt = Field(100, le=10_000)
    """How many different sentinels there are. A document with more spans uses them again in turn."""

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        text, n = document.tokens, len(document.tokens)
        if rng.random() < self.suffix_rate:
            return _Draft(text, _SEQUENTIAL, [(n - int(rng.integers(1, max(n // 2, 1) + 1)), n)])
        denoiser = self.denoisers[rng.integers(len(self.denoisers))]
        return _Draft(text, _mode(denoiser), _choose_spans(n, *denoiser, rng))

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        most_spans = min(max(len(draft.spans) for draft in drafts), self.sentinels)
        sentinels = list(np.array([context.token(_sentinel(index)) for index in range(most_spans)])[:, None])
        modes = {draft.mode for draft in drafts}
        openings = {mode: np.array([context.vocabulary.end, context.token(mode)]) for mode in modes}
        pieces: list[Ints] = []
        lengths, prefixes = [], []  # of each document, in slots
        for draft in drafts:
            text = draft.text
            written: list[Ints] = []
            pieces.append(openings[draft.mode])
            kept_from = hidden = 0
            for (start, stop), sentinel in zip(draft.spans, cycle(sentinels)):
                pieces += text[kept_from:start], sentinel
                written += sentinel, text[start:stop]
                hidden += stop - start
                kept_from = stop
            pieces += text[kept_from:], *written
            prefixes.append(2 + len(text) - hidden + len(draft.spans))
            lengths.append(2 + len(text) + 2 * len(draft.spans))

        # Each slot after the prefix predicts the next, and a document's last slot predicts the stop token.
        tokens, stops = np.concatenate(pieces), np.array(lengths).cumsum()
        following = np.concatenate([tokens[1:], [0]])
        following[stops - 1] = context.token(_STOP)
        document = np.arange(len(drafts)).repeat(lengths)
        positions = np.arange(len(tokens)) - (stops - lengths).repeat(lengths)
        reveal = np.maximum(positions - (np.array(prefixes) - 1).repeat(lengths), 0)
        at = (reveal > 0).nonzero()[0]
        targets = {"token": Targets.of(at, following[at])}
        return Example(
            tokens, positions, np.zeros(len(tokens), np.int64), document, reveal, reveal.copy(), targets
        )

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


def _choose_spans(n: int, mean: float, rate: float, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Where each hidden span of `n` tokens starts and stops. At least one kept token lies between two."""
    hidden = max(round(n * rate), 1)
    count = min(max(round(hidden / mean), 1), n - hidden + 1)
    last_hidden = sorted(rng.permutation(hidden - 1)[: count - 1].tolist())  # counting hidden tokens only
    kept_before = sorted(rng.permutation(n - hidden + 1)[:count].tolist())
    spans, hidden_before = [], 0
    for kept, last in zip(kept_before, [*last_hidden, hidden - 1], strict=True):
        spans.append((kept + hidden_before, kept + last + 1))
        hidden_before = last + 1
    return spans

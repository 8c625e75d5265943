"""UniLM (Dong et al., arXiv 1905.03197): one cloze task under four attention patterns."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document
from ambilm.example import Example, Ints, head_of
from ambilm.objectives.abilities import BERT_FRAMING, Abilities
from ambilm.objectives.base import OBJECTIVES, Context, Needs, Objective
from ambilm.objectives.combined.mixture import Blend
from ambilm.objectives.drafts import Drafted, frame_row, plain_targets
from ambilm.objectives.masked.bert import PairDraft, Paired, encoder_abilities, sentence_targets, tokens_of
from ambilm.objectives.masking import choose_spans, mask_count
from ambilm.objectives.segments import choose_cut
from ambilm.settings import Settings

_FRAMINGS = {
    "bidirectional": BERT_FRAMING,
    "left_to_right": replace(BERT_FRAMING, types=(2, 2), summary="last"),
    "right_to_left": replace(BERT_FRAMING, types=(3, 3)),
    "seq2seq": replace(BERT_FRAMING, types=(4, 5), summary="last"),
}


class Shares(Settings):
    bidirectional: float = Field(2.0, ge=0)
    """Two segments that see each other."""
    seq2seq: float = Field(2.0, ge=0)
    """A bidirectional source, and a target that is read left to right."""
    left_to_right: float = Field(1.0, ge=0)
    """One segment, in which a slot sees those before it."""
    right_to_left: float = Field(1.0, ge=0)
    """One segment, in which a slot sees those after it."""


_Draft = tuple[str, PairDraft]
"""An attention pattern, and what was drawn for a document under it."""


class NGramCloze(Paired):
    """The settings that UniLM hands on to each of its tasks."""

    ngram_rate: float = Field(0.2, ge=0, le=1)
    """The share of draws that mask a bigram or a trigram rather than one token."""

    def _draft(self, pattern: str, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        text, label = document.tokens, None
        texts, maskable = [text], len(text)
        if pattern == "bidirectional":
            segments, label = self.segments(document, context, rng)
            texts, maskable = tokens_of(segments)
        elif pattern == "seq2seq":
            cut = choose_cut(document, rng) if len(text) > 1 else 0
            texts = [text[:cut], text[cut:]]
            if document.ends:  # Predicting the last separator teaches the model to stop.
                maskable += 1
        ngrams = self.ngram_rate
        odds = (1 - ngrams, ngrams / 2, ngrams / 2)
        hidden = choose_spans([1] * maskable, mask_count(self.rate(context), maskable), odds, rng)
        return pattern, PairDraft(texts, label, hidden, self.roll_fates(len(hidden), rng))

    def _lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        """The row, with each document's loss terms behind the name of its pattern."""
        patterns, pairs = zip(*drafts, strict=True)
        types = [_FRAMINGS[pattern].types for pattern in patterns]
        row = frame_row(BERT_FRAMING, context.vocabulary, [pair.texts for pair in pairs], types)
        counts = [len(pair.hidden) for pair in pairs]
        at = row.slots(np.fromiter(chain.from_iterable([pair.hidden for pair in pairs]), np.int64), counts)

        slots: dict[str, list[Ints]] = {}  # of each token term, and none for the sentence term
        for (pattern, pair), stop in zip(drafts, accumulate(counts), strict=True):
            slots.setdefault(f"{pattern}/token", []).append(at[stop - len(pair.hidden) : stop])
            if pair.label is not None:
                slots.setdefault(f"{pattern}/sentence", [])
        targets = {}
        for term, pieces in slots.items():
            if pieces:
                joined = np.concatenate(pieces)
                targets[term] = plain_targets(joined, row.tokens[joined])
            else:
                targets[term] = sentence_targets(pairs, row.starts)
        self.corrupt(row.tokens, at, [pair.rolls for pair in pairs], context)
        return row.example(targets, _reveal(drafts, row.lengths))


def _reveal(drafts: Sequence[_Draft], lengths: list[int]) -> Ints:
    """The order in which the slots of a row become visible. Its documents have `lengths` slots."""
    longest = max(lengths)
    zeros, counting = np.zeros(longest, np.int64), np.arange(longest)
    pieces = []
    for (pattern, pair), length in zip(drafts, lengths, strict=True):
        if pattern == "bidirectional":
            pieces.append(zeros[:length])
        elif pattern == "seq2seq":
            source = len(pair.texts[0]) + 2
            pieces += zeros[:source], counting[1 : 1 + length - source]
        elif pattern == "left_to_right":
            pieces.append(counting[:length])
        else:
            pieces.append(counting[length - 1 :: -1])
    return np.concatenate(pieces)


@OBJECTIVES.register("unilm")
class UniLM(Drafted, Blend, NGramCloze):
    """A mixture of the four tasks, each with segment types of its own that tell the model which it is."""

    shares: Shares = Shares()
    """The relative weight of each task. 0 leaves it out."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if not any(share for _, share in self.shares):
            raise ValueError("at least one of the shares must be above 0.")
        if not self.shares.bidirectional:
            self._refuse_idle("sentence_task", "short_rate", because="without the bidirectional task")
        return self

    def weighted(self) -> list[tuple[str, Objective, float]]:
        return _tasks(self)

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        patterns, edges = _patterns(**vars(self.shares))
        return self._draft(patterns[bisect_right(edges, rng.random())], document, context, rng)

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        return self._lay_out(drafts, context)

    def terms_of(self, draft: _Draft) -> Iterable[str]:
        pattern, pair = draft
        return [f"{pattern}/token"] if pair.label is None else [f"{pattern}/token", f"{pattern}/sentence"]


@cache
def _patterns(**shares: float) -> tuple[list[str], list[float]]:
    """The patterns that have a share, and the rolls at which each gives way to the next."""
    total = sum(shares.values())
    chances = {pattern: share / total for pattern, share in shares.items() if share}
    return list(chances), list(accumulate(chances.values()))[:-1]


@cache
def _tasks(unilm: UniLM) -> list[tuple[str, Objective, float]]:
    common = unilm.model_dump(exclude={"shares"})
    total = sum(share for _, share in unilm.shares)
    return [
        (pattern, _Task.model_validate({**common, "pattern": pattern}), share / total)
        for pattern, share in unilm.shares
        if share
    ]


class _Task(NGramCloze, Drafted):
    """The cloze task under one attention pattern."""

    pattern: Literal["bidirectional", "seq2seq", "left_to_right", "right_to_left"]

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> _Draft:
        return self._draft(self.pattern, document, context, rng)

    def lay_out(self, drafts: Sequence[_Draft], context: Context) -> Example:
        row = self._lay_out(drafts, context)
        return replace(row, targets={head_of(term): targets for term, targets in row.targets.items()})

    def terms(self) -> dict[str, float]:
        paired = self.pattern == "bidirectional" and self.sentence_task
        return {"token": 1.0, "sentence": 1.0} if paired else {"token": 1.0}

    def needs(self) -> Needs:
        return Needs(segment_types=6)

    def abilities(self) -> Abilities:
        framing = _FRAMINGS[self.pattern]
        if self.pattern == "bidirectional":
            return encoder_abilities(pairs=self.sentence_task)
        if self.pattern == "right_to_left":
            return Abilities(framing=framing)
        return Abilities(framing=framing, append_mask=framing)

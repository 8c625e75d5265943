"""UniLM (Dong et al., arXiv 1905.03197): one cloze task under four attention patterns."""

from dataclasses import replace
from functools import cache
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document
from ambilm.example import Example, Targets, prefix_reveal
from ambilm.objectives.abilities import BERT_FRAMING, Abilities
from ambilm.objectives.base import OBJECTIVES, Context, Needs, Objective
from ambilm.objectives.combined.mixture import Blend
from ambilm.objectives.masked.bert import Paired, encoder_abilities
from ambilm.objectives.masking import choose_spans, mask_count
from ambilm.objectives.segments import excerpt, split_in_two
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


class NGramCloze(Paired):
    """The settings that UniLM hands on to each of its tasks."""

    ngram_rate: float = Field(0.2, ge=0, le=1)
    """The share of draws that mask a bigram or a trigram rather than one token."""


@OBJECTIVES.register("unilm")
class UniLM(Blend, NGramCloze):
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


@cache
def _tasks(unilm: UniLM) -> list[tuple[str, Objective, float]]:
    common = unilm.model_dump(exclude={"shares"})
    total = sum(share for _, share in unilm.shares)
    return [
        (pattern, _Task.model_validate({**common, "pattern": pattern}), share / total)
        for pattern, share in unilm.shares
        if share
    ]


class _Task(NGramCloze):
    """The cloze task under one attention pattern."""

    pattern: Literal["bidirectional", "seq2seq", "left_to_right", "right_to_left"]

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        segments, sentence = [document], dict[str, Targets]()
        if self.pattern == "bidirectional":
            segments, sentence = self.segments(document, context, rng)
        elif self.pattern == "seq2seq":
            segments = (
                [*split_in_two(document, rng)] if len(document) > 1 else [excerpt(document, 0, 0), document]
            )
        tokens, types, maskable = _FRAMINGS[self.pattern].lay_out(
            context.vocabulary, *(segment.tokens for segment in segments)
        )
        n = len(tokens)
        if self.pattern == "seq2seq":
            reveal = prefix_reveal(n, len(segments[0]) + 2)
            if document.ends:  # Predicting the last separator teaches the model to stop.
                maskable = np.concatenate([maskable, [n - 1]])
        elif self.pattern == "bidirectional":
            reveal = np.zeros(n, np.int64)
        else:
            reveal = np.arange(n) if self.pattern == "left_to_right" else np.arange(n)[::-1]

        odds = (1 - self.ngram_rate, self.ngram_rate / 2, self.ngram_rate / 2)
        count = mask_count(self.rate(context), len(maskable))
        chosen = choose_spans(np.ones(len(maskable), np.int64), count, odds, rng)
        at = maskable[chosen]
        targets = {"token": Targets.of(at, tokens[at]), **sentence}
        return Example.of(self.corrupt(tokens, at, context, rng), targets, reveal=reveal, types=types)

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

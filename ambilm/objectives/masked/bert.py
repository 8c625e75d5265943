"""BERT: masked tokens and next-sentence prediction, with bidirectional attention."""

from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document
from ambilm.example import Example, Ints, Targets
from ambilm.objectives.abilities import BERT_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context, Needs
from ambilm.objectives.masking import Cloze, boundaries, choose_tokens, mask_count, ranges
from ambilm.objectives.segments import sentence_pair, word_starts


class Paired(Cloze):
    """A cloze objective that can also predict whether a second segment follows the first."""

    sentence_task: bool = True
    """Next-sentence prediction on two segments. Without it, a document is one segment."""
    short_rate: float = Field(0.1, ge=0, le=1)
    """The share of sentence pairs that are cut short at a random sentence."""

    @model_validator(mode="after")
    def _refuse_idle_short_rate(self) -> Self:
        if not self.sentence_task:
            self._refuse_idle("short_rate", because="without the sentence task")
        return self

    def segments(
        self, document: Document, context: Context, rng: np.random.Generator
    ) -> tuple[list[Document], dict[str, Targets]]:
        """One or two segments, and the sentence head's target if there is one."""
        if not self.sentence_task:
            return [document], {}
        segments, label = sentence_pair(document, context.others, self.short_rate, rng)
        return segments, {} if label is None else {"sentence": Targets.of([0], [label])}


@OBJECTIVES.register("bert")
class BERT(Paired):
    """`[CLS] A [SEP] B [SEP]`, or `[CLS] A [SEP]` without the sentence task."""

    whole_words: bool = False
    """Mask all the tokens of a word together."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        segments, sentence = self.segments(document, context, rng)
        tokens, types, text = BERT_FRAMING.lay_out(context.vocabulary, *(s.tokens for s in segments))
        count = mask_count(self.rate(context), len(tokens))
        if self.whole_words:
            at = text[_choose_words(boundaries(word_starts(segments)), count, rng)]
        else:
            at = text[choose_tokens(len(text), count, rng)]
        targets = {"token": Targets.of(at, tokens[at]), **sentence}
        return Example.of(self.corrupt(tokens, at, context, rng), targets, reveal=0, types=types)

    def terms(self) -> dict[str, float]:
        return {"token": 1.0, "sentence": 1.0} if self.sentence_task else {"token": 1.0}

    def needs(self) -> Needs:
        return Needs(segment_types=2 if self.sentence_task else 1)

    def abilities(self) -> Abilities:
        return encoder_abilities(pairs=self.sentence_task)


def encoder_abilities(*, pairs: bool) -> Abilities:
    """The abilities of a BERT-like encoder. Without `pairs` it has not learnt a second segment type."""
    framing = BERT_FRAMING if pairs else replace(BERT_FRAMING, types=(0, 0))
    return Abilities("bidirectional", framing, filling=Filling("in_place", "bidirectional", framing))


def _choose_words(edges: Ints, count: int, rng: np.random.Generator) -> Ints:
    """The token indices of random whole words, skipping those that would exceed `count`. At least one."""
    sizes = edges[1:] - edges[:-1]
    order = rng.permutation(len(sizes))
    taken, waiting = [], order
    while len(waiting := waiting[sizes[waiting] <= count]):
        fit = sizes[waiting].cumsum().searchsorted(count, side="right")
        taken.append(waiting[:fit])
        count -= int(sizes[waiting[:fit]].sum())
        waiting = waiting[fit:]
    words = np.sort(np.concatenate(taken)) if taken else order[:1]
    return ranges(edges[words], sizes[words])

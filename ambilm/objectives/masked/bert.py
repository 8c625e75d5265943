"""BERT: masked tokens and next-sentence prediction, with bidirectional attention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ambilm.document import Document
from ambilm.example import Example, Ints, Targets
from ambilm.objectives.abilities import BERT_FRAMING, Abilities, Filling
from ambilm.objectives.base import OBJECTIVES, Context, Needs
from ambilm.objectives.drafts import Drafted, frame_row, plain_targets
from ambilm.objectives.masking import Cloze, Rolls, boundaries, choose_tokens, mask_count
from ambilm.objectives.segments import Segment, segment, sentence_pair, word_starts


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
    ) -> tuple[list[Segment], int | None]:
        """One or two segments, and the sentence head's label if there is one."""
        if not self.sentence_task:
            return [segment(document)], None
        return sentence_pair(document, context.others, self.short_rate, rng)


@dataclass(slots=True)
class PairDraft:
    """All that is random about one document's example."""

    texts: list[Ints]
    """The tokens of its one or two segments."""
    label: int | None
    """The sentence head's label, if it has one."""
    hidden: Ints | list[int]
    """The indices of the tokens to predict, counting through both segments."""
    rolls: tuple[Rolls, Rolls]


def tokens_of(segments: Sequence[Segment]) -> tuple[list[Ints], int]:
    """The tokens of each of one or two segments, and how many there are in all."""
    first = segments[0].tokens
    if len(segments) == 1:
        return [first], len(first)
    second = segments[1].tokens
    return [first, second], len(first) + len(second)


def sentence_targets(drafts: Sequence[PairDraft], starts: Ints) -> Targets:
    """The sentence head reads the first slot of each document that has a label."""
    labelled = [number for number, draft in enumerate(drafts) if draft.label is not None]
    return plain_targets(starts[labelled], np.array([drafts[number].label for number in labelled]))


@OBJECTIVES.register("bert")
class BERT(Paired, Drafted):
    """`[CLS] A [SEP] B [SEP]`, or `[CLS] A [SEP]` without the sentence task."""

    whole_words: bool = False
    """Mask all the tokens of a word together."""

    def draft(self, document: Document, context: Context, rng: np.random.Generator) -> PairDraft:
        segments, label = self.segments(document, context, rng)
        texts, n = tokens_of(segments)
        count = mask_count(self.rate(context), n + len(texts) + 1)  # The special tokens count too.
        hidden: Ints | list[int]
        if self.whole_words:
            hidden = _choose_words(boundaries(word_starts(segments)).data, count, rng)
        else:
            hidden = choose_tokens(n, count, rng)
        return PairDraft(texts, label, hidden, self.roll_fates(len(hidden), rng))

    def lay_out(self, drafts: Sequence[PairDraft], context: Context) -> Example:
        row = frame_row(BERT_FRAMING, context.vocabulary, [draft.texts for draft in drafts])
        at = row.slots(
            np.concatenate([draft.hidden for draft in drafts]), [len(draft.hidden) for draft in drafts]
        )
        targets = {"token": plain_targets(at, row.tokens[at])}
        if any(draft.label is not None for draft in drafts):
            targets["sentence"] = sentence_targets(drafts, row.starts)
        self.corrupt(row.tokens, at, [draft.rolls for draft in drafts], context)
        return row.example(targets)

    def terms_of(self, draft: PairDraft) -> Iterable[str]:
        return ("token",) if draft.label is None else ("token", "sentence")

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


def _choose_words(edges: Sequence[int], count: int, rng: np.random.Generator) -> list[int]:
    """The token indices of random whole words, skipping those that would exceed `count`. At least one."""
    order = rng.permutation(len(edges) - 1).data
    chosen: list[int] = []
    for word in order:
        start, stop = edges[word], edges[word + 1]
        if stop - start <= count:
            chosen += range(start, stop)
            count -= stop - start
            if not count:
                break
    return chosen or list(range(edges[order[0]], edges[order[0] + 1]))

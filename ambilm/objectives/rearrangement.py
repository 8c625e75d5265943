"""The layout that the six variants and GPT-2 share: masks move to the end, and keep their positions."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ambilm.document import Document, Row, Vocabulary
from ambilm.example import Example, Ints, Targets, prefix_reveal
from ambilm.objectives.base import Context, Needs, Objective

NO_MASKS: Ints = np.zeros(0, np.int64)


class Choice(NamedTuple):
    """All that is random about one document's example."""

    masked: Ints
    """Slots of `</s> document`, in order. Slot 1 is the first token."""
    n_bidir: int
    n_predict: int


class Rearranged(Objective):
    @abstractmethod
    def choose(self, n: int, context: Context, rng: np.random.Generator) -> Choice:
        """For a document that takes `n` slots."""

    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        return rearrange(document, context.vocabulary, *self.choose(len(document) + 1, context, rng))

    def packed(self, row: Row, context: Context, rng: np.random.Generator) -> Example:
        """`pack` of each document's example, at a fraction of the cost when the documents are short."""
        choices = [self.choose(len(document.tokens) + 1, context, rng) for document in row]
        return _rearrange_row(row, context.vocabulary, choices)

    def needs(self) -> Needs:
        return Needs(isolation=False)


def rearrange(
    document: Document, vocabulary: Vocabulary, masked: Ints, n_bidir: int, n_predict: int
) -> Example:
    """The example for `</s> document`."""
    n, n_mask = len(document) + 1, len(masked)
    text = np.concatenate([[vocabulary.end], document.tokens, [vocabulary.end]])
    shown = np.ones(n, bool)
    shown[masked] = False
    positions = np.concatenate([shown.nonzero()[0], masked])
    tokens = text[positions]
    tokens[n - n_mask :] = vocabulary.mask

    at = np.arange(n - n_predict, n)
    answers = positions[at] + (at < n - n_mask)  # A token predicts the next one, and a mask its own.
    if not document.ends:
        at, answers = at[answers < n], answers[answers < n]
    targets = {"token": Targets.of(at, text[answers])}
    return Example.of(tokens, targets, reveal=prefix_reveal(n, n_bidir), positions=positions)


def _rearrange_row(row: Row, vocabulary: Vocabulary, choices: list[Choice]) -> Example:
    """`rearrange` for all documents at once. In `text`, the `</s>` that ends one also opens the next."""
    end = np.array([vocabulary.end])
    pieces, hidden, sizes, facts, total = [end], [], [], [], 0
    for index, (each, (masked, n_bidir, n_predict)) in enumerate(zip(row, choices, strict=True)):
        pieces += each.tokens, end
        if len(masked):
            hidden.append(total + masked)
        sizes.append(n := len(each.tokens) + 1)
        unfair = -1 if each.ends else total + n
        facts.append((index, total, total + max(n_bidir - 1, 0), total + n - n_predict, unfair))
        total += n
    text, slots = np.concatenate(pieces), np.arange(total)
    document, start, last_bidir, first_target, unfair_answer = np.array(facts).T.repeat(sizes, 1)

    source, answers, tokens = slots, slots + 1, text[:-1]
    if hidden:
        rank = 2 * document
        rank[np.concatenate(hidden)] += 1
        source = rank.argsort(kind="stable")
        shown = rank[source] == 2 * document
        answers, tokens = source + shown, np.where(shown, text[source], vocabulary.mask)

    at = ((slots >= first_target) & (answers != unfair_answer)).nonzero()[0]
    reveal = np.maximum(slots - last_bidir, 0)
    targets = {"token": Targets.of(at, text[answers[at]])}
    return Example(
        tokens, source - start, np.zeros(total, np.int64), document, reveal, reveal.copy(), targets
    )

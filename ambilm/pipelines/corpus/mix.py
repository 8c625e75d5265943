"""The corpora that one run reads."""

import math
from collections.abc import Iterable

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.records.corpus_id import CorpusId


class CorpusMix:
    """One or more corpora with the same tokenizer and row length. Weights are relative shares of the rows."""

    def __init__(self, weighted: Iterable[tuple[Corpus, float]]) -> None:
        self.weighted = tuple(weighted)
        if not self.weighted:
            raise UserError(
                "There is no corpus to train on. Make one with `ambilm prepare`, and give it as --data."
            )
        self.corpora = [corpus for corpus, _ in self.weighted]
        first = self.corpora[0]
        self.seq_len, self.vocabulary, self.tokenizer = first.seq_len, first.vocabulary, first.tokenizer
        for corpus, weight in self.weighted:
            _check_mixable(corpus, weight, first)

    def identity(self) -> list[CorpusId]:
        """Each corpus's fingerprint and share, which must match on resuming. Locations may change."""
        total = sum(weight for _, weight in self.weighted)
        return [CorpusId.of(corpus.fingerprint, weight / total) for corpus, weight in self.weighted]


def _check_mixable(corpus: Corpus, weight: float, first: Corpus) -> None:
    if not 0 < weight < math.inf:
        raise UserError(f"The weight of {corpus.name} must be above 0, not {weight}.")
    if corpus.manifest.tokenizer != first.manifest.tokenizer:
        raise UserError(
            f"{first.name} and {corpus.name} have different tokenizers, so they cannot be mixed. "
            "Prepare both with the same --tokenizer."
        )
    if corpus.seq_len != first.seq_len:
        raise UserError(
            f"{first.name} has rows of {first.seq_len} tokens and {corpus.name} of "
            f"{corpus.seq_len}, so they cannot be mixed. Prepare both with the same --seq-len."
        )
    if not corpus.blocks("train"):
        raise UserError(f"{corpus.name} has no training rows. Prepare it with a smaller --holdout.")

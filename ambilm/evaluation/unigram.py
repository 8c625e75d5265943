"""The baseline of token predictions: a model that knows only how common each token is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ambilm.errors import UserError
from ambilm.evaluation.texts import training_sources
from ambilm.example import Ints
from ambilm.inference.prompts import encode_pair
from ambilm.inference.scoring import Passage
from ambilm.io.progress import say
from ambilm.records.corpus_id import CorpusId
from ambilm.records.result import BaselineName
from ambilm.stats.items import Array

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel
    from ambilm.runs.stored_model import StoredModel


@dataclass(frozen=True)
class Unigram:
    """The token frequencies of `model`'s training corpora, or a uniform guess if those cannot be read."""

    model: "LanguageModel"
    name: BaselineName
    shares: Array
    """[vocabulary]: each token's probability."""
    floor: float
    """The least probability of a token, so that one that training lacks has a finite loss."""

    @classmethod
    def of(cls, model: "LanguageModel", data: str | None = None) -> Self:
        """Every rank must call this. `data` is one more place to look, for a corpus that has moved."""
        if found := model.world.on_rank0(lambda: model.stored and _frequencies(model.stored, data)):
            return cls(model, "unigram", *found)
        size = model.tokenizer.vocabulary.size
        return cls(model, "chance", np.zeros(size), floor=1 / min(size, model.spec.output_size))

    def loss(self, passage: Passage) -> float:
        """In nats, summed over the scored tokens."""
        tokens = passage.tokens[passage.first :][: passage.scored]
        return float(-np.log(np.maximum(self.shares[tokens], self.floor)).sum())

    def continuation_loss(self, context: str, continuation: str) -> float:
        """The same, on the tokens that `PromptScorer` scores."""
        markers = self.model.spec.imported is not None
        return self.loss(encode_pair(self.model.tokenizer, context, continuation, markers))

    def hits(self, answers: Ints, allowed: Ints, guesses: int) -> Array:
        """Tell for each of the `answers` whether it is among the commonest `guesses` of the `allowed` tokens.

        A uniform guess gets its chance of a hit.
        """
        if self.name == "chance":
            return np.isin(answers, allowed) * min(guesses / len(allowed), 1.0)
        commonest = allowed[np.argsort(-self.shares[allowed], kind="stable")[:guesses]]
        return np.isin(answers, commonest).astype(float)


def _frequencies(model: "StoredModel", data: str | None) -> tuple[Array, float] | None:
    """The corpora's frequencies, mixed as in training, and the share of a token that was seen once."""
    if not (trained_on := model.checkpoint and model.checkpoint.record.data):
        return None
    with suppress(UserError, OSError):  # a baseline must never cost the score
        locations = [*training_sources(model), *filter(None, [data])]
        shares, sizes = zip(*(_read(entry, locations, model) for entry in trained_on), strict=True)
        weights = [entry.share for entry in trained_on]
        return np.average(np.array(shares, float), axis=0, weights=weights), 1 / sum(sizes)
    say("warning: a corpus that this model trained on cannot be read, so its baseline is a uniform guess.")
    return None


def _read(entry: CorpusId, locations: Sequence[str], model: "StoredModel") -> tuple[Array, int]:
    """The frequencies and the training tokens of the very corpus that `entry` names."""
    from ambilm.pipelines.corpus.corpus import Corpus

    for location in locations:
        with suppress(UserError, OSError):
            corpus = Corpus.open(location)
            if corpus.is_among([entry]) and corpus.manifest.tokenizer == model.tokenizer.fingerprint:
                return corpus.unigram(), corpus.tokens("train")
    raise UserError(f"There is no {entry}.")

"""How a result states that its model was trained on some of the documents that it was scored on."""

from dataclasses import dataclass, replace

from ambilm.evaluation.results import Scores

_BY_COINCIDENCE = 0.01
"""The share of the tokens that may lie in training documents, since short texts recur in any corpus."""


@dataclass(frozen=True, order=True)
class TrainedOn:
    """How much of an evaluation's text was found among a model's training documents."""

    share: float
    """The share of the text's tokens. It is an estimate if a corpus was too large to search whole."""
    documents: int

    def stated_in(self, scores: Scores) -> Scores:
        """Return the scores with the count, and with a label if it is too much for a verdict."""
        scores = replace(scores, details={**scores.details, "trained_on": self.documents})
        return replace(scores, told=(*scores.told, "test_items")) if self.share > _BY_COINCIDENCE else scores

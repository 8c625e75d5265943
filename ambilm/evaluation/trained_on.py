"""How a result states that its model was trained on some of the documents that it was scored on."""

from dataclasses import dataclass, replace

from ambilm.evaluation.results import Scores

_BY_COINCIDENCE = 0.01
"""The share of the tokens that may lie in training documents, since short texts recur in any corpus."""


@dataclass(frozen=True)
class TrainedOn:
    """How much of an evaluation's text was found among a model's training documents."""

    share: float
    """The share of the text's tokens. It is an estimate if a corpus was too large to search whole."""
    documents: int
    """How many documents were found, whole or in part."""
    searched: float
    """The estimated share of the text that the search would have found, where it reached least."""
    is_whole: bool
    """Whether all of the training data was read."""

    def joined_with(self, other: "TrainedOn") -> "TrainedOn":
        """Return the worse of two models' findings on the same text, in each respect."""
        return TrainedOn(
            share=max(self.share, other.share),
            documents=max(self.documents, other.documents),
            searched=min(self.searched, other.searched),
            is_whole=self.is_whole and other.is_whole,
        )

    def stated_in(self, scores: Scores) -> Scores:
        """Return the scores with the count, and with a label if it is too much for a verdict."""
        count = self.documents if self.documents or self.is_whole else None  # 0 would clear the text
        details = {**scores.details, "trained_on": count}
        if not self.is_whole:
            details["trained_on_searched"] = self.searched
        scores = replace(scores, details=details)
        return replace(scores, told=(*scores.told, "test_items")) if self.share > _BY_COINCIDENCE else scores

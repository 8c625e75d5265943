"""Semantic similarity: how well the cosine of two texts' embeddings follows people's scores."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from ambilm.errors import UserError
from ambilm.evaluation.base import EVALUATIONS, TestItem
from ambilm.evaluation.embeddings.base import EmbeddingEvaluation, embed_on_all_ranks, how_embedded
from ambilm.evaluation.item_ids import content_ids, copy_clusters
from ambilm.evaluation.results import Metric, Scores
from ambilm.inference.embedding import Embedder, unit_vectors
from ambilm.pipelines.corpus.copies import plain_text
from ambilm.stats import influence

if TYPE_CHECKING:
    from ambilm.evaluation.embeddings.pairs import Pair
    from ambilm.inference.model import LanguageModel


@EVALUATIONS.register("similarity")
class SimilarityConfig(EmbeddingEvaluation):
    """How well the cosines of embeddings follow people's scores for pairs of texts."""

    data: str = Field(min_length=1)
    """A table of pairs with their scores, such as the STS benchmark's."""
    text_fields: tuple[str, ...] = ()
    """The columns of the two texts. Unset, the usual names are tried."""
    label_field: str | None = None
    """The column of the score."""
    prefix: str | None = None
    """What is put before each text, such as 'query: '. Unset, the model's own default, if it has one."""
    limit: PositiveInt | None = None
    """Use only the first so many pairs."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.text_fields and (
            len(self.text_fields) != 2 or len({*self.text_fields, self.label_field}) < 3
        ):
            raise ValueError("--text-fields takes two different columns, of which neither is the score's.")
        return self

    def read(self) -> list["Pair"]:
        from ambilm.evaluation.embeddings.pairs import read_pairs

        pairs = read_pairs(self.data, self.text_fields, self.label_field, self.encoding)[: self.limit]
        if len({pair.score for pair in pairs}) < 2:
            problem = f"Every pair that is read from {self.data} has the score {pairs[0].score:g}"
            raise UserError(f"{problem}, so nothing can correlate. A test split may withhold its scores.")
        return pairs

    def test_items(self) -> list[TestItem]:
        return [TestItem(each.place, [" ".join(each.texts)], [_content(each)]) for each in self.read()]

    def score(self, model: "LanguageModel", pairs: list["Pair"]) -> Scores:
        assert model.stored
        embedder = Embedder(model.stored, self)
        texts = [embedder.prompt("", self.prefix) + text for pair in pairs for text in pair.texts]
        vectors = unit_vectors(embed_on_all_ranks(model, embedder, texts, "similarity"))
        cosines = (vectors[::2] * vectors[1::2]).sum(1).astype(np.float32)
        right, ids = np.array([pair.score for pair in pairs]), content_ids(map(_content, pairs))
        clusters = copy_clusters(ids, (sorted(map(plain_text, pair.texts)) for pair in pairs))
        metrics = {}
        for name, correlate in (("spearman", influence.spearman), ("pearson", influence.pearson)):
            items = replace(correlate(cosines, right), ids=ids, clusters=clusters)
            mean = Metric.mean(items.totals[0], higher_is_better=True, baseline=0.0)
            metrics[name] = replace(mean, item_scores=items)
        return Scores(metrics, {"items": len(pairs), **how_embedded(model, embedder)}, stderr_by="pair")


def _content(pair: "Pair") -> object:
    return pair.texts, pair.score

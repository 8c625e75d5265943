"""Retrieval by the cosine of embeddings, scored as trec_eval and BEIR score it.

The metrics need only the rank of each relevant document. So those are embedded first, and the corpus then
streams past while a counter for each adds up the documents that beat it. No index or ranking is held.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, PositiveInt

from ambilm.evaluation.base import EVALUATIONS, TestItem
from ambilm.evaluation.embeddings.base import (
    CHUNK_CHARACTERS,
    EmbeddingEvaluation,
    embed_on_all_ranks,
    how_embedded,
)
from ambilm.evaluation.item_ids import content_ids, copy_clusters
from ambilm.evaluation.results import Metric, Scores, identified, with_baseline_items
from ambilm.inference.batching import batches
from ambilm.inference.embedding import Embedder, unit_vectors
from ambilm.io.progress import Progress
from ambilm.pipelines.corpus.copies import plain_text
from ambilm.stats.items import Array

if TYPE_CHECKING:
    from ambilm.evaluation.embeddings.beir import Collection, Query
    from ambilm.inference.model import LanguageModel

_NDCG_AT, _RECALL_AT = 10, (10, 100)
_MOST_DOCUMENTS = 256  # in a chunk, which takes a few arrays of [relevant pairs, documents]


@EVALUATIONS.register("retrieval")
class RetrievalConfig(EmbeddingEvaluation):
    """How well embeddings find a query's relevant documents."""

    data: str = Field(min_length=1)
    """A folder in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/."""
    split: str = Field("test", min_length=1)
    """Which file of qrels/ holds the judgments."""
    query_prefix: str | None = None
    """What is put before each query, such as 'query: '. Unset, the model's own, if it has one."""
    document_prefix: str | None = None
    """The same, for each document."""
    limit: PositiveInt | None = None
    """Use only the first so many queries. The corpus is always whole."""

    def read(self) -> "Collection":
        from ambilm.evaluation.embeddings.beir import read_collection

        return read_collection(self.data, self.split, self.limit, self.encoding)

    def files_read(self, key: str, location: str) -> list[str]:
        from ambilm.evaluation.embeddings.beir import beir_files

        return list(beir_files(location, self.split))

    def test_items(self) -> list[TestItem]:
        from ambilm.evaluation.embeddings.beir import read_queries

        queries = read_queries(self.data, self.split, self.limit, self.encoding)
        return [TestItem(each.place, [each.text], [each.content]) for each in queries]

    def score(self, model: "LanguageModel", collection: "Collection") -> Scores:
        assert model.stored
        embedder, queries = Embedder(model.stored, self), collection.queries
        ranks = self._ranks(model, embedder, collection)
        found = [_scores(query, own) for query, own in zip(queries, ranks, strict=True)]
        guessed = [
            _chance(query, list(own), collection.size) for query, own in zip(queries, ranks, strict=True)
        ]
        ids, metrics = content_ids(each.content for each in queries), {}
        clusters = copy_clusters(ids, (plain_text(each.text) for each in queries))
        for name in found[0]:
            chances = [each[name] for each in guessed]
            chance = float(np.mean(chances))
            mean = Metric.mean([each[name] for each in found], higher_is_better=True, baseline=chance)
            metrics[name] = identified(with_baseline_items(mean, chances), ids, clusters)
        details = {"items": len(queries), "documents": collection.size, **how_embedded(model, embedder)}
        return Scores(metrics, details, stderr_by="query")

    def _ranks(
        self, model: "LanguageModel", embedder: Embedder, collection: "Collection"
    ) -> list[dict[str, int]]:
        """For each query: the rank, from 0, of each of its relevant documents that can be found."""
        world, queries, relevant = model.world, collection.queries, collection.relevant
        before_query = embedder.prompt("query", self.query_prefix)
        before_document = embedder.prompt("document", self.document_prefix)
        asked = embed_on_all_ranks(model, embedder, [before_query + each.text for each in queries], "queries")
        prompted = [before_document + text for text in relevant.values()]
        embedded = unit_vectors(embed_on_all_ranks(model, embedder, prompted, "relevant documents"))
        # A copy of a relevant document takes its very vector, so that the two tie in any batch.
        known = dict(zip(relevant.values(), embedded, strict=True))
        selves = [each.id if each.id in collection.itself else None for each in queries]
        pairs = [
            (index, name)
            for index, each in enumerate(queries)
            for name in each.gains
            if name in relevant and name != selves[index]
        ]
        contest = _Contest(unit_vectors(asked), selves, pairs, [known[relevant[name]] for _, name in pairs])

        def work() -> Array:
            mine = itertools.islice(collection.documents(), world.rank, None, world.size)
            least = CHUNK_CHARACTERS // _MOST_DOCUMENTS
            ahead, share = np.zeros(len(pairs), np.int64), len(range(world.rank, collection.size, world.size))
            with Progress("documents", share, quiet=not world.is_main) as progress:
                for chunk in batches(mine, lambda each: max(len(each[1]), least), CHUNK_CHARACTERS):
                    names, texts = zip(*sorted(chunk), strict=True)
                    new = [before_document + text for text in texts if text not in known]
                    fresh = iter(unit_vectors(embedder.embed(model.transformer, new)))
                    ahead += contest.beaten(
                        names, [known[text] if text in known else next(fresh) for text in texts]
                    )
                    progress.advance(len(chunk))
            return ahead

        ranks: list[dict[str, int]] = [{} for _ in queries]
        for (index, name), rank in zip(pairs, np.sum(world.on_each_rank(work), 0).tolist(), strict=True):
            ranks[index][name] = rank
        return ranks


class _Contest:
    """`pairs` has a query's index and a relevant document's id, and `vectors` that document's embedding."""

    def __init__(
        self,
        queries: Array,
        selves: Sequence[str | None],
        pairs: Sequence[tuple[int, str]],
        vectors: Sequence[Array],
    ) -> None:
        self.queries, self.names = queries, np.array([name for _, name in pairs], str)
        self.owners = np.array([index for index, _ in pairs], np.int64)
        self.selves = {name: index for index, name in enumerate(selves) if name is not None}
        cosines = [queries[index] @ vector for index, vector in zip(self.owners, vectors, strict=True)]
        self.cosines = np.array(cosines, np.float32)[:, None]

    def beaten(self, names: Sequence[str], vectors: Sequence[Array]) -> Array:
        """[pairs]: how many of these documents, which are sorted by id, rank above each pair's own."""
        cosines = (self.queries @ np.array(vectors).T).astype(np.float32)  # [queries, documents]
        for column, name in enumerate(names):
            if name in self.selves:
                cosines[self.selves[name], column] = -np.inf
        cosines, columns = cosines[self.owners], np.arange(len(names))
        # As in trec_eval, the greater id wins a tie. A document does not compete with itself.
        lesser = columns < np.searchsorted(names, self.names, "left")[:, None]
        greater = columns >= np.searchsorted(names, self.names, "right")[:, None]
        return np.asarray(
            ((lesser & (cosines > self.cosines)) | (greater & (cosines >= self.cosines))).sum(1)
        )


def _discounts(count: int) -> Array:
    return 1 / np.log2(2 + np.arange(min(count, _NDCG_AT)))


def _ideal(query: "Query") -> float:
    """The discounted gain of the best ranking. With no relevant document it is 1, so the query scores 0."""
    best = sorted(query.gains.values(), reverse=True)[:_NDCG_AT]
    return float(_discounts(len(best)) @ best) or 1.0


def _scores(query: "Query", ranks: dict[str, int]) -> dict[str, float]:
    discounts, wanted = _discounts(_NDCG_AT), max(len(query.gains), 1)
    gain = sum(query.gains[name] * discounts[rank] for name, rank in ranks.items() if rank < _NDCG_AT)
    recalls = {f"recall_at_{k}": sum(rank < k for rank in ranks.values()) / wanted for k in _RECALL_AT}
    return {f"ndcg_at_{_NDCG_AT}": gain / _ideal(query), **recalls}


def _chance(query: "Query", present: Sequence[str], size: int) -> dict[str, float]:
    """The mean of `_scores` over all orders of `size` documents."""
    gain = sum(query.gains[name] for name in present) / size * _discounts(size).sum()
    findable = len(present) / max(len(query.gains), 1)
    recalls = {f"recall_at_{k}": findable * min(k / size, 1) for k in _RECALL_AT}
    return {f"ndcg_at_{_NDCG_AT}": gain / _ideal(query), **recalls}

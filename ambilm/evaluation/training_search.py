"""Whether a model was trained on the documents that it is scored on, which are then no test.

A corpus's own held-out split is safe, since `prepare` divides documents by a hash of their text. Any other
documents are looked for among the training documents, by their tokens.
"""

import hashlib
from collections import Counter
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.evaluation.texts import Documents, corpus_at, training_corpora
from ambilm.evaluation.trained_on import TrainedOn
from ambilm.example import Ints

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.runs.stored_model import StoredModel

_SEARCHED_TOKENS = 1 << 24
"""Shards are searched until they hold this many. Each is a random sample of its corpus's documents."""
_PREPARED_AGAIN = 0.1
"""The share beyond which another corpus's held-out split is taken to come from the model's own text."""


def find_trained_on(model: "StoredModel", location: str | None, documents: Documents) -> TrainedOn | None:
    """Look for the documents from `location` in the model's corpora, if any of those needs a search.

    A `location` of None is the model's own held-out split.
    """
    if location is None:
        return None
    source = corpus_at(location)
    corpora = [
        each for each in training_corpora(model) if not source or each.fingerprint != source.fingerprint
    ]
    if not corpora:
        return None
    tokens, copies = Counter[bytes](), Counter[bytes]()
    for texts in documents():
        for text in texts:
            digest = _digest(text.tokens)
            tokens[digest] += len(text.tokens)
            copies[digest] += 1

    found: set[bytes] = set()
    share = 0.0
    for corpus in corpora:
        matches, searched = _search(corpus, set(tokens) - found)
        found |= matches
        share += sum(tokens[digest] for digest in matches) / tokens.total() / searched
    share = min(share, 1.0)
    if source and share > _PREPARED_AGAIN:
        raise UserError(
            f"{model.name} was trained on about {share:.0%} of what {source.name} holds out, so that is no "
            "test. Give --data text that the model has not seen."
        )
    return TrainedOn(share, sum(copies[digest] for digest in found))


def _search(corpus: "Corpus", wanted: set[bytes]) -> tuple[set[bytes], float]:
    """Return the `wanted` documents that the first shards hold, and those shards' share of the corpus."""
    matches, searched = set(), 0
    for number, shard in enumerate(corpus.manifest.train):
        matches |= wanted & {_digest(document.tokens) for document in corpus.documents("train", number)}
        searched += shard.tokens
        if searched >= _SEARCHED_TOKENS:
            break
    return matches, searched / corpus.tokens("train")


def _digest(tokens: Ints) -> bytes:
    return hashlib.blake2b(tokens.astype("<i8").tobytes(), digest_size=8).digest()

"""Whether a model was trained on the documents that it is scored on, which are then no test.

A corpus's own held-out split is safe from that corpus, since `prepare` divides documents by a hash of their
text. Any other documents, and their paragraphs and lines, are looked for among the training documents, by
their tokens.
"""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.evaluation.lineage import lineage_of
from ambilm.evaluation.texts import Documents, corpus_at, training_sources
from ambilm.evaluation.trained_on import TrainedOn
from ambilm.example import Ints
from ambilm.pipelines.corpus.placement import key_of, likely_shards

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.pipelines.tokenizer import Tokenizer
    from ambilm.runs.stored_model import StoredModel

_SEARCHED_TOKENS = 1 << 24
"""A corpus's shards are searched until they hold this many."""
_PREPARED_AGAIN = 0.1
"""The share beyond which another corpus's held-out split is taken to come from the model's own text."""
_SHORTEST = 50
"""The characters that a text needs for a match not to be put down to chance."""
_FEWEST_TO_SCALE = 3
"""The matches of that length from which the share in the unsearched shards is estimated."""
_PROBES = 200
"""How many of a searched shard's documents check that `likely_shards` knows where a text would lie."""
_UNITS = {"line": re.compile(r".+"), "paragraph": re.compile(r"(?m)^.*\S.*(?:\n.*\S.*)*")}


@dataclass(frozen=True, slots=True)
class _Excerpt:
    """A document, or a paragraph or line of one, which may have been a whole document in training."""

    unit: str
    document: int
    start: float
    """Its place among the tokens of all the documents. Within a document it goes by characters."""
    size: float
    digest: bytes
    key: int
    is_long: bool


def find_trained_on(model: "StoredModel", location: str | None, documents: Documents) -> TrainedOn | None:
    """Look for the documents from `location` in the corpora of the model and its parents, if any needs that.

    A `location` of None is the model's own held-out split.
    """
    lineage = lineage_of(model)
    if not lineage.corpora:
        return None
    source = corpus_at(location or training_sources(model)[0])
    corpora = [each for name, each in lineage.corpora.items() if not source or name != source.fingerprint]
    if not corpora:
        return None
    excerpts = list(_excerpts(documents, model.tokenizer))
    total = _size(each for each in excerpts if each.unit == "document")

    found: list[_Excerpt] = []
    unseen, least_searched, is_whole = 0.0, float(lineage.is_whole), lineage.is_whole
    for corpus in corpora:
        matches, searched = _search(corpus, excerpts, model.tokenizer)
        found += matches
        if searched:
            unseen += _estimate_unseen(matches, searched)
            least_searched, is_whole = min(least_searched, *searched.values()), False
    share = min((_covered(found) + unseen) / total, 1.0)
    if source and share > _PREPARED_AGAIN:
        raise UserError(
            f"{model.name} was trained on about {share:.0%} of what {source.name} holds out, so that is no "
            "test. Give --data text that the model has not seen."
        )
    return TrainedOn(share, len({each.document for each in found}), least_searched, is_whole)


def _excerpts(documents: Documents, tokenizer: "Tokenizer") -> Iterator[_Excerpt]:
    """Yield each document, and then those of its lines and paragraphs that are long enough."""
    offset = 0
    for number, text in enumerate(itertools.chain.from_iterable(documents())):
        whole = tokenizer.decode(text.tokens) if text.string is None else text.string
        size = len(text.tokens)
        yield _Excerpt(
            "document", number, offset, size, _digest(text.tokens), key_of(whole), len(whole) >= _SHORTEST
        )
        tokens_per_character = size / max(len(whole), 1)
        for unit, place, part in _parts(whole):
            start, length = offset + place * tokens_per_character, len(part) * tokens_per_character
            digest = _digest(tokenizer.encode(part))
            yield _Excerpt(unit, number, start, length, digest, key_of(part), is_long=True)
        offset += size


def _parts(text: str) -> Iterator[tuple[str, int, str]]:
    """Yield the unit, place and text of each long line and paragraph, with and without spaces around it."""
    taken = {(0, len(text))}
    for unit, pattern in _UNITS.items():
        for match in pattern.finditer(text):
            if len(match[0].strip()) < _SHORTEST:
                continue
            for part in (match[0], match[0].strip()):
                if (match.start(), len(part)) not in taken:
                    taken.add((match.start(), len(part)))
                    yield unit, match.start(), part


def _search(
    corpus: "Corpus", excerpts: Sequence[_Excerpt], tokenizer: "Tokenizer"
) -> tuple[list[_Excerpt], dict[str, float] | None]:
    """Search the shards in which most of the text would lie, and return the excerpts that they hold.

    If some shards were left, also return for each unit the share of its text that would have been found.
    """
    manifest = corpus.manifest
    by_unit: dict[str, Counter[int]] = {}
    for each, shard in zip(excerpts, likely_shards(manifest, [each.key for each in excerpts]), strict=True):
        by_unit.setdefault(each.unit, Counter())[shard] += max(round(each.size), 1)
    expected = sum(by_unit.values(), Counter[int]())

    wanted = {each.digest for each in excerpts}
    held: set[bytes] = set()
    shards, probes, tokens = [], [], 0
    for shard in sorted(range(len(manifest.train)), key=lambda number: -expected[number]):
        for place, document in enumerate(corpus.documents("train", shard)):
            digest = _digest(document.tokens)
            if digest in wanted:
                held.add(digest)
            if place < _PROBES:
                probes.append((shard, document.tokens))
        shards.append(shard)
        tokens += manifest.train[shard].tokens
        if tokens >= _SEARCHED_TOKENS:
            break
    matches = [each for each in excerpts if each.digest in held]
    if len(shards) == len(manifest.train):
        return matches, None

    # Where a text's shard cannot be told, as if a tokenizer drops case, the shards are a random sample.
    guesses = likely_shards(manifest, [key_of(tokenizer.decode(probe)) for _, probe in probes])
    reliability = fmean(guess == shard for guess, (shard, _) in zip(guesses, probes, strict=True))
    at_random = tokens / corpus.tokens("train")
    searched = {}
    for unit, sizes in by_unit.items():
        in_own_shard = sum(sizes[shard] for shard in shards) / sizes.total()
        searched[unit] = reliability * in_own_shard + (1 - reliability) * at_random
    return matches, searched


def _estimate_unseen(matches: Sequence[_Excerpt], searched: dict[str, float]) -> float:
    """Estimate the tokens of text in the shards that were left. A stray match says nothing about those."""
    estimates = [0.0]
    for unit, share in searched.items():
        telling = {each.digest: each for each in matches if each.unit == unit and each.is_long}
        if share and len(telling) >= _FEWEST_TO_SCALE:
            estimates.append(_size(telling.values()) * (1 / share - 1))
    return max(estimates)


def _covered(excerpts: Iterable[_Excerpt]) -> float:
    """Count the tokens that lie in any of the excerpts, each once."""
    covered = reached = 0.0
    for each in sorted(excerpts, key=lambda each: each.start):
        end = each.start + each.size
        covered += max(end - max(each.start, reached), 0.0)
        reached = max(reached, end)
    return covered


def _size(excerpts: Iterable[_Excerpt]) -> float:
    return sum(each.size for each in excerpts)


def _digest(tokens: Ints) -> bytes:
    return hashlib.blake2b(tokens.astype("<i8").tobytes(), digest_size=8).digest()

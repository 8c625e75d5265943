"""Perplexity and bits per byte: of documents, of their suffixes, or of one stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from ambilm.errors import UserError
from ambilm.evaluation.base import EVALUATIONS
from ambilm.evaluation.item_ids import content_ids, copy_clusters
from ambilm.evaluation.likelihood import LikelihoodEvaluation
from ambilm.evaluation.results import Metric, Scores, identified, perplexity_of, with_baseline_items
from ambilm.evaluation.run import evaluate
from ambilm.evaluation.texts import (
    Documents,
    Text,
    TextEvaluation,
    read_documents,
    read_stream,
)
from ambilm.evaluation.trained_on import TrainedOn
from ambilm.evaluation.training_search import find_trained_on
from ambilm.evaluation.unigram import Unigram
from ambilm.example import Floats, Ints
from ambilm.inference.batching import map_across_ranks
from ambilm.inference.methods import PSEUDO_KINDS, Kind, Purpose
from ambilm.inference.scoring import Passage, Scorer, choose_window, windows
from ambilm.io.progress import say
from ambilm.records.result import BaselineName, ResultDict

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel
    from ambilm.pipelines.tokenizer import Tokenizer
    from ambilm.runs.stored_model import StoredModel

_NAMES: dict[Kind, str] = {
    "exact": "{}",
    "bound": "{}_bound",
    "given_length": "{}_given_length",
    "pseudo": "pseudo_{}",
    "within_word": "within_word_pseudo_{}",
}
_MANY_PASSES = 100_000


@EVALUATIONS.register("perplexity")
class PerplexityConfig(LikelihoodEvaluation, TextEvaluation):
    """Perplexity and bits per byte, of whole documents or of their suffixes."""

    suffix: float | None = Field(None, gt=0, lt=1)
    """Score only this last share of each document, given the rest, as in 0.2."""
    stride: PositiveInt | None = None
    """How far a window moves on. Unset, half a window, and in a stream a whole one."""
    stream: bool = False
    """WikiText's protocol: one text, cut into windows with no start token. `limit` then counts windows."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.r_bidir and self.suffix is None:
            raise ValueError("--r-bidir needs a prefix that is not scored. Add --suffix 0.2.")
        if self.stream and (self.suffix or self.split):
            raise ValueError("a stream has no documents, so it goes with neither --suffix nor --split.")
        return self

    def read_for(self, model: "StoredModel") -> Documents | Ints:
        return read_stream(model, self) if self.stream else read_documents(model, self)

    def find_trained_on(self, model: "StoredModel", data: Documents | Ints) -> TrainedOn | None:
        if callable(data):
            return find_trained_on(model, self.data, data)
        unlimited = self.model_copy(update={"limit": None})  # a stream's limit counts windows
        return find_trained_on(model, self.data, lambda: read_documents(model, unlimited)())

    def score(self, model: "LanguageModel", data: Documents | Ints) -> Scores:
        scorer, unigram = self.scorer(model), Unigram.of(model, self.data)
        kind, tallies = scorer.kind, list[Floats]()
        if callable(data):
            scorer = replace(scorer, builder=model.builder.with_start_token())
            window = choose_window(model, self.window, scorer.builder.overhead(kind))
            stride = self._stride(window, default=max(window // 2, 1))
            ahead = (window - stride) // 2 if kind in PSEUDO_KINDS else 0  # it reads both sides of a token
            unit, read, documents = "document", 0, 0
            for texts, following in pairwise(chain(data(), [[]])):
                units = _cut_documents(texts, model, window, stride, ahead, self.suffix)
                if len(units) == 1 and not (documents or following):  # its windows give the standard error
                    whole, unit = units[0], "window"
                    shares = [whole.size * each.scored / whole.scored for each in whole.passages]
                    units = [
                        _Unit([each], share, _ids(each, model.tokenizer))
                        for each, share in zip(whole.passages, shares, strict=True)
                    ]
                tallies.append(_tally(scorer, unigram, units, len(tallies)))
                read, documents = read + sum(len(text.tokens) for text in texts), documents + len(texts)
        else:
            scorer = replace(scorer, builder=replace(model.builder, start_tokens=()))
            overhead = max(scorer.builder.overhead(kind), 0)
            published = model.spec.max_positions - overhead if model.foreign else None
            window = choose_window(model, self.window or published, overhead)
            stride = self._stride(window, default=window)
            units, unit = _cut_stream(data, model.tokenizer, window, stride, self.limit), "window"
            tallies.append(_tally(scorer, unigram, units, 0))
            read, documents = min(len(data), window + (len(units) - 1) * stride), 1

        tally = np.concatenate(tallies)
        metrics, (tokens, sizes) = _metrics(kind, tally, unigram.name), tally.T[2:4]
        details = {
            "tokens": round(tokens.sum()),
            "tokens_read": read,
            "bytes": round(sizes.sum()),
            "documents": documents,
            "window": window,
            "stride": stride,
        }
        return Scores(metrics, details, stderr_by=unit)

    def _purpose(self) -> Purpose:
        return "suffix" if self.suffix else "text"

    def _stride(self, window: int, default: int) -> int:
        if (stride := self.stride or default) > window:
            fix = f"It can be at most the window, {window}."
            raise UserError(f"--stride is {stride}, which would skip text. {fix}")
        return stride


def perplexity(
    model: "str | Path | LanguageModel", config: PerplexityConfig, *, nproc: int = 1
) -> ResultDict:
    """Score each token once. The result's `kind` says whether that is a likelihood, a bound or neither."""
    return evaluate(model, config, nproc=nproc)


@dataclass(frozen=True)
class _Unit:
    """A document or a window: one independent sample for the standard error."""

    passages: Sequence[Passage]
    size: float
    """The bytes of text that its scored tokens stand for."""
    ids: Sequence[int]
    """From `_ids`."""
    content: int | None = None
    """It is equal for documents that are copies, if they were read as raw text."""

    @property
    def scored(self) -> int:
        return sum(passage.scored for passage in self.passages)


def _first_scored(tokens: Ints, suffix: float | None) -> int:
    return len(tokens) - max(round(suffix * len(tokens)), 1) if suffix else 0


def document_contents(tokens: Ints, suffix: float | None, tokenizer: "Tokenizer") -> list[object]:
    """What a document's identities are made from. See `_ids`."""
    scored = tokens[_first_scored(tokens, suffix) :]
    return [scored, tokenizer.decode(scored)]


def _cut_documents(
    texts: Sequence[Text], model: "LanguageModel", window: int, stride: int, ahead: int, suffix: float | None
) -> list[_Unit]:
    def first(text: Text) -> int:
        return _first_scored(text.tokens, suffix)

    def size_and_ids(text: Text) -> tuple[int, list[int]]:
        whole, known = Passage(text.tokens, first(text)), None if first(text) else text.size
        return known or _scored_bytes(whole, model.tokenizer), _ids(whole, model.tokenizer)

    facts = map_across_ranks(model.world, texts, lambda mine: list(map(size_and_ids, mine)))
    units = []
    for text, (size, ids) in zip(texts, facts, strict=True):
        passages = windows(text.tokens, first(text), window, stride, ahead, is_answer=suffix is not None)
        units.append(_Unit(passages, size, ids, text.content))
    return units


def _cut_stream(
    tokens: Ints, tokenizer: "Tokenizer", window: int, stride: int, limit: int | None
) -> list[_Unit]:
    """Cut a stream into at most `limit` windows, each one sample for the standard error.

    With no start token, a window's first token has no context. It is scored only if windows overlap.
    """
    starts = range(0, max(len(tokens) - window + stride, 1), stride)[:limit]
    overlap = max(window - stride, 1)
    passages = [Passage(tokens[start : start + window], overlap if start else 1) for start in starts]
    scored = (each for each in passages if each.scored > 0)
    if not (
        units := [_Unit([each], _scored_bytes(each, tokenizer), _ids(each, tokenizer)) for each in scored]
    ):
        raise UserError("The stream has fewer than two tokens, so there is nothing to score.")
    return units


def _scored_bytes(passage: Passage, tokenizer: "Tokenizer") -> int:
    """The UTF-8 length of the scored tokens' text, including a character that starts in a given token."""
    given = tokenizer.decode(passage.tokens[: passage.first]).rstrip("\ufffd")
    return max(len(tokenizer.decode(passage.tokens).encode()) - len(given.encode()), 1)


def _ids(passage: Passage, tokenizer: "Tokenizer") -> list[int]:
    """The identity of what is scored: as tokens, and as text, by which bits per byte cross tokenizers."""
    tokens = passage.tokens[passage.first :][: passage.scored]
    return list(content_ids(document_contents(tokens, None, tokenizer)).tolist())


def _tally(scorer: Scorer, unigram: Unigram, units: Sequence[_Unit], part: int) -> Floats:
    """[units, 7]: the model's nats, the unigram's nats, and the tokens, bytes, two ids and content of each.

    A long split is scored a `part` at a time.
    """
    tokens, kind = sum(each.scored for each in units), scorer.kind
    one_pass_each = scorer.builder.appends_masks if kind == "exact" else kind != "bound"
    if one_pass_each and tokens > _MANY_PASSES and scorer.model.world.is_main and not part:
        say(
            f"This model needs one pass for each of {tokens:,} tokens or more. --limit takes fewer documents."
        )
    title = "perplexity" if scorer.r_bidir is None else f"perplexity at r_bidir {scorer.r_bidir:g}"
    title += f", part {part + 1}" if part else ""
    scores = iter(scorer.score([passage for unit in units for passage in unit.passages], title))
    rows = []
    for unit in units:
        nats = sum(next(scores).loss for _ in unit.passages)
        unigram_nats = sum(map(unigram.loss, unit.passages))
        rows.append((nats, unigram_nats, unit.scored, unit.size, *unit.ids, unit.content or unit.ids[0]))
    return np.array(rows)


def _metrics(kind: Kind, tally: Floats, baseline_name: BaselineName) -> dict[str, Metric]:
    nats, unigram_nats, tokens, sizes, token_ids, text_ids, contents = tally.T

    def mean(totals: Floats, unigram_totals: Floats, counts: Floats, ids: Floats) -> Metric:
        baseline = unigram_totals.sum() / counts.sum()
        metric = Metric.mean(
            totals, counts, higher_is_better=False, baseline=baseline, baseline_name=baseline_name
        )
        return identified(
            with_baseline_items(metric, unigram_totals), ids, copy_clusters(ids, contents.tolist())
        )

    loss = mean(nats, unigram_nats, tokens, token_ids)
    bits = mean(nats / math.log(2), unigram_nats / math.log(2), sizes, text_ids)
    metrics = {"perplexity": perplexity_of(loss), "bits_per_byte": bits, "loss": loss}
    return {_NAMES[kind].format(name): metric for name, metric in metrics.items()}

"""Infilling: hide a token or a few of a document, and see whether the model restores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from ambilm.changes import non_default
from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.base import EVALUATIONS
from ambilm.evaluation.item_ids import content_ids, copy_clusters
from ambilm.evaluation.likelihood import BatchedEvaluation
from ambilm.evaluation.results import Metric, Scores, identified, merge_sweep, perplexity_of
from ambilm.evaluation.run import evaluate
from ambilm.evaluation.texts import (
    Documents,
    Text,
    TextEvaluation,
    corpus_at,
    read_documents,
    refuse_replaced,
    text_location,
    training_sources,
)
from ambilm.evaluation.trained_on import TrainedOn
from ambilm.evaluation.training_search import find_trained_on
from ambilm.evaluation.unigram import Unigram
from ambilm.example import Ints, pack
from ambilm.inference.batching import batches, map_across_ranks, rng_for
from ambilm.inference.examples import TERM
from ambilm.inference.gaps import Span, score_spans, span_kind, uses_prompt
from ambilm.inference.methods import abilities_of, next_token_method, refuse_filling, refuse_prefix
from ambilm.inference.scoring import Passage, Scorer, choose_window
from ambilm.io.progress import Progress, say
from ambilm.objectives import Abilities
from ambilm.records.result import ResultDict, Told
from ambilm.stats.items import Array, ItemScores

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel
    from ambilm.runs.stored_model import StoredModel

_FEW_GAPS = 100

_Inputs = tuple[Documents, "StoredModel | None"]
"""The documents, and the model that proposes candidates if that is a second one."""


@EVALUATIONS.register("infill")
class InfillConfig(BatchedEvaluation, TextEvaluation):
    """How often a hidden token is restored."""

    second_model_key = "candidates"

    scoring: Literal["direct", "full"] = "direct"
    """`direct` asks the model for the token. `full` scores the whole text with each candidate in the gap."""
    candidates: str | None = None
    """For `full`: the masked model that proposes candidates. Unset, the model itself."""
    top_k: PositiveInt = 32
    """For `full`: how many candidates are scored."""
    gaps: PositiveInt = 1
    """How many gaps of each document are hidden, one at a time."""
    span: PositiveInt = 1
    """How many adjacent tokens a gap has."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scoring == "direct" and non_default(self, "candidates", "top_k"):
            raise ValueError("--candidates and --top-k are for full-sequence scoring. Add --scoring full.")
        if self.scoring == "full" and self.span > 1:
            raise ValueError("full-sequence scoring ranks single tokens. Leave out --span or --scoring.")
        return self

    def refusal(self, abilities: Abilities) -> str | None:
        if self.scoring == "direct" and uses_prompt(abilities, self.span):
            return (
                "This model reads a gap's prompt in one way only. Leave out --r-bidir."
                if self.r_bidir
                else None
            )
        if self.span > 1 and abilities.filling is None:
            return "This model never learnt to fill a gap, so it cannot read the text after one."
        if self.scoring == "direct":
            return refuse_filling(abilities, self.r_bidir)
        if next_token_method(abilities) is None:
            return "Full-sequence scoring reads left to right, and this model cannot. Use --scoring direct."
        if self.candidates is None and abilities.filling is None:
            return "This model cannot propose candidates. Name a masked model with --candidates MODEL."
        return refuse_prefix(abilities, self.r_bidir)

    def scored_as(self, abilities: Abilities) -> str:
        is_prompted = self.scoring == "direct" and uses_prompt(abilities, self.span)
        return "without being told the gap's length" if is_prompted else ""

    def second_model_refusal(self, name: str, abilities: Abilities) -> str | None:
        if abilities.filling is None:
            return f"{name} never learnt to fill a mask, so it cannot propose. Name a masked model."
        return None

    def read(self) -> "StoredModel | None":
        from ambilm.runs.stored_model import open_model

        return open_model(self.candidates) if self.candidates else None

    def read_for(self, model: "StoredModel") -> _Inputs:
        if second := self.read():
            if refusal := self.second_model_refusal(second.name, abilities_of(second)):
                raise UserError(refusal)
            if second.tokenizer.fingerprint != model.tokenizer.fingerprint:
                problem = f"{second.name} has another tokenizer than the model"
                raise UserError(f"{problem}, so its candidates cannot be scored.")
            corpus = corpus_at(text_location(model, self)) if training_sources(second) else None
            if corpus:
                refuse_replaced(second, corpus)
        return read_documents(model, self), second

    def find_trained_on(self, model: "StoredModel", inputs: _Inputs) -> TrainedOn | None:
        """A second model that remembers a document would propose the answers in it."""
        documents, second = inputs
        found = find_trained_on(model, self.data, documents)
        if second and training_sources(second):
            of_second = find_trained_on(second, text_location(model, self), documents)
            return found.joined_with(of_second) if found and of_second else found or of_second
        return found

    def score(self, model: "LanguageModel", inputs: _Inputs) -> Scores:
        """This sweeps `r_bidir` itself, so that candidates are proposed only once."""
        from ambilm.inference.model import load_stored

        documents, second = inputs
        proposer = load_stored(second, self.precision, self.fast_paths) if second else model
        builder, full = model.builder.with_start_token(), self.scoring == "full"
        window = choose_window(proposer, self.window, proposer.builder.overhead("pseudo"))
        if full:
            window = min(window, choose_window(model, self.window, builder.overhead("exact")))
        prompted = not full and uses_prompt(model.abilities, self.span)
        if prompted and model.abilities.gap:
            window = choose_window(model, self.window, len(model.abilities.gap.parts) - 2)
        if self.span > window:
            raise UserError(f"--span is {self.span}, but a window holds {window} tokens. Lower it.")
        shares, allowed = self.r_bidir or [None], _allowed(proposer)

        def outcomes(gaps: list[Gap]) -> Array:
            """[gaps, shares, 3]: the tokens that were restored, the loss, and whether a candidate hit."""
            found = np.zeros((len(gaps), len(shares), 3))
            candidates = _propose(proposer, gaps, self.top_k, None, self.batch_tokens) if full else []
            for index, r_bidir in enumerate(shares):
                if prompted or self.span > 1:
                    spans = [Span(gap.tokens, gap.at, gap.at + self.span) for gap in gaps]
                    found[:, index, 1::-1] = score_spans(model, spans, allowed, r_bidir, self.batch_tokens)
                    continue
                if full:
                    guesses = _rescore(
                        Scorer(model, builder, "exact", self.batch_tokens, r_bidir), gaps, candidates
                    )
                    found[:, index, 2] = [
                        gap.answer in each for gap, each in zip(gaps, candidates, strict=True)
                    ]
                else:
                    guesses = _propose(model, gaps, 1, r_bidir, self.batch_tokens)
                found[:, index, 0] = [gap.answer in each for gap, each in zip(gaps, guesses, strict=True)]
            return found

        parts, owners, answers, ids, document_ids = [], list[int](), list[Ints](), [], list[int]()
        contents = []
        for texts in documents():
            text_ids = content_ids(text.tokens for text in texts).tolist()
            contents += [text.content or own for text, own in zip(texts, text_ids, strict=True)]
            if gaps := draw_gaps(texts, window, self.gaps, self.seed, self.span):
                parts.append(outcomes(gaps))
                owners += [len(document_ids) + gap.document for gap in gaps]
                answers += [gap.tokens[gap.at : gap.at + self.span].copy() for gap in gaps]
                length = (self.span,) if self.span > 1 else ()
                ids.append(content_ids((text_ids[gap.document], gap.start + gap.at, *length) for gap in gaps))
            document_ids += text_ids
        if not parts:
            raise UserError(f"No document has the {self.span} tokens of a gap. Lower --span.")
        if len(owners) < _FEW_GAPS and model.world.is_main:
            fix = "Raise --gaps, or divide plain text into documents with --split."
            say(f"warning: the accuracy rests on few gaps ({len(owners)}). {fix}")
        # The gaps of one document are not independent, so the standard error is over documents, if it can be.
        count, unigram = len(set(owners)), Unigram.of(model, self.data)
        groups = np.unique(owners, return_inverse=True)[1] if count > 1 else np.arange(len(owners))
        copies = copy_clusters(np.array(document_ids), contents)
        clusters = (np.array(document_ids) if copies is None else copies)[owners] if count > 1 else groups
        right = np.stack(answers)  # [gaps, span]

        def mean(totals: Array, each: int, guessed: Array | None, higher_is_better: bool = True) -> Metric:
            """Make a metric of each gap's `totals` over `each` parts. `guessed` are the unigram's totals."""
            metric = Metric.mean(
                np.bincount(groups, totals),
                each * np.bincount(groups),
                higher_is_better=higher_is_better,
                baseline=None if guessed is None else float(guessed.mean()) / each,
                baseline_name=unigram.name,
            )
            items = ItemScores.of(totals, each)
            items = items if guessed is None else items.with_baseline(guessed)
            return identified(replace(metric, item_scores=items), np.concatenate(ids), clusters)

        hits, losses, recalled = np.concatenate(parts).T  # three of [shares, gaps]
        kind = span_kind(model.abilities, self.span) if self.span > 1 else "exact" if full else "none"
        unigram_hits = unigram.hits(right, allowed, 1).sum(1)
        by_share = [{"accuracy": mean(each, self.span, unigram_hits)} for each in hits]
        if self.span > 1:
            unigram_losses = np.array([unigram.loss(Passage(answer, 0)) for answer in right])
            for metrics, own_hits, own_losses in zip(by_share, hits, losses, strict=True):
                metrics["exact_match"] = mean(own_hits == self.span, 1, None)
                loss = mean(own_losses, self.span, unigram_losses, higher_is_better=False)
                metrics["perplexity" if kind == "exact" else f"perplexity_{kind}"] = perplexity_of(loss)
        metrics = merge_sweep(self.r_bidir, by_share)
        if full:
            metrics["candidate_recall"] = mean(recalled[0], 1, unigram.hits(right[:, 0], allowed, self.top_k))
        details = {"items": len(owners), "documents": count, "window": window}
        # Masks tell the gap's length, and so do candidates of one token. A prompt does not.
        told: tuple[Told, ...] = () if prompted else ("length",)
        if second:
            told = ("candidates", *told)
        return Scores(metrics, details, stderr_by="document" if count > 1 else "gap", kind=kind, told=told)


def infill(model: "str | Path | LanguageModel", config: InfillConfig, *, nproc: int = 1) -> ResultDict:
    """Accuracy in gaps. Models that share a tokenizer and a length are asked about the same gaps."""
    return evaluate(model, config, nproc=nproc)


@dataclass(frozen=True)
class Gap:
    document: int
    tokens: Ints
    """A window of the document, with the answer still in its place."""
    at: int
    """The index in `tokens` of the first to hide."""
    start: int
    """The index in the document of the window's first token."""

    @property
    def answer(self) -> int:
        return int(self.tokens[self.at])

    def filled(self, token: int) -> Passage:
        """The text with `token` in the gap. What comes before it is the same for all, so it is not scored."""
        return Passage(np.concatenate([self.tokens[: self.at], [token], self.tokens[self.at + 1 :]]), self.at)


def draw_gaps(texts: Sequence[Text], window: int, count: int, seed: int, span: int = 1) -> list[Gap]:
    """Up to `count` gaps in each text. One that is too long is cut to a window centred on each gap."""
    gaps = []
    for index, text in enumerate(texts):
        n = len(text.tokens)
        places = max(n - span + 1, 0)
        for at in rng_for(text.tokens, seed).choice(places, min(count, places), replace=False).tolist():
            start = max(min(at - (window - span + 1) // 2, n - window), 0)
            gaps.append(Gap(index, text.tokens[start : start + window], at - start, start))
    return gaps


def _allowed(model: "LanguageModel") -> Ints:
    """The tokens that may fill a gap: all that the model can predict, but for the special ones."""
    vocabulary = model.tokenizer.vocabulary
    return np.setdiff1d(np.arange(min(vocabulary.size, model.spec.output_size)), vocabulary.special)


def _propose(
    model: "LanguageModel", gaps: Sequence[Gap], count: int, r_bidir: float | None, batch_tokens: int
) -> list[list[int]]:
    """[gaps, count]: the likeliest tokens for each gap."""
    allowed = _allowed(model)

    def work(mine: Sequence[Gap]) -> list[list[int]]:
        examples = (model.builder.hide(gap.tokens, np.array([gap.at]), r_bidir) for gap in mine)
        found: list[list[int]] = []
        with Progress("infill", len(mine), quiet=not model.world.is_main) as progress:
            for batch in batches(examples, len, batch_tokens):
                logits = model.transformer.logits(pack(batch))[TERM].cpu()  # [gaps in the batch, vocabulary]
                if not logits.isfinite().all():
                    raise AmbilmError("The model's scores are not finite. Its weights may have diverged.")
                found += allowed[logits[:, allowed].topk(min(count, len(allowed))).indices.numpy()].tolist()
                progress.advance(len(batch))
        return found

    return map_across_ranks(model.world, gaps, work)


def _rescore(scorer: Scorer, gaps: Sequence[Gap], candidates: Sequence[Sequence[int]]) -> list[list[int]]:
    """[gaps, 1]: the candidate that makes each whole text likeliest."""
    passages = [gap.filled(token) for gap, tokens in zip(gaps, candidates, strict=True) for token in tokens]
    losses = np.reshape([score.loss for score in scorer.score(passages, "candidates")], (len(gaps), -1))
    return [[tokens[best]] for tokens, best in zip(candidates, losses.argmin(1), strict=True)]

"""Infilling: hide one token of a document, and see whether the model restores it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ambilm.distributed.launch import launch
from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.config import InfillConfig
from ambilm.evaluation.results import Metrics, Result, conclude, open_for, ratio, swept
from ambilm.evaluation.texts import Text, read_documents
from ambilm.example import Ints, pack
from ambilm.inference.batching import batches, generator_for, map_across_ranks
from ambilm.inference.examples import TERM
from ambilm.inference.model import AnyModel, LanguageModel, abilities_of, loaded
from ambilm.inference.scoring import Passage, Scorer, choose_window
from ambilm.io.progress import Progress, say
from ambilm.runs.stored_model import open_model

_FEW_GAPS = 100


@dataclass(frozen=True)
class Gap:
    document: int
    tokens: Ints
    """A window of the document, with the answer still in its place."""
    at: int

    @property
    def answer(self) -> int:
        return int(self.tokens[self.at])

    def filled(self, token: int) -> Passage:
        """What comes before the gap is as likely whatever fills it, so it is not scored."""
        return Passage(np.concatenate([self.tokens[: self.at], [token], self.tokens[self.at + 1 :]]), self.at)


def infill(model: str | Path | LanguageModel, config: InfillConfig, *, nproc: int = 1) -> Result:
    """Single-token accuracy. Models with one tokenizer and length are asked about the same gaps."""
    if nproc != 1:
        return launch(partial(infill, model, config), nproc)
    source = open_for(model, config)
    proposing = _open_candidates(config.candidates, source) if config.candidates else None
    texts = read_documents(source, config)
    model = loaded(source, config.precision)
    proposer = loaded(proposing, config.precision) if proposing else model
    builder, full = model.builder.started(), config.scoring == "full"
    window = choose_window(proposer, config.window, proposer.builder.overhead("pseudo"))
    if full:
        window = min(window, choose_window(model, config.window, builder.overhead("exact")))
    gaps = draw_gaps(texts, window, config.gaps, config.seed)
    if len(gaps) < _FEW_GAPS and model.world.is_main:
        say(
            f"warning: the accuracy rests on few gaps ({len(gaps)}). Raise --gaps, or divide plain text "
            "into documents with --split."
        )

    def share_of(name: str, hits: Sequence[bool]) -> Metrics:
        if len(texts) == 1:  # One document has no spread, but its gaps have.
            return ratio(name, hits)
        documents = [gap.document for gap in gaps]
        return ratio(name, np.bincount(documents, hits), np.bincount(documents))

    candidates = _propose(proposer, gaps, config.top_k, None, config.batch_tokens) if full else []
    metrics = []
    for r_bidir in config.r_bidir or [None]:
        if full:
            guesses = _rescore(
                Scorer(model, builder, "exact", config.batch_tokens, r_bidir), gaps, candidates
            )
        else:
            guesses = [best for (best,) in _propose(model, gaps, 1, r_bidir, config.batch_tokens)]
        metrics.append(
            share_of("accuracy", [gap.answer == each for gap, each in zip(gaps, guesses, strict=True)])
        )
    merged = swept(config.r_bidir, metrics)
    if full:
        offered = [gap.answer in tokens for gap, tokens in zip(gaps, candidates, strict=True)]
        merged |= share_of("candidate_recall", offered)
    kind = "exact" if full else "none"
    return conclude(model, config, kind, merged, items=len(gaps), documents=len(texts), window=window)


def draw_gaps(texts: Sequence[Text], window: int, count: int, seed: int) -> list[Gap]:
    """Up to `count` different tokens of each text. A text that is too long is cut around each."""
    gaps = []
    for index, text in enumerate(texts):
        n = len(text.tokens)
        for at in generator_for(text.tokens, seed).choice(n, min(count, n), replace=False).tolist():
            start = max(min(at - window // 2, n - window), 0)
            gaps.append(Gap(index, text.tokens[start : start + window], at - start))
    return gaps


def _open_candidates(name: str, scorer: AnyModel) -> AnyModel:
    source = open_model(name)
    if abilities_of(source).filling is None:
        raise UserError(f"{name} never learnt to fill a mask, so it cannot propose. Name a masked model.")
    if source.tokenizer.fingerprint != scorer.tokenizer.fingerprint:
        raise UserError(f"{name} has another tokenizer than the model, so its candidates cannot be scored.")
    return source


def _propose(
    model: LanguageModel, gaps: Sequence[Gap], count: int, r_bidir: float | None, batch_tokens: int
) -> list[list[int]]:
    """For each gap, the likeliest tokens that a text can hold."""
    vocabulary = model.tokenizer.vocabulary
    words = np.setdiff1d(np.arange(min(vocabulary.size, model.spec.output_size)), vocabulary.special)

    def work(mine: Sequence[Gap]) -> list[list[int]]:
        examples = (model.builder.hide(gap.tokens, np.array([gap.at]), r_bidir) for gap in mine)
        found: list[list[int]] = []
        with Progress("infill", len(mine), quiet=not model.world.is_main) as progress:
            for batch in batches(examples, len, batch_tokens):
                logits = model.transformer.logits(pack(batch))[TERM].cpu()
                if not logits.isfinite().all():
                    raise AmbilmError("The model's scores are not finite. Its weights may have diverged.")
                found += words[logits[:, words].topk(min(count, len(words))).indices.numpy()].tolist()
                progress.advance(len(batch))
        return found

    return map_across_ranks(model.world, gaps, work)


def _rescore(scorer: Scorer, gaps: Sequence[Gap], candidates: Sequence[Sequence[int]]) -> list[int]:
    """The candidate that makes each whole text likeliest."""
    passages = [gap.filled(token) for gap, tokens in zip(gaps, candidates, strict=True) for token in tokens]
    losses = np.reshape([score.loss for score in scorer.score(passages, "candidates")], (len(gaps), -1))
    return [tokens[best] for tokens, best in zip(candidates, losses.argmin(1), strict=True)]

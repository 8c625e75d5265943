"""Perplexity and bits per byte: of documents, of their suffixes, or of one stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ambilm.distributed.launch import launch
from ambilm.errors import UserError
from ambilm.evaluation.config import PerplexityConfig
from ambilm.evaluation.results import Metrics, Result, conclude, open_for, ratio, swept
from ambilm.evaluation.texts import Text, read_documents, read_stream
from ambilm.example import Ints
from ambilm.inference.methods import Kind, resolve_kind
from ambilm.inference.model import LanguageModel, loaded
from ambilm.inference.scoring import Passage, Scorer, choose_window, windows
from ambilm.io.progress import say
from ambilm.pipelines.tokenizer import Tokenizer

_NAMES: dict[Kind, str] = {"exact": "{}", "bound": "{}_bound", "pseudo": "pseudo_{}"}
_MANY_PASSES = 100_000


@dataclass(frozen=True)
class _Unit:
    """What the standard error takes to be independent of the others."""

    passages: Sequence[Passage]
    size: float
    """The bytes that its scored tokens stand for."""

    @property
    def scored(self) -> int:
        return sum(passage.scored for passage in self.passages)


def perplexity(model: str | Path | LanguageModel, config: PerplexityConfig, *, nproc: int = 1) -> Result:
    """Score each token once. The result's `kind` says whether that is a likelihood, a bound or neither."""
    if nproc != 1:
        return launch(partial(perplexity, model, config), nproc)
    source = open_for(model, config)
    data = read_stream(source, config) if config.stream else read_documents(source, config)
    model = loaded(source, config.precision)
    kind = resolve_kind(model.abilities, config.kind)
    if isinstance(data, list):
        builder = model.builder.started()
        window = choose_window(model, config.window, builder.overhead(kind))
        stride = config.stride or max(window // 2, 1)
    else:
        builder = replace(model.builder, opening=())
        overhead = max(builder.overhead(kind), 0)
        published = model.spec.max_positions - overhead if model.foreign else None
        window = choose_window(model, config.window or published, overhead)
        stride = config.stride or window
    if stride > window:
        raise UserError(
            f"--stride is {stride}, which would skip text. It can be at most the window, {window}."
        )

    if not isinstance(data, list):
        units, unit = _cut_stream(data, model.tokenizer, window, stride, config.limit), "window"
        read = min(len(data), window + (len(units) - 1) * stride)
    else:
        ahead = (window - stride) // 2 if kind == "pseudo" else 0  # It reads both sides of a token.
        units = [_cut_document(text, model.tokenizer, window, stride, ahead, config.suffix) for text in data]
        unit, read = "document", sum(len(text.tokens) for text in data)
        if len(units) == 1:  # One document has no spread, but its windows have.
            whole, unit = units[0], "window"
            units = [_Unit([each], whole.size * each.scored / whole.scored) for each in whole.passages]
    tokens = sum(each.scored for each in units)
    one_pass_each = kind == "pseudo" or (kind == "exact" and model.builder.appends_masks)
    if one_pass_each and tokens > _MANY_PASSES and model.world.is_main:
        say(f"This model needs one pass for each of {tokens:,} tokens. --limit takes fewer documents.")

    scorer = Scorer(model, builder, kind, config.batch_tokens, None, config.samples, config.seed)
    metrics = [_measure(replace(scorer, r_bidir=share), units) for share in config.r_bidir or [None]]
    return conclude(
        model,
        config,
        kind,
        swept(config.r_bidir, metrics),
        perplexity=metrics[0][_NAMES[kind].format("perplexity")],
        tokens=tokens,
        tokens_read=read,
        bytes=round(sum(each.size for each in units)),
        documents=len(data) if isinstance(data, list) else 1,
        stderr_by=unit,
        window=window,
        stride=stride,
    )


def _cut_document(
    text: Text, tokenizer: Tokenizer, window: int, stride: int, ahead: int, suffix: float | None
) -> _Unit:
    n = len(text.tokens)
    first = n - max(round(suffix * n), 1) if suffix else 0
    size = _scored_bytes(Passage(text.tokens, first), tokenizer) if first else text.size
    return _Unit(windows(text.tokens, first, window, stride, ahead), size)


def _cut_stream(
    tokens: Ints, tokenizer: Tokenizer, window: int, stride: int, limit: int | None
) -> list[_Unit]:
    """Nothing comes before a window's first token, so it is scored only if the window before holds it."""
    starts = range(0, max(len(tokens) - window + stride, 1), stride)[:limit]
    passages = [
        Passage(tokens[start : start + window], max(window - stride, 1) if start else 1) for start in starts
    ]
    if not (units := [_Unit([each], _scored_bytes(each, tokenizer)) for each in passages if each.scored > 0]):
        raise UserError("The stream has fewer than two tokens, so there is nothing to score.")
    return units


def _scored_bytes(passage: Passage, tokenizer: Tokenizer) -> int:
    """A character that the edge cuts in two counts as scored."""
    given = tokenizer.decode(passage.tokens[: passage.first]).rstrip("\ufffd")
    return max(len(tokenizer.decode(passage.tokens).encode()) - len(given.encode()), 1)


def _measure(scorer: Scorer, units: Sequence[_Unit]) -> Metrics:
    title = "perplexity" if scorer.r_bidir is None else f"perplexity at r_bidir {scorer.r_bidir:g}"
    scores = iter(scorer.score([passage for unit in units for passage in unit.passages], title))
    nats = np.array([sum(next(scores).loss for _ in unit.passages) for unit in units])
    name, loss_name, bits_name = map(_NAMES[scorer.kind].format, ("perplexity", "loss", "bits_per_byte"))
    loss = ratio(loss_name, nats, [unit.scored for unit in units])
    metrics = {name: math.exp(loss[loss_name])}
    if (error := loss.get(f"{loss_name}_stderr")) is not None:
        metrics[f"{name}_stderr"] = metrics[name] * error
    return metrics | ratio(bits_name, nats / math.log(2), [unit.size for unit in units]) | loss

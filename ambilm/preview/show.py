"""What an objective makes of a text: inputs, positions, targets and attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.objectives import Context, Objective
from ambilm.objectives.validation import check_terms, draw
from ambilm.pipelines.tokenizer import SMALLEST, Tokenizer
from ambilm.preview.draw import Draw
from ambilm.runs.presets import load_objective

_MOST_TOKENS = 4096


def show(
    objectives: str | Objective | Sequence[str | Objective],
    text: str,
    *,
    tokenizer: str | Path | None = None,
    seed: int = 0,
    count: int = 1,
    overrides: Mapping[str, Any] | None = None,
    plot: str | Path | None = None,
) -> list[Draw]:
    """Draw `count` examples of `text` under each objective, and `plot` them to an image file if asked.

    An objective is also named by a preset or a YAML file, and `overrides` sets its parameters by dotted key.
    Without a `tokenizer`, each word is one token. The draws are spread evenly over a run, so that they pass
    through a schedule, and any second segment comes from `text` itself.
    """
    if count < 1 or seed < 0:
        raise UserError("--count must be at least 1, and --seed at least 0.")
    wanted = [objectives] if isinstance(objectives, str | Objective) else objectives
    resolved = [load_objective(objective, overrides or {}) for objective in wanted]
    for objective in resolved:
        check_terms(objective)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise UserError("--text is not valid Unicode. Check the encoding of your terminal.") from None
    codec = Tokenizer.train([text], SMALLEST + size) if tokenizer is None else Tokenizer.load(tokenizer)
    (document,) = codec.documents([text])
    if not 0 < len(document) <= _MOST_TOKENS:
        raise UserError(f"--text has {len(document):,} tokens. Give between 1 and {_MOST_TOKENS:,}.")

    unigram = np.bincount(document.tokens, minlength=codec.vocabulary.size) / len(document)
    context = Context(codec.vocabulary, [replace(document, id=document.id + 1)], unigram.astype(np.float32))
    draws = []
    for given, objective in zip(wanted, resolved, strict=True):
        name = given if isinstance(given, str) else given.name
        if objective.needs().memory:
            say(f"{name} is shown without its memory, which takes a corpus.")
        for number in range(count):
            rng = np.random.default_rng([seed, number])
            now = replace(context, progress=number / count, added_tokens=objective.needs().tokens)
            draws.append(
                Draw(name, document.tokens, draw(objective, document, now, rng), codec, now.added_tokens)
            )
    if plot is not None:
        from ambilm.preview.plot import plot_draws

        plot_draws(draws, Path(plot))
    return draws

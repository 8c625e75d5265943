"""How well a model restores several adjacent tokens: after a prompt of its own, or by filling masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ambilm.errors import AmbilmError
from ambilm.example import Example, Ints, Targets, pack
from ambilm.inference.batching import batches, map_across_ranks
from ambilm.inference.examples import TERM
from ambilm.inference.methods import Kind
from ambilm.io.progress import Progress
from ambilm.objectives import Abilities

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel


@dataclass(frozen=True)
class Span:
    """A text, and the indices of the tokens to restore."""

    tokens: Ints
    start: int
    stop: int


def uses_prompt(abilities: Abilities, length: int) -> bool:
    """A model that can do both fills one token as a mask, and writes several."""
    return abilities.gap is not None and (length > 1 or abilities.filling is None)


def span_kind(abilities: Abilities, length: int) -> Kind:
    """Masks tell a model how long the gap is. One that writes is not told."""
    return "exact" if uses_prompt(abilities, length) else "given_length"


def score_spans(
    model: "LanguageModel", spans: Sequence[Span], allowed: Ints, r_bidir: float | None, batch_tokens: int
) -> list[tuple[float, int]]:
    """For each: its loss in nats, and how many of its tokens are the first choice among the `allowed` ones.

    Each token is predicted given the true ones before it in the gap.
    """

    def examples(span: Span) -> Iterator[Example]:
        before, answer, after = np.split(span.tokens, [span.start, span.stop])
        if uses_prompt(model.abilities, len(answer)):
            example = model.builder.gap_prompt(before, after, answer[:-1], model.token_id)
            yield replace(
                example, targets={TERM: Targets.of(np.arange(len(example))[-len(answer) :], answer)}
            )
        else:
            for place in range(span.start, span.stop):
                yield model.builder.hide_first(span.tokens, np.arange(place, span.stop), r_bidir)

    def work(mine: Sequence[Span]) -> list[tuple[float, int]]:
        losses, hits = np.zeros(len(mine)), np.zeros(len(mine), np.int64)
        owned = ((owner, each) for owner, span in enumerate(mine) for each in examples(span))
        with Progress("infill", len(mine), quiet=not model.world.is_main) as progress:
            for batch in batches(owned, lambda item: len(item[1]), batch_tokens):
                packed = pack([example for _, example in batch])
                owners = np.concatenate([np.full(len(each.targets[TERM]), owner) for owner, each in batch])
                chances = model.transformer.logits(packed)[TERM].log_softmax(1).cpu().numpy()
                labels = packed.targets[TERM].label.astype(np.int64)
                np.subtract.at(losses, owners, chances[np.arange(len(labels)), labels])
                np.add.at(hits, owners, allowed[chances[:, allowed].argmax(1)] == labels)
                progress.advance(int(owners[-1]) + 1 - progress.done)
        if not np.isfinite(losses).all():
            raise AmbilmError("The model's scores are not finite. Its weights may have diverged.")
        return list(zip(losses.tolist(), hits.tolist(), strict=True))

    return map_across_ranks(model.world, spans, work)

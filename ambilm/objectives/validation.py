"""Checking the examples of custom objectives, since the model would compute a wrong loss from a bad one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ambilm.document import Document, Row, Vocabulary
from ambilm.errors import UserError
from ambilm.example import QUERY, Example, Targets, head_of, pack
from ambilm.models.heads.base import BOUNDARY_OFFSETS, Head, make_head, pretraining_heads
from ambilm.objectives.base import Context, Objective

_PER_SLOT = ("tokens", "positions", "types", "document", "reveal", "horizon")
_PARTS = ("before", "after", "end", "cls", "sep", "mask")


def draw(objective: Objective, document: Document, context: Context, rng: np.random.Generator) -> Example:
    """`objective.example`, checked unless the objective is built in. The tests check those."""
    example = objective.example(document, context, rng)
    if not built_in(objective):
        check_example(objective, example, document, context.vocabulary, context.added_tokens)
    return example


def draw_row(objective: Objective, row: Row, context: Context, rng: np.random.Generator) -> Example:
    """What `draw` gives for each document of `row` in turn, packed."""
    if row and built_in(objective):
        example = objective._row_example(row, context, rng)
        if example is not None:
            return example
    examples = [draw(objective, document, context, rng) for document in row]
    return examples[0] if len(examples) == 1 else pack(examples)


def built_in(objective: Objective) -> bool:
    return type(objective).__module__.startswith(f"{__package__}.")


def check_terms(objective: Objective) -> None:
    """Refuse loss terms that name no head, or that have no positive weight, and ill-named tokens."""
    terms, heads = objective.terms(), pretraining_heads()
    if not terms:
        raise UserError(f"The objective {objective.name} has no loss term. Return one from terms().")
    needs, gap = objective.needs(), objective.abilities().gap
    if (
        isinstance(needs.tokens, str)
        or set(needs.tokens) & {"", *_PARTS}
        or len(set(needs.tokens)) < len(needs.tokens)
    ):
        raise UserError(
            f"The objective {objective.name} must name each of its tokens once, as in ('<gap>',)."
        )
    if gap and (unknown := {*gap.parts, gap.stop} - {*needs.tokens, *_PARTS}):
        raise UserError(
            f"The gap of {objective.name} has the part '{min(unknown)}', which needs() does not list."
        )
    for term, weight in terms.items():
        if head_of(term) not in heads:
            raise UserError(
                f"The objective {objective.name} has a term '{term}', which names no head. "
                f"A term is one of {', '.join(heads)}, or ends in a slash and one of them."
            )
        if not 0 < weight < math.inf:
            raise UserError(f"The objective {objective.name} must weight '{term}' above 0, not {weight}.")


def check_example(
    objective: Objective,
    example: object,
    document: Document,
    vocabulary: Vocabulary,
    added: Sequence[str] = (),
) -> None:
    """Raise `UserError` for the first rule that the example breaks."""
    vocabulary = replace(vocabulary, size=vocabulary.size + len(added))
    fault = next(_faults(objective, example, objective.needs().room(len(document)), vocabulary), None)
    if fault:
        raise UserError(
            f"The objective {objective.name} made a bad example from {len(document)} tokens: {fault}."
        )


def _faults(objective: Objective, example: object, room: int, vocabulary: Vocabulary) -> Iterator[str]:
    """What is wrong, if anything. Only the first fault is read, so each rule may assume those before it."""
    if not isinstance(example, Example):
        yield f"example() must return an Example, not {type(example).__name__}"
        return
    for name in _PER_SLOT:
        values = getattr(example, name)
        if not isinstance(values, np.ndarray) or values.dtype != np.int64 or values.shape != (len(example),):
            yield f"{name} must be an int64 array with one entry per slot. Example.of() sees to that"
    needs = objective.needs()
    if example.inputs > room:
        yield f"it holds {example.inputs} tokens, but the row has room for {room}. See extra_slots in needs()"
    if not _within(example.tokens, QUERY if needs.query_stream else 0, vocabulary.size):
        yield f"tokens must be ids from 0 to {vocabulary.size - 1}, or QUERY if needs() sets query_stream"
    if not _within(example.positions, 0, room):
        yield f"positions must run from 0 to at most {room - 1}"
    if not _within(example.types, 0, needs.segment_types):
        yield f"types must be below {needs.segment_types}. Raise segment_types in needs()"
    if len(example.keep):
        yield "keep must be empty, since only xlnet has memory"
    if (np.diff(example.document, prepend=0) < 0).any():
        yield "document ids must count up from 0"
    starts = np.diff(example.document, prepend=-1).nonzero()[0]
    blind = np.minimum.reduceat(example.horizon, starts) < np.minimum.reduceat(example.reveal, starts)
    if blind.any():
        yield "a slot sees nothing. Each horizon must reach the lowest reveal of its document"
    for term, targets in example.targets.items():
        if term not in objective.terms():
            yield f"it has targets for '{term}', which terms() does not list"
        head = make_head(pretraining_heads()[head_of(term)])
        for fault in _target_faults(head, targets, len(example), vocabulary):
            yield f"the targets of '{term}' {fault}"


def _target_faults(head: Head, targets: object, slots: int, vocabulary: Vocabulary) -> Iterator[str]:
    if not isinstance(targets, Targets):
        yield "must be made with Targets.of()"
        return
    count = len(targets)
    if targets.at.ndim != 2 or (count and targets.at.shape != (count, head.slots or targets.at.shape[1])):
        yield f"must each read {head.slots or 'a list of'} slot(s)"
    if not targets.offset.shape == targets.weight.shape == targets.label.shape == (len(targets.at),):
        yield "must each have one label, offset and weight"
    if not _within(targets.at, 0, slots):
        yield f"must read slots from 0 to {slots - 1}"
    classes = head.label_range(vocabulary.size, targets.at.shape[1])
    if classes is None and not np.isfinite(targets.label).all():
        yield "must have finite labels"
    if classes is not None and not _within(targets.label, 0, classes):
        yield f"must have integer labels from 0 to {classes - 1}"
    if not _within(targets.offset, 0, BOUNDARY_OFFSETS):
        yield f"must have offsets from 0 to {BOUNDARY_OFFSETS - 1}"
    if not np.isfinite(targets.weight).all():
        yield "must have finite weights"
    if not 0 <= targets.normaliser < math.inf or (count and not targets.normaliser):
        yield "must have a finite normaliser above 0"


def _within(values: np.ndarray, low: int, stop: int) -> bool:
    return values.dtype.kind == "i" and bool(((low <= values) & (values < stop)).all())

"""The one record that data and model share.

An objective turns a document into an `Example`. A row is examples packed end to end, and a micro-batch is
rows packed end to end, so all three are this one type. The model knows heads, never objectives.

A slot is one place in the sequence that the model reads: usually a token, or else a mask, query or memory.
Slot i attends to slot j exactly when `document[i] == document[j]` and `reveal[j] <= horizon[i]`. Think of
`reveal` as the time at which a slot becomes visible, and of `horizon` as the latest time that a slot may see.
Both are 0, 1, 2... under causal attention, and all 0 under bidirectional attention.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]

QUERY = -1
"""In `tokens`: a slot of XLNet's query stream, which starts from a learned vector."""
MEMORY = -2
"""In `tokens`: a slot of XLNet's memory. Its hidden states are those that the row at the same place in the
previous batch (the same lane) asked to `keep`."""
NEVER = 2**30
"""In `reveal`: a slot that nothing sees."""
UNUSED = -1
"""In `Targets.at`: padding, for a target that reads fewer slots than the others."""


@dataclass(frozen=True)
class Targets:
    """What one head must predict. Labels arrive aligned: the model never shifts."""

    at: Ints
    """[targets, k]: the slots whose hidden states the head reads for each target."""
    label: Ints | Floats
    """[targets], as are `offset` and `weight`."""
    offset: Ints
    """Each target's place in its span, for the boundary head."""
    weight: Floats
    normaliser: float
    """A term's loss is the sum of weighted losses over the sum of normalisers, across the global batch."""

    @classmethod
    def of(
        cls,
        at: ArrayLike,
        label: ArrayLike,
        *,
        offset: ArrayLike = 0,
        weight: ArrayLike = 1.0,
        normaliser: float | None = None,
    ) -> Self:
        """Targets that by default read one slot each and count once each."""
        slots, labels = np.asarray(at, np.int64), np.asarray(label)
        if labels.shape != slots.shape[:1]:
            raise ValueError(f"targets need one label each: got {len(slots)} targets, {labels.size} labels")
        real = labels.dtype.kind == "f" and labels.size > 0
        weights = np.empty(len(slots), np.float32)
        weights[:] = weight
        return cls(
            at=slots[:, None] if slots.ndim == 1 else slots,
            label=labels.astype(np.float32) if real else labels.astype(np.int64),
            offset=_per_slot(offset, len(slots)),
            weight=weights,
            normaliser=float(len(slots) if normaliser is None else normaliser),
        )

    def __len__(self) -> int:
        return len(self.label)


@dataclass(frozen=True)
class Example:
    """Six arrays of shape [slots], and the targets of each loss term.

    A term is a head's name (`token`), behind the names of any mixture parts it came from (`seq2seq/token`).
    The slots of one document are adjacent.
    """

    tokens: Ints
    positions: Ints
    types: Ints
    """Segment ids, as BERT's token types."""
    document: Ints
    """Which of the packed documents a slot belongs to, counting from 0."""
    reveal: Ints
    horizon: Ints
    targets: Mapping[str, Targets]
    keep: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The slots whose states become, in this order, the `MEMORY` slots of the lane's next row."""

    @classmethod
    def of(
        cls,
        tokens: ArrayLike,
        targets: Mapping[str, Targets] | None = None,
        *,
        reveal: ArrayLike | None = None,
        horizon: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        types: ArrayLike = 0,
    ) -> Self:
        """One document, read left to right unless `reveal` says otherwise (`reveal=0` is bidirectional)."""
        ids = np.asarray(tokens, np.int64)
        n, ranks = len(ids), _per_slot(reveal, len(ids))
        return cls(
            tokens=ids,
            positions=_per_slot(positions, n),
            types=_per_slot(types, n),
            document=np.zeros(n, np.int64),
            reveal=ranks,
            horizon=ranks.copy() if horizon is None else _per_slot(horizon, n),
            targets=targets or {},
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def inputs(self) -> int:
        """How many slots hold a token, rather than a query or a memory."""
        return int(np.count_nonzero(self.tokens >= 0))

    def visible(self) -> Bools:
        """The attention mask, [slots, slots]: entry [i, j] says whether slot i sees slot j."""
        together: Bools = self.document[:, None] == self.document[None, :]
        return together & (self.reveal[None, :] <= self.horizon[:, None])


def _per_slot(value: ArrayLike | None, slots: int) -> Ints:
    if value is None:
        return np.arange(slots)
    values = np.zeros(slots, np.int64)  # for a short document, `np.full` is slower
    if type(value) is not int or value != 0:
        values[:] = np.asarray(value)
    return values


def head_of(term: str) -> str:
    """`token` for the loss term `seq2seq/token`."""
    return term.rpartition("/")[2]


def prefix_reveal(length: int, n_bidir: int) -> Ints:
    """`reveal` for a prefix LM: the first `n_bidir` slots see one another, and the rest are causal."""
    return np.maximum(np.arange(length) - max(n_bidir - 1, 0), 0)


def pack(examples: Sequence[Example]) -> Example:
    """Concatenate examples, with no attention between them. Every term keeps its targets in order."""
    examples = examples or [Example.of([])]
    lengths = [len(example.tokens) for example in examples]
    starts = [0, *accumulate(lengths[:-1])]
    terms: dict[str, list[tuple[Targets, int]]] = {}
    for example, start in zip(examples, starts, strict=True):
        for term, targets in example.targets.items():
            terms.setdefault(term, []).append((targets, start))
    document = np.concatenate([example.document for example in examples])
    if document.any():
        counts = [int(example.document.max(initial=-1)) + 1 for example in examples]
    else:
        counts = [min(length, 1) for length in lengths]
    keep = [
        example.keep + start for example, start in zip(examples, starts, strict=True) if len(example.keep)
    ]
    return Example(
        tokens=np.concatenate([example.tokens for example in examples]),
        positions=np.concatenate([example.positions for example in examples]),
        types=np.concatenate([example.types for example in examples]),
        document=document + np.array([0, *accumulate(counts[:-1])]).repeat(lengths),
        reveal=np.concatenate([example.reveal for example in examples]),
        horizon=np.concatenate([example.horizon for example in examples]),
        targets={term: join_targets(parts) for term, parts in terms.items()},
        keep=np.concatenate(keep) if keep else np.zeros(0, np.int64),
    )


def join_targets(parts: Sequence[tuple[Targets, int]]) -> Targets:
    """Concatenate targets. Each comes with its example's first slot, which is added to its `at`."""
    filled, origins = zip(*[part for part in parts if len(part[0].label)] or parts[:1], strict=True)
    width = max(part.at.shape[1] for part in filled)
    at = np.concatenate([part.at if part.at.shape[1] == width else _widen(part.at, width) for part in filled])
    shifts = np.array(origins).repeat([len(part.label) for part in filled])
    return Targets(
        at=at + shifts[:, None] * (at != UNUSED),
        label=np.concatenate([part.label for part in filled]),
        offset=np.concatenate([part.offset for part in filled]),
        weight=np.concatenate([part.weight for part in filled]),
        normaliser=sum(part.normaliser for part, _ in parts),
    )


def _widen(at: Ints, width: int) -> Ints:
    return np.pad(at, [(0, 0), (0, width - at.shape[1])], constant_values=UNUSED)

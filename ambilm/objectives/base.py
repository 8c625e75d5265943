"""What every objective is: settings, and a pure function from a document to an `Example`.

The registry at the end turns a config section into an objective, and back.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import PlainSerializer, PlainValidator, model_validator

from ambilm.changes import non_default
from ambilm.document import SPECIAL_SLOTS, Document, Row, Vocabulary
from ambilm.errors import UserError
from ambilm.example import Example, Floats
from ambilm.objectives.abilities import Abilities
from ambilm.registry import Registry
from ambilm.settings import Settings


@dataclass(frozen=True)
class Context:
    """All that an objective may know beyond its document."""

    vocabulary: Vocabulary
    others: Sequence[Document] = ()
    """The documents of the same block, from which a second segment is drawn."""
    unigram: Floats | None = None
    """Each token's share of the corpus."""
    progress: float = 0.0
    """The share of the run's steps that came before this one."""
    added_tokens: tuple[str, ...] = ()
    """The special tokens that the model has beyond the `vocabulary`."""

    def token(self, name: str) -> int:
        """The id of one of the tokens that `needs()` asked for."""
        if name not in self.added_tokens:
            raise UserError(
                f"The objective uses the token {name}, which its needs() does not list in `tokens`."
            )
        return self.vocabulary.size + self.added_tokens.index(name)


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the model and of the corpus."""

    segment_types: int = 1
    """How many segment ids `Example.types` uses."""
    query_stream: bool = False
    """Whether examples hold `QUERY` slots, as for XLNet's two-stream attention."""
    memory: int = 0
    """The most `MEMORY` slots in a row. Any at all need the stream packing."""
    isolation: bool = True
    """Whether the documents of a row must not attend to one another."""
    tokens: tuple[str, ...] = ()
    """Special tokens of its own, which the model gains. `Context.token` gives their ids."""
    extra_slots: int = 0
    """How many more slots an example may have than a document's tokens and the usual three."""
    extra_slots_per_token: float = 0.0
    """And how many more for each of those tokens."""

    def room(self, tokens: int) -> int:
        """The most slots in the example of a document of so many `tokens`. No document is cut to make room,
        so that every objective reads the same ones: its row just grows."""
        return tokens + SPECIAL_SLOTS + self.extra_slots + math.ceil(self.extra_slots_per_token * tokens)


class Cursor(NamedTuple):
    """Where one lane of the batch stands in its block. The last two fields matter only with memory."""

    row: int
    steps_in_block: int
    """How many of the rows just before this one the lane has read."""
    may_reverse: bool
    """True for half of the lanes, and the same all through a block."""


class Objective(Settings):
    """Subclasses add their parameters as fields, and implement `example`."""

    name: str
    """A built-in objective, an entry point in the group `ambilm.objectives`, or `module:Class`."""

    @abstractmethod
    def example(self, document: Document, context: Context, rng: np.random.Generator) -> Example:
        """Mask one document. The result may hold three more tokens than it, or as `needs()` says."""

    def terms(self) -> dict[str, float]:
        """Every loss term that `example` can give targets, with its weight in the total loss."""
        return {"token": 1.0}

    def needs(self) -> Needs:
        """What the model and the corpus must provide for `example`."""
        return Needs()

    def abilities(self) -> Abilities:
        """What the model can do at the end of the run. For an earlier checkpoint, ask `at(progress)`."""
        return Abilities()

    def at(self, progress: float) -> "Objective":
        """The objective in force at this point of the run: itself, unless it is a schedule."""
        return self

    def tasks(self, progress: float) -> list["ActiveObjective"]:
        """The plain objectives in force at this point of the run. Held-out rows are scored under each."""
        return [ActiveObjective("", self, progress)]

    # The loader's hooks, for built-in objectives. A leading underscore cannot clash with a user's field.

    def _row_example(self, row: Row, context: Context, rng: np.random.Generator) -> Example | None:
        """`pack` of each document's example, if there is a faster way to it than one document at a time."""
        return None

    def _check_memory(self, seq_len: int) -> None:
        """If `needs()` asks for memory: refuse unless `_window` can make rows of this length."""
        raise UserError(f"The objective {self.name} asks for memory, which only xlnet can have.")

    def _window(
        self, stream: Document, cursor: Cursor, seq_len: int, context: Context, rng: np.random.Generator
    ) -> Example:
        """With memory, in place of `example`: window `cursor.row` of `stream`, a whole block's text."""
        raise NotImplementedError

    def _uses(self, key: str) -> bool:
        """Whether a study may tune this parameter of it, without making it another objective."""
        return True

    @model_validator(mode="before")
    @classmethod
    def _name_after_the_class(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_fields["name"].is_required():
            return {"name": f"{cls.__module__}:{cls.__qualname__}", **values}
        return values

    def _refuse_idle(self, *keys: str, because: str) -> None:
        """Refuse parameters that are set but have no effect. Defaults pass, as saved configs list them."""
        for key in non_default(self, *keys):
            raise NoEffect(f"{key} has no effect {because}. Remove it.")


class NoEffect(ValueError):
    """A parameter is set that the objective, as it is otherwise set, makes no use of."""


@dataclass(frozen=True)
class ActiveObjective:
    """A plain objective inside a mixture or a schedule."""

    prefix: str
    """What its terms are prefixed with, such as `seq2seq/`."""
    objective: Objective
    progress: float
    """From 0 to 1 within its phase of a schedule, or within the run."""


OBJECTIVES = Registry[Objective](
    "objective", Objective, "ambilm.objectives", plugin_group="ambilm.objectives"
)


def objective_from(values: str | Mapping[str, Any] | Objective) -> Objective:
    """The objective that a name or a config section describes. Mistakes raise `UserError`."""
    return _Section.parse({"objective": values}, "the objective").objective


def _validate(values: object) -> Objective:
    if isinstance(values, Objective):
        if OBJECTIVES.get(values.name) is not type(values):
            raise ValueError(f"'{values.name}' names another class than {type(values).__name__}.")
        return values
    if isinstance(values, str):
        values = {"name": values}
    if not isinstance(values, Mapping) or not isinstance(values.get("name"), str):
        raise ValueError("give a name, as in `hybpre`, or a section with one, as in `{name: hybpre}`.")
    return OBJECTIVES.get(values["name"]).model_validate(values)


def _serialise(objective: Objective) -> dict[str, Any]:
    return objective.model_dump(mode="json", by_alias=True)


AnyObjective = Annotated[Objective, PlainValidator(_validate), PlainSerializer(_serialise)]
"""The type of a config field that holds any objective, and is saved with all of its parameters."""


class _Section(Settings):
    objective: AnyObjective

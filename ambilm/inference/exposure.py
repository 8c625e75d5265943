"""A record of what scoring showed a model beside the questions, and of what it kept from it."""

from dataclasses import dataclass, field

from ambilm.inference.methods import Kind
from ambilm.records.result import Told


@dataclass
class Exposure:
    """The scorers add to it as they work, and the result then states it. It is the same on every rank."""

    kinds: set[Kind] = field(default_factory=set)
    """The kinds of likelihood that were used."""
    told: set[Told] = field(default_factory=set)
    window: int | None = None
    """The most tokens of a prompt and its answer that were read together, if any prompt was scored."""
    truncated: int = 0
    """How many questions did not fit that window."""

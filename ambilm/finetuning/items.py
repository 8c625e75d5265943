"""One input of a task, in the same form whatever file it came from."""

import string
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ambilm.errors import UserError

if TYPE_CHECKING:
    from ambilm.pipelines.readers.rows import Record

LETTERS = string.ascii_uppercase
NO_LABEL = {"-1", "-1.0", "-"}


class Unlabelled(UserError):
    """A file that needs labels has none at all."""


@dataclass(frozen=True, slots=True)
class Item:
    """One labelled or unlabelled input, in the same form for every kind of task."""

    place: str
    """Its file and line, for messages."""
    texts: tuple[str, ...]
    """A text or a pair. For `choice` and `qa`, the passage and then the question."""
    answers: tuple[str, ...] = ()
    """All that count as right: a label, a number, an option's letter, texts, or "" where a passage has no
    answer. An unlabelled item has none."""
    options: tuple[str, ...] = ()
    start: int | None = None
    """The character of the passage at which the first answer begins."""
    id: str | None = None
    words: tuple[str, ...] = ()
    """For `tagging`, whose `answers` are then a tag for each."""

    @property
    def content(self) -> object:
        """What makes it this item, in whichever file."""
        return self.texts, self.answers, self.options


def item_id(record: "Record") -> str | None:
    value = next((record[key] for key in ("id", "idx", "index") if key in record), None)
    return None if value is None else str(value)

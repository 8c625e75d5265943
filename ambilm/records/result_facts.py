"""The part of a `Result` that shows whether it has a known fault.

`Result` asks `corrections.py` about itself, so the functions there know it only by this protocol.
"""

from collections.abc import Mapping
from typing import Any, Protocol


class ResultFacts(Protocol):
    """Each member is the one of `Result` that has its name."""

    @property
    def evaluation(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def told(self) -> tuple[str, ...]: ...
    @property
    def scorer_revision(self) -> int: ...
    @property
    def headline(self) -> str: ...
    @property
    def metrics(self) -> Mapping[str, Any]: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    @property
    def details(self) -> Mapping[str, Any]: ...

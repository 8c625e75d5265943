"""One finding of `doctor`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    ranks: tuple[int, ...] = ()
    """The ranks that gave this answer. There are none for a finding about a cluster job as a whole."""
    warning: bool = False
    """It passed, but something is likely to cost speed or a run."""


def merged(checks: Iterable[Check]) -> list[Check]:
    """Join the same answers of different ranks, and put those of one name together."""
    groups: dict[str, dict[Check, list[int]]] = {}
    for check in checks:
        groups.setdefault(check.name, {}).setdefault(replace(check, ranks=()), []).extend(check.ranks)
    return [
        replace(answer, ranks=tuple(sorted(ranks)))
        for answers in groups.values()
        for answer, ranks in answers.items()
    ]

"""Lists and numbers as a report's sentences write them."""

from collections.abc import Sequence

MOST_NAMED = 4


def listed(names: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else names[0]


def listed_briefly(names: Sequence[str]) -> str:
    """List the first few names, and count the rest."""
    unnamed = len(names) - MOST_NAMED
    return listed([*names[:MOST_NAMED], f"{unnamed} more"] if unnamed > 1 else names)


def spell(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

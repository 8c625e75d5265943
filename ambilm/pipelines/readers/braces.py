"""Brace ranges and lists in a source's name, such as `shard-{000..127}.tar`, within limits."""

import os
import re
from dataclasses import dataclass

from braceexpand import braceexpand

from ambilm.errors import UserError
from ambilm.records.location import Location

MOST_EXPANSIONS = 1_000_000
_MOST_CHARACTERS = 1 << 28
"""The most characters in all the names together."""
_MOST_LEVELS = 32
_TOKEN = re.compile(r"\{(-?\d+\.\.-?\d+|[A-Za-z]\.\.[A-Za-z])(\.\.-?\d+)?\n?\}|[{,}]")
"""A whole range as braceexpand reads it, or else a brace or a comma."""


@dataclass
class _Group:
    """The count of names so far within one pair of braces."""

    finished: int = 0
    """The names of the alternatives before the last comma."""
    current: int = 1
    """The names of the alternative after it."""


def expand_braces(name: str) -> list[str]:
    """The names that `name` stands for. That is itself if it exists, or if its braces do not pair up."""
    if "{" not in name or os.path.lexists(name):
        return [name]
    try:
        count = _count_names(name)
        if count > MOST_EXPANSIONS:
            raise UserError(
                f"{Location(name)!s:.200} stands for more than {MOST_EXPANSIONS:,} names. Narrow it."
            )
        if count * len(name) > _MOST_CHARACTERS:
            raise UserError(
                f"{Location(name)!s:.200} stands for more than {_MOST_CHARACTERS:,} characters. Narrow it."
            )
        return list(braceexpand(name, escape=False))
    except ValueError:
        return [name]


def _count_names(name: str) -> int:
    """An upper bound on the names. braceexpand builds each group whole, before it gives the first name."""
    groups = [_Group()]
    for match in _TOKEN.finditer(name):
        token = match[0]
        if token == "{":
            groups.append(_Group())
            if len(groups) > _MOST_LEVELS + 1:
                raise UserError(f"{Location(name)!s:.200} has braces nested more than {_MOST_LEVELS} deep.")
        elif token not in ",}":
            groups[-1].current *= _range_length(token)
        elif len(groups) == 1:
            if token == "}":
                raise ValueError("a brace is closed that was never opened")
        elif token == ",":
            groups[-1] = _Group(groups[-1].finished + groups[-1].current)
        else:
            closed = groups.pop()
            groups[-1].current *= closed.finished + closed.current
        groups[-1].current = min(groups[-1].current, MOST_EXPANSIONS + 1)
    if len(groups) > 1:
        raise ValueError("a brace is never closed")
    return groups[0].current


def _range_length(token: str) -> int:
    first, last, *step = token.strip("{}\n").split("..")
    distance = abs(ord(last) - ord(first)) if first.isalpha() else abs(int(last) - int(first))
    return distance // max(abs(int(step[0])) if step else 1, 1) + 1

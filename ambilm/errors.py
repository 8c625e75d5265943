"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the fix; the command line prints it and exits 2."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    known = sorted(choices)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(known)}."

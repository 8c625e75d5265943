"""From a tag for each word to the entities that they mark, as the CoNLL shared tasks' scorer reads them."""

import re
from collections.abc import Sequence

OUTSIDE = "O"
# BILOU and BMES are BIOES under other letters.
_ROLES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I"}
_TAG = re.compile(
    rf"{OUTSIDE}|[{''.join(_ROLES)}](-[^\s,;|]+( [^\W\d]+)*)?"
)  # one type, and no score after it


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def entity_type(tag: str) -> str:
    """`PER` for `B-PER`. It is empty for `O`, and where the data has only `B` and `I`."""
    return tag[2:]


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each one's type, first word, and the word after its last.

    Any sequence has a reading: an `I` or `E` that continues nothing begins an entity, as it does in IOB1.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, kind = _ROLES.get(tag[0]), entity_type(tag)
        if is_open and role in ("I", "E") and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], index + 1)
        elif role:
            found.append((kind, index, index + 1))
        is_open = role in ("B", "I")
    return found

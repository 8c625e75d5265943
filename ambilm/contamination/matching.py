"""Finding runs of words that a corpus shares with some test items, whatever their case and punctuation."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # any large odd number


class _Spelling(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        category = unicodedata.category(character := chr(code))
        if category[0] == "M" or category == "Cf":
            self[code] = ""
        elif category[0] not in "LN":
            self[code] = " "
        else:
            alone = unicodedata.name(character, "").startswith(_UNSPACED)
            self[code] = f" {character} " if alone else character
        return self[code]


_SPELLING = _Spelling()


def words_of(text: str) -> list[str]:
    """Runs of letters and digits, in lower case and without accents.

    A corpus's text comes back from its tokens, and BERT's tokenizers lose case and accents and put spaces
    around punctuation. So punctuation divides words here too: `don't` is two, as is `don ' t`.
    """
    return unicodedata.normalize("NFKD", text).casefold().translate(_SPELLING).split()


class RunIndex:
    """Every run of `length` words in the texts of some items. It holds 12 bytes for each."""

    def __init__(self, items: Sequence[Sequence[str]], length: int) -> None:
        self.length = length
        by_item = [
            np.unique(np.concatenate([self._hashes(words_of(t)) for t in ["", *texts]])) for texts in items
        ]
        self.too_short = np.array([not len(own) for own in by_item])
        """[items]: which have no such run."""
        hashes = np.concatenate(by_item)
        order = hashes.argsort(kind="stable")
        self._sorted = hashes[order]
        self._owners = np.repeat(np.arange(len(items), dtype=np.int32), [*map(len, by_item)])[order]

    def search(self, text: str) -> Iterator[tuple[int, str]]:
        """Each item that shares a run with `text`, once, with the first such run."""
        if not len(self._sorted):
            return
        hashes = self._hashes(words := words_of(text))
        places = self._sorted.searchsorted(hashes)
        seen: set[int] = set()
        for start in np.flatnonzero(self._sorted.take(places, mode="clip") == hashes).tolist():
            owners = self._owners[places[start] : self._sorted.searchsorted(hashes[start], "right")]
            for item in set(owners.tolist()) - seen:
                seen.add(item)
                yield item, " ".join(words[start : start + self.length])

    def _hashes(self, words: Sequence[str]) -> NDArray[np.uint64]:
        """[runs]: 64 bits for each. They rest on Python's `hash`, so only a forked process shares them."""
        each = np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64)
        count = max(len(words) - self.length + 1, 0)
        runs = np.zeros(count, np.uint64)
        for offset in range(self.length if count else 0):
            runs = (runs ^ (runs >> np.uint64(32))) * _MULTIPLIER + each[offset : offset + count]
        return runs

"""Where words and sentences start. Found in the text, so the rules are the same for every tokenizer."""

import re
import sys
import unicodedata

import numpy as np
from numpy.typing import NDArray

from ambilm.example import Bools, Ints

# Text without spaces or punctuation must still give objectives words to mask and sentences to pair.
LONGEST_WORD = 32
"""In tokens. A longer word is divided."""
LONGEST_SENTENCE = 256
"""In words. A longer run is divided into sentences of `_RUN_ON` words."""
_RUN_ON = 64

_WRAPPED = (50, 100)
"""A line whose length is in this range was probably hard-wrapped, so its newline ends no sentence."""

_UNSEEN, _LETTER, _MARK, _SPACE, _ALONE = range(5)
"""Kinds of character. `_MARK` attaches to the one before. `_ALONE` (punctuation, Chinese) starts a word."""
_KINDS = np.zeros(sys.maxunicode + 1, np.uint8)
"""Code point -> kind. Filled as characters are met, since filling it all takes a second."""
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")

_ABBREVIATIONS = ("[A-HJ-Z]", "Mr|Ms|Dr|St|Jr|Sr|Mt|vs|cf", r"Mrs|Gen|Gov|Sen|Rep|Fig|e\.g|i\.e", "Prof")
_CLOSERS = "\"'”’»)\\]」』）》"
_SENTENCE_END = re.compile(
    "[.!?…।؟۔。！？]"
    + "".join(rf"(?<!\b(?:{words})\.)" for words in _ABBREVIATIONS)  # a look-behind has one width
    + rf"(?:(?<=[。！？])(?![。！？])[”’」』）》]*|[{_CLOSERS}]*(?=\s))"
)


def find_boundaries(text: str, starts: Ints, ends: Ints, first: Ints) -> tuple[Bools, Bools]:
    """Two [tokens] masks: which tokens start a word, and which a sentence.

    Token i covers `text[starts[i]:ends[i]]`. The text may hold many documents, a blank line apart, and
    `first` [documents] is the index of each one's first token.
    """
    if not len(starts):
        return np.zeros(0, bool), np.zeros(0, bool)
    characters = np.frombuffer(f"{text}\n".encode("utf-32-le"), np.uint32)
    kinds = _kinds(characters)
    here, before = kinds[starts], kinds[starts - 1]

    word = (here >= _SPACE) | ((here == _LETTER) & (before >= _SPACE))
    lone_space = (ends - starts == 1) & (characters[starts] == ord(" "))
    word[1:] &= ~lone_space[:-1] | (here[1:] == _SPACE)  # such a token belongs to the word after it
    word[1:] &= starts[1:] >= ends[:-1]  # tokens that share a character stay together
    word[first] = True
    _divide_runs(word, LONGEST_WORD, LONGEST_WORD)

    # A sentence starts at the first word after a sentence's end that is not just white space.
    words = np.flatnonzero(word)
    last = np.append(words[1:], len(word)) - 1
    blank = (here[words] == _SPACE) & (kinds[ends[last] - 1] == _SPACE)
    blank[np.searchsorted(words, first)] = False
    words = words[~blank]
    opens = np.zeros(len(words) + 1, bool)
    opens[np.searchsorted(starts[words], _sentence_ends(text, characters))] = True
    opens[np.searchsorted(words, first)] = True
    _divide_runs(opens[:-1], LONGEST_SENTENCE, _RUN_ON)
    sentence = np.zeros_like(word)
    sentence[words[opens[:-1]]] = True
    return word, sentence


def _sentence_ends(text: str, characters: NDArray[np.uint32]) -> Ints:
    """The offsets at which sentences end: after final punctuation, and at newlines that are not wraps."""
    punctuated = np.array([match.end() for match in _SENTENCE_END.finditer(text)], np.int64)
    breaks = np.flatnonzero(characters == ord("\n"))
    widths = np.diff(breaks, prepend=-1) - 1
    return np.concatenate([punctuated, breaks[(widths < _WRAPPED[0]) | (widths > _WRAPPED[1])]])


def _divide_runs(flags: Bools, longest: int, stride: int) -> None:
    """Where set flags are more than `longest` apart, set every `stride`th one between them, in place."""
    edges = np.append(np.flatnonzero(flags), len(flags))
    for run in np.flatnonzero(np.diff(edges) > longest):
        flags[edges[run] : edges[run + 1] : stride] = True


def _kinds(characters: NDArray[np.uint32]) -> NDArray[np.uint8]:
    kinds = _KINDS.take(characters)
    if kinds.all():
        return kinds
    for code in np.unique(characters[kinds == _UNSEEN]).tolist():
        _KINDS[code] = _kind(chr(code))
    return _KINDS.take(characters)


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace():
        return _SPACE
    if category[0] == "M" or category == "Cf":
        return _MARK
    if category[0] in "LN" and not unicodedata.name(character, "").startswith(_UNSPACED):
        return _LETTER
    return _ALONE

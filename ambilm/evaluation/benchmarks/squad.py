"""SQuAD's comparison of two answers, under the names by which lm-eval's tasks call it."""

import re
import string
from collections import Counter


def normalize_answer(text: str) -> str:
    """Without case, ASCII punctuation, English articles or extra spaces."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def compute_exact(right: str, given: str) -> int:
    return int(normalize_answer(right) == normalize_answer(given))


def compute_f1(right: str, given: str) -> float:
    ours, theirs = (Counter(normalize_answer(text).split()) for text in (given, right))
    return 1.0 if ours == theirs else 2 * (ours & theirs).total() / (ours.total() + theirs.total())

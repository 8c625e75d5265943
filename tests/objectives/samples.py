"""Documents in which every token is different, so that an id tells where it came from."""

from collections.abc import Iterator

import numpy as np

from ambilm.document import Document, Vocabulary
from ambilm.example import Example
from ambilm.objectives import Context, objective_from

END, MASK, CLS, SEP = 0, 1, 2, 5000
VOCABULARY = Vocabulary(10**6, END, MASK, CLS, SEP, special=(END, MASK, CLS, 3, SEP))
FIRST, FOREIGN = 10, 6000


def make_document(length: int, seed: int = 0, *, first: int = FIRST, ends: bool = True) -> Document:
    """Words of 1.4 tokens and sentences of about 10. Like a cut piece, it may start inside either."""
    rng = np.random.default_rng(seed)
    words = rng.random(length) < 0.7
    return Document(first, np.arange(first, first + length), words, words & (rng.random(length) < 0.14), ends)


OTHER = make_document(700, 99, first=FOREIGN)


def draws(values: object, document: Document, count: int, **context: object) -> Iterator[Example]:
    objective, rng = objective_from(values), np.random.default_rng(len(document))
    settings = Context(
        **{"vocabulary": VOCABULARY, "others": [document, OTHER], **context},
        added_tokens=objective.needs().tokens,
    )
    return (objective.example(document, settings, rng) for _ in range(count))


def slots(example: Example, term: str = "token") -> np.ndarray:
    return example.targets[term].at[:, 0]


def runs(indices: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)


def reach(example: Example) -> np.ndarray:
    """Entry [i, j]: whether slot j can affect slot i, through any number of layers."""
    paths = example.visible() | np.eye(len(example), dtype=bool)
    while not np.array_equal(longer := (paths.astype(np.float32) @ paths.astype(np.float32)) > 0, paths):
        paths = longer
    return paths


def leaks(example: Example) -> int:
    """How many targets can reach a slot that holds their own answer."""
    paths, count = reach(example), 0
    for term, targets in example.targets.items():
        if not term.endswith("sentence"):
            for at, label in zip(targets.at, targets.label, strict=True):
                if label not in VOCABULARY.special and label < VOCABULARY.size:  # nor a sentinel
                    count += bool(paths[at][:, example.tokens == label].any())
    return count

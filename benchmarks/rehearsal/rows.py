"""Rows of made-up documents, for steps whose values do not matter."""

import numpy as np

from ambilm.document import Document, Vocabulary
from ambilm.example import Example, pack
from ambilm.objectives import Context, Objective

SEQ_LEN, VOCAB_SIZE = 1024, 50258


def made_up_rows(objective: Objective, count: int, mean: int) -> list[Example]:
    """Fill rows with documents of exponentially distributed lengths. A mean near a row's gives one each."""
    vocabulary = Vocabulary(VOCAB_SIZE, end=0, mask=1, cls=0, sep=0, special=(0, 1))
    unigram, rng = np.full(VOCAB_SIZE, 1 / VOCAB_SIZE, np.float32), np.random.default_rng(0)
    rows = []
    for _ in range(count):
        room, documents = SEQ_LEN, list[Document]()
        while room > 12:
            length = max(int(rng.exponential(mean)), 8) if mean < 1000 else SEQ_LEN
            slots = np.arange(min(length, room - 4))
            room -= len(slots) + 2  # its special tokens
            documents.append(Document(len(documents), 2 + slots, slots % 4 < 3, slots % 24 == 0))
        context = Context(vocabulary, documents * 2, unigram, 0.5, objective.needs().tokens)
        rows.append(pack([objective.example(document, context, rng) for document in documents]))
    return rows

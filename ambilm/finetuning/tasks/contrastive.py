"""Embeddings under which each text is nearer to its match than to the rest of the global batch (InfoNCE).

That loss ties every row to every other, while ranks and micro-batches each hold only some. So a step has two
passes, as in GradCache (Gao et al., 2021). The first gives all the embeddings, from which the loss and its
gradient by each embedding follow. The second takes that gradient back through the model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ambilm.example import Bools, Example, Floats, Ints, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import Predictions, Rows, Task
from ambilm.inference.embedding import pooled, unit_vectors
from ambilm.models.config import HeadConfig
from ambilm.models.heads.kinds.embedding import EMBEDDING

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

DEFAULT_SCALE = 20.0
_ANCHORS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Texts:
    tokens: Sequence[Ints]
    """Of the anchor, its match, and any hard negative."""


class Contrastive(Task[Texts]):
    def heads(self) -> dict[str, HeadConfig]:
        return {EMBEDDING: HeadConfig(kind=EMBEDDING)}

    def rows(self, item: Item, cuts: Counter[str]) -> list[Texts]:
        texts, room = [self.tokenizer.encode(text) for text in (*item.texts, *item.options)], self._room(1)
        cuts["text"] += max(map(len, texts)) > room
        return [Texts([text[:room] for text in texts])]

    def example(self, row: Texts, attention: Attention, rng: object = None) -> Example:
        assert self.setup.pooling
        return pack([pooled(self._frame(attention, text)[0], self.setup.pooling) for text in row.tokens])

    def slots(self, row: Texts) -> int:
        return sum(len(text) + 2 for text in row.tokens)

    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[Texts]) -> Predictions:
        """As yet the embeddings, since a rank needs those of all the items."""
        rows = [row for [row] in items]
        vectors = model.transformer.embeddings(pack([self.example(row, attention) for row in rows]))
        edges = np.cumsum([len(row.tokens) for row in rows])[:-1]
        return [{"prediction": each} for each in np.split(vectors.cpu().numpy(), edges)]

    def conclude(self, items: Rows[Texts], predictions: Predictions) -> Predictions:
        """Each match's rank, from 1, among all the second texts and negatives of the split. It loses ties."""
        field = Field([row for [row] in items])
        vectors = unit_vectors(np.concatenate([each["prediction"] for each in predictions]))
        candidates, lines = vectors[field.candidates], []
        for start in range(0, len(items), _ANCHORS_AT_ONCE):
            part = slice(start, start + _ANCHORS_AT_ONCE)
            cosines = (vectors[field.anchors[part]] @ candidates.T).astype(
                np.float32
            )  # [anchors, candidates]
            own = np.take_along_axis(cosines, field.matches[part, None], 1)
            rivals = field.rivals(part)
            for ahead, cosine, count in zip(
                ((cosines >= own) & rivals).sum(1), own[:, 0], rivals.sum(1), strict=True
            ):
                lines.append({"prediction": int(ahead) + 1, "of": int(count) + 1, "cosine": float(cosine)})
        return lines


class Field:
    """Who competes with whom among some rows. Indices count the rows' texts from end to end.

    A text that occurs twice is one candidate. If an anchor has several matches, none is another's rival.
    """

    def __init__(self, rows: Sequence[Texts]) -> None:
        self.anchors: Ints = np.cumsum([0, *(len(row.tokens) for row in rows[:-1])])
        columns: dict[bytes, int] = {}
        candidates: list[int] = []
        for start, row in zip(self.anchors.tolist(), rows, strict=True):
            for index, text in enumerate(row.tokens[1:], start + 1):
                if columns.setdefault(text.tobytes(), len(candidates)) == len(candidates):
                    candidates.append(index)
        self.candidates: Ints = np.array(candidates)
        self.matches: Ints = np.array([columns[row.tokens[1].tobytes()] for row in rows])
        """[rows]: each anchor's own match, as an index into `candidates`."""
        fitting: dict[bytes, set[int]] = defaultdict(set)
        for row, match in zip(rows, self.matches.tolist(), strict=True):
            anchor = row.tokens[0].tobytes()
            fitting[anchor] |= {match, columns.get(anchor, match)}  # the anchor itself is no negative either
        self._fitting = [fitting[row.tokens[0].tobytes()] for row in rows]

    def rivals(self, rows: slice = slice(None)) -> Bools:
        """[rows, candidates]: which are wrong for each anchor."""
        wrong = np.ones((len(fitting := self._fitting[rows]), len(self.candidates)), bool)
        for row, columns in enumerate(fitting):
            wrong[row, list(columns)] = False
        return wrong

    def sizes(self) -> Iterator[int]:
        """How many candidates each anchor chooses among."""
        return (len(self.candidates) - len(columns) + 1 for columns in self._fitting)


def loss_and_gradient(rows: Sequence[Texts], embeddings: Floats, scale: float) -> tuple[float, Floats]:
    """The mean cross entropy of each anchor's match, and its gradient by the `embeddings` [texts, width]."""
    import torch
    from torch.nn.functional import cross_entropy, normalize

    field, leaves = Field(rows), torch.tensor(embeddings, requires_grad=True)
    unit, allowed = normalize(leaves, dim=1), field.rivals()
    allowed[np.arange(len(rows)), field.matches] = True
    logits = scale * unit[field.anchors] @ unit[field.candidates].T  # [rows, candidates]
    loss = cross_entropy(logits.masked_fill(~torch.tensor(allowed), -torch.inf), torch.tensor(field.matches))
    return loss.item(), torch.autograd.grad(loss, leaves)[0].numpy()

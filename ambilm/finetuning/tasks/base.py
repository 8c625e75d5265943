"""What all tasks share: their stored setup, the special tokens around a text, and counts of truncation."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from ambilm.errors import UserError
from ambilm.example import Example, Floats, Ints, pack
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.huggingface.sentence_files import Pooling
from ambilm.models.config import HeadConfig
from ambilm.objectives import Abilities
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.settings import Settings

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

Features = TypeVar("Features")
Prediction = dict[str, Any]
"""A JSON object with at least `prediction`."""
Predictions = list[Prediction]
Rows = Sequence[Sequence[Features]]
"""Each item's inputs to the model: one, or one for each window of a long passage."""


class Setup(Settings):
    """All that a saved model needs in order to read new items as it read those that it was trained on."""

    task: str
    texts: int
    """How many texts an item has: 1, or 2 for a pair."""
    max_length: int
    text_fields: tuple[str, ...] = ()
    label_field: str | None = None
    labels: tuple[str, ...] = ()
    """The classes, in the order of the head's outputs."""
    mean: float = 0.0
    deviation: float = 1.0
    """Regression labels are standardised with these for training. The saved head undoes that."""
    max_answer: int | None = None
    stride: int | None = None
    abstains: bool = False
    """Whether a passage may have no answer."""
    beams: int = 1
    instructions: bool = True
    """Whether a row's `instruction` is read."""
    tags: tuple[str, ...] = ()
    pooling: Pooling | None = None
    at_end: bool = False
    """Whether a head asks about a word or a span at its last token, as it must under causal attention."""
    keeps_option: bool = False
    """Whether the cut of a long `choice` question stops at its option. Otherwise only its end is kept."""


@dataclass(frozen=True)
class Encoded(Generic[Features]):
    """A split, tokenized and truncated."""

    items: Sequence[Item]
    rows: Rows[Features]
    cuts: dict[str, int]
    """How many items were truncated, by the keys of `_CUTS`."""

    def warnings(self, split: str, setup: Setup) -> Iterator[str]:
        for what, count in self.cuts.items():
            told = _CUTS[what].format(**setup.model_dump())
            yield f"warning: {count:,} of {len(self.items):,} {split} items {told}."


_CUTS = {
    "text": "are cut to fit {max_length} tokens",
    "question": "have their question cut to half of {max_length} tokens",
    "answer": "have an answer longer than the {max_answer} tokens that a prediction may have",
    "window": "have an answer that no window holds whole. Lower the stride, or raise --max-length",
    "word": "have a word that the tokenizer drops, which is therefore tagged O",
}


@dataclass(frozen=True)
class Task(ABC, Generic[Features]):
    """One kind of task: item -> `rows` -> `example` for training, or -> `predict`.

    A row is a `Features`: truncated tokens and a label. Items are tokenized once, for all the trials.
    """

    setup: Setup
    tokenizer: Tokenizer
    abilities: Abilities

    @abstractmethod
    def heads(self) -> dict[str, HeadConfig]: ...

    def fitted(self, train: Sequence[Item]) -> Self:
        """This task with what it learns from the training data, such as the classes. That data is checked."""
        return self

    def under(self, attention: Attention) -> Self:
        """Return the task that trials of this attention train. It is this one unless rows or heads differ."""
        return self

    @abstractmethod
    def rows(self, item: Item, cuts: Counter[str]) -> list[Features]:
        """Tokenize and truncate an item, and count in `cuts` what it lost."""

    @abstractmethod
    def example(self, row: Features, attention: Attention, rng: np.random.Generator) -> Example:
        """The row with its special tokens, attention and targets."""

    @abstractmethod
    def slots(self, row: Features) -> int:
        """About how many tokens its example has, for sizing batches."""

    @abstractmethod
    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[Features]) -> Predictions:
        """One prediction for each item, from all of its rows."""

    def conclude(self, items: Rows[Features], predictions: Predictions) -> Predictions:
        """The predictions of a whole split, for a task in which each depends on the others."""
        return predictions

    def answer(self, rows: Sequence[Features], prediction: Prediction) -> Any:
        """Return what is scored of an item's stored prediction, which an earlier release may have made."""
        return prediction["prediction"]

    def was_cut_otherwise(self, items: Rows[Features]) -> bool:
        """Tell whether an earlier release kept other tokens of any of these items."""
        return False

    def encode(self, items: Sequence[Item]) -> Encoded[Features]:
        if odd := next((item for item in items if len(item.texts) != self.setup.texts), None):
            count, wanted = len(odd.texts), self.setup.texts
            raise UserError(f"{odd.place}: it has {count} texts, and the training items have {wanted}.")
        cuts = Counter[str]()
        rows = [self.rows(item, cuts) for item in items]
        return Encoded(items, rows, dict(+cuts))

    def _with(self, **values: Any) -> Self:
        return type(self)(self.setup.model_copy(update=values), self.tokenizer, self.abilities)

    def _frame(self, attention: Attention, *texts: Ints) -> tuple[Example, int, Ints]:
        """A text or a pair with pre-training's special tokens, the index that a classifier reads (as BERT's
        reads `[CLS]`), and the indices of the texts' own tokens."""
        framing, vocabulary = self.abilities.framing.closed(), self.tokenizer.vocabulary
        tokens, types, slots = framing.lay_out(vocabulary, *texts)
        both_ways = attention == "bidirectional"  # under causal attention, only the last token sees all
        summary = 0 if framing.summary == "first" and both_ways else len(tokens) - 1
        return Example.of(tokens, reveal=0 if both_ways else None, types=types), summary, slots

    def _room(self, texts: int) -> int:
        """How many tokens fit beside the special ones, for 1 text or for 2."""
        return self.setup.max_length - len(self._frame("causal", *[np.zeros(0, np.int64)] * texts)[0])


class HeadTask(Task[Features]):
    """A task whose predictions are read from new heads, in one forward pass."""

    @abstractmethod
    def example(self, row: Features, attention: Attention, rng: object = None) -> Example: ...

    @abstractmethod
    def _prediction(self, rows: Sequence[Features], *logits: Floats) -> Prediction:
        """From an item's rows, and each head's `logits` [rows, outputs]. A pointer's are padded with -inf."""

    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[Features]) -> Predictions:
        examples = [self.example(row, attention) for rows in items for row in rows]
        logits = model.transformer.logits(pack(examples))
        edges = np.cumsum([len(rows) for rows in items])[:-1]
        by_head = [np.split(logits[head].cpu().numpy(), edges) for head in self.heads()]
        return [self._prediction(rows, *each) for rows, *each in zip(items, *by_head, strict=True)]


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep, when the longer is cut first."""
    kept = min(first, max(room - second, (room + 1) // 2))
    return kept, min(second, room - kept)


def chosen(logits: Floats, names: Sequence[str]) -> Prediction:
    """The likeliest of `names`, with the softmax of `logits` [outputs] over them."""
    odds = np.exp(logits[: len(names)].astype(float) - logits.max())
    probabilities = dict(zip(names, (odds / odds.sum()).tolist(), strict=True))
    return {"prediction": names[int(odds.argmax())], "probabilities": probabilities}

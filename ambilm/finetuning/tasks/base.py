"""What all tasks share: their stored setup, the frame around a text, and the counting of what is cut."""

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
from ambilm.models.config import HeadConfig
from ambilm.objectives import Abilities
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.settings import Settings

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

Features = TypeVar("Features")
Prediction = dict[str, Any]
"""A JSON object with at least `prediction`."""


class Setup(Settings):
    """All that a saved model needs in order to read new items as it read those that it was trained on."""

    task: str
    texts: int
    """How many an item has."""
    max_length: int
    text_fields: tuple[str, ...] = ()
    label_field: str | None = None
    labels: tuple[str, ...] = ()
    """The classes, in the order of the head's outputs."""
    mean: float = 0.0
    deviation: float = 1.0
    """Numbers are learnt in standard units. The saved head gives them in their own."""
    max_answer: int | None = None
    stride: int | None = None
    abstains: bool = False
    """Whether a passage may have no answer."""
    beams: int = 1


@dataclass(frozen=True)
class Encoded(Generic[Features]):
    items: Sequence[Item]
    rows: Sequence[Sequence[Features]]
    """Those of each item: one, or a long passage's windows."""
    cuts: dict[str, int]
    """How many items lost something, by what they lost."""

    def warnings(self, split: str, setup: Setup) -> Iterator[str]:
        for what, count in self.cuts.items():
            told = _CUTS[what].format(**setup.model_dump())
            yield f"warning: {count:,} of {len(self.items):,} {split} items {told}."


_CUTS = {
    "text": "are cut to fit {max_length} tokens",
    "question": "have their question cut to half of {max_length} tokens",
    "answer": "have an answer longer than the {max_answer} tokens that a prediction may have",
    "window": "have an answer that no window holds whole. Lower the stride, or raise --max-length",
}


@dataclass(frozen=True)
class Task(ABC, Generic[Features]):
    """A `Features` holds tokens that are cut to length. They are laid out anew under each attention."""

    setup: Setup
    tokenizer: Tokenizer
    abilities: Abilities

    @abstractmethod
    def heads(self) -> dict[str, HeadConfig]: ...

    def fitted(self, train: Sequence[Item]) -> Self:
        """With the part of the setup that comes from the training data, which is checked on the way."""
        return self

    @abstractmethod
    def rows(self, item: Item, cuts: Counter[str]) -> list[Features]: ...

    @abstractmethod
    def example(self, row: Features, attention: Attention, rng: np.random.Generator) -> Example:
        """What is trained on."""

    @abstractmethod
    def slots(self, row: Features) -> int:
        """About how long its example is."""

    @abstractmethod
    def predict(
        self, model: "LanguageModel", attention: Attention, items: Sequence[Sequence[Features]]
    ) -> list[Prediction]: ...

    def encode(self, items: Sequence[Item]) -> Encoded[Features]:
        if odd := next((item for item in items if len(item.texts) != self.setup.texts), None):
            raise UserError(
                f"{odd.place}: it has {len(odd.texts)} texts, and the training items have {self.setup.texts}."
            )
        cuts = Counter[str]()
        rows = [self.rows(item, cuts) for item in items]
        return Encoded(items, rows, dict(+cuts))

    def _with(self, **values: Any) -> Self:
        return type(self)(self.setup.model_copy(update=values), self.tokenizer, self.abilities)

    def _frame(self, attention: Attention, *texts: Ints) -> tuple[Example, int, Ints]:
        """A text or a pair as in pre-training, the slot that sums it up, and the slots of the texts."""
        framing, vocabulary = self.abilities.framing, self.tokenizer.vocabulary
        tokens, types, slots = framing.lay_out(vocabulary, *texts)
        if framing.summary == "appended" or (framing.summary == "first" and not framing.close):
            tokens, types = np.append(tokens, vocabulary.end), np.append(types, types[-1])
        both_ways = attention == "bidirectional"  # under causal attention, only the last slot sees it all
        summary = 0 if framing.summary == "first" and both_ways else len(tokens) - 1
        return Example.of(tokens, reveal=0 if both_ways else None, types=types), summary, slots

    def _room(self, texts: int) -> int:
        """The tokens that the frame leaves for so many texts."""
        return self.setup.max_length - len(self._frame("causal", *[np.zeros(0, np.int64)] * texts)[0])


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep, when the longer is cut first."""
    kept = min(first, max(room - second, (room + 1) // 2))
    return kept, min(second, room - kept)


def logits_of(model: "LanguageModel", examples: Sequence[Example]) -> dict[str, Floats]:
    """By head, a row for each example's one target. A pointer's rows are padded with -inf."""
    return {head: logits.cpu().numpy() for head, logits in model.transformer.logits(pack(examples)).items()}


def chosen(logits: Floats, names: Sequence[str]) -> Prediction:
    odds = np.exp(logits[: len(names)].astype(float) - logits.max())
    chances = dict(zip(names, (odds / odds.sum()).tolist(), strict=True))
    return {"prediction": names[int(odds.argmax())], "probabilities": chances}

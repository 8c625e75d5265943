"""Writing a target after a source. The target is causal, and is learnt in the manner of pre-training.

A causal model predicts each next token. A masked one does as UniLM does: it fills masks in the target, and
writes by appending a mask. XLNet predicts each token through its query stream.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from ambilm.errors import UserError
from ambilm.example import Example, Ints, Targets, prefix_reveal
from ambilm.finetuning.config import Attention
from ambilm.finetuning.items import Item
from ambilm.finetuning.tasks.base import Predictions, Rows, Task
from ambilm.inference.config import GenerationConfig
from ambilm.inference.examples import TERM, with_queries
from ambilm.inference.methods import NextTokenMethod, next_token_method
from ambilm.models.config import HeadConfig
from ambilm.models.heads.base import pretraining_heads
from ambilm.objectives.abilities import Framing

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

_MASK_RATE = 0.7  # of the target's tokens, for a masked model


@dataclass(frozen=True, slots=True)
class _Features:
    source: Ints
    target: Ints
    """It ends with the token that means stop, unless it was cut."""


class Seq2Seq(Task[_Features]):
    def heads(self) -> dict[str, HeadConfig]:
        return {TERM: pretraining_heads()[TERM]}

    def fitted(self, train: Sequence[Item]) -> Self:
        room = self.setup.max_length - self._overhead
        if (most := self.setup.max_answer) is None:
            longest = max(len(self.tokenizer.encode(item.answers[0])) for item in train)
            most = max(min(longest, room // 2), 1)
        if most >= room:
            problem = f"Targets of {most} tokens leave no room for a source within {self.setup.max_length}"
            raise UserError(f"{problem}. Set max_answer below {room}.")
        return self._with(max_answer=most)

    def rows(self, item: Item, cuts: Counter[str]) -> list[_Features]:
        """What is kept of the source never depends on the target, which is unknown when predicting."""
        source, target = (self.tokenizer.encode(text) for text in (item.texts[0], "".join(item.answers[:1])))
        room = self.setup.max_length - self._overhead - self._max_answer
        cuts["text"] += len(source) > room
        cuts["answer"] += len(target) > self._max_answer
        kept = target[: self._max_answer] if len(target) > self._max_answer else np.append(target, self._stop)
        return [_Features(source[:room], kept)]

    def example(self, row: _Features, attention: Attention, rng: np.random.Generator) -> Example:
        example = self._lay_out(row.source, row.target, attention)
        at = np.arange(len(example) - len(row.target), len(example))
        if self._method == "next_token":
            return replace(example, targets={TERM: Targets.of(at - 1, row.target)})
        if self._method == "query":
            return with_queries(example, at, example.reveal[at] - 1)
        draws, tokens = rng.random(len(at)), example.tokens.copy()
        hidden = at[draws <= max(_MASK_RATE, draws.min())]  # at least one
        tokens[hidden] = self.tokenizer.vocabulary.mask
        return replace(example, tokens=tokens, targets={TERM: Targets.of(hidden, example.tokens[hidden])})

    def slots(self, row: _Features) -> int:
        return len(row.source) + self._max_answer + 3

    def predict(self, model: "LanguageModel", attention: Attention, items: Rows[_Features]) -> Predictions:
        prompts = [self._lay_out(row.source, row.target[:0], attention) for (row,) in items]
        config = GenerationConfig(max_tokens=self._max_answer, beams=self.setup.beams)
        segment = self._framing.types[1]
        written = model.complete(prompts, config, method=self._method, segment=segment, stop=self._stop)
        return [{"prediction": self.tokenizer.decode(tokens).strip()} for tokens in written]

    def _lay_out(self, source: Ints, target: Ints, attention: Attention) -> Example:
        tokens, types, _ = self._framing.lay_out(self.tokenizer.vocabulary, source, target)
        # As in pre-training, a position that predicts the next token is never in the bidirectional prefix.
        prefix = len(tokens) - len(target) - (self._method == "next_token")
        reveal = prefix_reveal(len(tokens), prefix if attention == "bidirectional" else 0)
        return Example.of(tokens, reveal=reveal, types=types)

    @property
    def _method(self) -> NextTokenMethod:
        """As in pre-training. A model that never wrote text learns the way that is nearest to its own."""
        filling = self.abilities.filling
        fills_at_mask = filling is not None and filling.method != "previous"
        return next_token_method(self.abilities) or ("append_mask" if fills_at_mask else "next_token")

    @property
    def _framing(self) -> Framing:
        own = self.abilities.append_mask if self._method == "append_mask" else None
        return replace(own or self.abilities.framing, close=(), last_type=None)

    @property
    def _stop(self) -> int:
        vocabulary = self.tokenizer.vocabulary
        return vocabulary.sep if "sep" in self._framing.between else vocabulary.end

    @property
    def _overhead(self) -> int:
        """The special tokens around the source, and the one that ends the target."""
        return len(self._framing.start) + len(self._framing.between) + 1

    @property
    def _max_answer(self) -> int:
        assert self.setup.max_answer is not None
        return self.setup.max_answer

"""Questions to a model, as the same kind of `Example` that it was trained on. Only numpy is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ambilm.document import Vocabulary
from ambilm.example import NEVER, QUERY, Example, Ints, Targets, prefix_reveal
from ambilm.inference.methods import Kind, cloze_framing, natural_filling, natural_prefix, stepping
from ambilm.objectives import Abilities, Filling

TERM = "token"


@dataclass(frozen=True)
class ExampleBuilder:
    """An `r_bidir` of None stands for what is natural to the model."""

    abilities: Abilities
    vocabulary: Vocabulary
    opening: tuple[int, ...]
    """What comes before a text that is read for next-token prediction."""

    @property
    def appends_masks(self) -> bool:
        return stepping(self.abilities) == "append_mask"

    def started(self) -> "ExampleBuilder":
        """With a start token, even if the model is usually prompted without one."""
        return replace(self, opening=self.opening or (self.vocabulary.end,))

    def anchored(self, context: Ints) -> Ints:
        """`context`, unless that would leave no slot from which to predict the first token."""
        bare = self.abilities.left_to_right and not self.opening
        return np.array([self.vocabulary.end]) if bare and not len(context) else context

    def overhead(self, kind: Kind) -> int:
        """The most positions that scoring a text takes beyond its tokens."""
        if kind != "exact":
            return len(self._filling.framing.lay_out(self.vocabulary, [])[0])
        return len(self.read(np.zeros(0, np.int64), 0, 1.0)) - self.abilities.left_to_right

    def read(self, tokens: Ints, given: int, r_bidir: float | None) -> Example:
        """A text read left to right, but for a share of its first `given` tokens. It ends the example."""
        share = natural_prefix(self.abilities) if r_bidir is None else r_bidir
        framing, both_ways = cloze_framing(self.abilities, share), round(share * given)
        types = np.zeros(1, np.int64)
        if stepping(self.abilities) == "next_token":
            # The start token is one of the `both_ways` slots, so the last given token is not. Training never
            # asks a bidirectional slot for the next token.
            slots, n_bidir = np.concatenate([self.opening, tokens]), both_ways
        elif framing is None:  # The first query needs something to see.
            slots, n_bidir = np.concatenate([[self.vocabulary.end], tokens]), 1 + both_ways
        else:
            paired = framing.types[0] != framing.types[1]
            texts = np.split(tokens, [both_ways]) if paired else [tokens]
            slots, types, _ = replace(framing, close=()).lay_out(self.vocabulary, *texts)
            n_bidir = len(slots) - len(texts[1]) if paired else 0
        return Example.of(slots, reveal=prefix_reveal(len(slots), n_bidir), types=types)

    def left_to_right(self, tokens: Ints, first: int, r_bidir: float | None) -> Iterator[Example]:
        """Examples that predict each token from `first` on, given only those on its left."""
        whole, labels = self.read(tokens, first, r_bidir), tokens[first:]
        at = np.arange(len(whole) - len(labels), len(whole))
        match stepping(self.abilities):
            case "next_token":
                yield replace(_head(whole, len(whole) - 1), targets={TERM: Targets.of(at - 1, labels)})
            case "query":
                yield with_queries(whole, at, whole.reveal[at] - 1)
            case _:  # A mask sees itself and no other mask, which one pass cannot arrange for two.
                for slot, label in zip(at.tolist(), labels, strict=True):
                    example = _head(whole, slot + 1)
                    masked = np.append(example.tokens[:-1], self.vocabulary.mask)
                    yield replace(example, tokens=masked, targets={TERM: Targets.of([slot], [label])})

    def hide(self, tokens: Ints, hidden: Ints, r_bidir: float | None = None) -> Example:
        """The example that predicts the tokens at the sorted places `hidden` from the rest."""
        slots, types, text = self._filling.framing.lay_out(self.vocabulary, tokens)
        at, labels, n = text[hidden], tokens[hidden], len(slots)
        if self._filling.method == "query":
            reveal = np.ones(n, np.int64)
            reveal[text], reveal[at] = 0, 2
            # With all of the text hidden, the queries see the special tokens, for want of a key.
            nothing_shown = len(at) == len(text)
            return with_queries(Example.of(slots, reveal=reveal, types=types), at, int(nothing_shown))
        slots[at] = self.vocabulary.mask
        order = np.arange(n)
        if self._filling.method == "moved":
            order, at = np.concatenate([np.delete(order, at), at]), np.arange(n - len(at), n)
        share = natural_filling(self.abilities) if r_bidir is None else r_bidir
        return Example.of(
            slots[order],
            {TERM: Targets.of(at - (self._filling.method == "previous"), labels)},
            reveal=prefix_reveal(n, round(share * n)),
            positions=order,
            types=types[order],
        )

    def denoise(self, tokens: Ints, hidden: Ints) -> Example:
        """As `hide`, in the manner of diffusion, whatever else a mixture has taught."""
        only = Abilities(filling=Filling("in_place", "bidirectional"))
        return replace(self, abilities=only).hide(tokens, hidden)

    @property
    def _filling(self) -> Filling:
        return self.abilities.filling or Filling("in_place", "bidirectional")


def _head(example: Example, length: int) -> Example:
    return Example.of(example.tokens[:length], reveal=example.reveal[:length], types=example.types[:length])


def with_queries(content: Example, at: Ints, horizon: Ints | int) -> Example:
    """Append a query for each of the slots `at`."""
    count = len(at)
    return Example.of(
        np.concatenate([content.tokens, np.full(count, QUERY)]),
        {TERM: Targets.of(len(content) + np.arange(count), content.tokens[at])},
        reveal=np.concatenate([content.reveal, np.full(count, NEVER)]),
        horizon=np.concatenate([content.horizon, np.full(count, horizon)]),
        positions=np.concatenate([content.positions, content.positions[at]]),
        types=np.concatenate([content.types, content.types[at]]),
    )

"""Inputs for scoring and generation, laid out as the `Example`s that the model was trained on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ambilm.document import Vocabulary
from ambilm.example import NEVER, QUERY, Example, Ints, Targets, prefix_reveal
from ambilm.inference.methods import Kind, cloze_framing, default_filling, default_prefix, next_token_method
from ambilm.objectives import Abilities, Filling

TERM = "token"
"""The head that predicts tokens, and so the key of its targets and its logits."""


@dataclass(frozen=True)
class ExampleBuilder:
    """Lays out tokens for one model. Throughout, an `r_bidir` of None means the default for that model."""

    abilities: Abilities
    vocabulary: Vocabulary
    start_tokens: tuple[int, ...]
    """What precedes a text in next-token prediction: `</s>` for ambilm's models, and nothing for GPT-2."""

    @property
    def appends_masks(self) -> bool:
        return next_token_method(self.abilities) == "append_mask"

    def with_start_token(self) -> "ExampleBuilder":
        """To score a text's first token too, even if the model is usually prompted with no start token."""
        return replace(self, start_tokens=self.start_tokens or (self.vocabulary.end,))

    def nonempty_context(self, context: Ints) -> Ints:
        """`context`, or the end token if there would be no position to predict the first token from."""
        bare = self.abilities.left_to_right and not self.start_tokens
        return np.array([self.vocabulary.end]) if bare and not len(context) else context

    def overhead(self, kind: Kind) -> int:
        """The most positions that special tokens add to a scored text. It is -1 with no start token, since
        the last token is only a label."""
        if kind != "exact":
            return len(self._filling.framing.lay_out(self.vocabulary, [])[0])
        return len(self.read(np.zeros(0, np.int64), 0, 1.0)) - self.abilities.left_to_right

    def read(self, tokens: Ints, given: int, r_bidir: float | None) -> Example:
        """An example without targets that ends in `tokens`. Attention is causal, except in a prefix that
        covers the share `r_bidir` of the first `given` tokens."""
        share = default_prefix(self.abilities) if r_bidir is None else r_bidir
        framing, prefix = cloze_framing(self.abilities, share), round(share * given)
        types = np.zeros(1, np.int64)
        if next_token_method(self.abilities) == "next_token":
            # The start token counts towards the prefix, which leaves the last given token causal. That is
            # as in training, where no bidirectional position predicts the next token.
            slots, n_bidir = np.concatenate([self.start_tokens, tokens]), prefix
        elif framing is None:  # XLNet, whose first query needs a token to attend to
            slots, n_bidir = np.concatenate([[self.vocabulary.end], tokens]), 1 + prefix
        else:
            paired = framing.types[0] != framing.types[1]
            texts = np.split(tokens, [prefix]) if paired else [tokens]
            slots, types, _ = replace(framing, close=()).lay_out(self.vocabulary, *texts)
            n_bidir = len(slots) - len(texts[1]) if paired else 0
        return Example.of(slots, reveal=prefix_reveal(len(slots), n_bidir), types=types)

    def left_to_right(self, tokens: Ints, first: int, r_bidir: float | None) -> Iterator[Example]:
        """Examples that predict each token from `first` on, given only those on its left."""
        whole, labels = self.read(tokens, first, r_bidir), tokens[first:]
        at = np.arange(len(whole) - len(labels), len(whole))
        match next_token_method(self.abilities):
            case "next_token":
                yield replace(_first_slots(whole, len(whole) - 1), targets={TERM: Targets.of(at - 1, labels)})
            case "query":
                yield with_queries(whole, at, whole.reveal[at] - 1)
            case _:  # UniLM: one example for each token, since a mask replaces what later ones must see
                for slot, label in zip(at.tolist(), labels, strict=True):
                    example = _first_slots(whole, slot + 1)
                    masked = np.append(example.tokens[:-1], self.vocabulary.mask)
                    yield replace(example, tokens=masked, targets={TERM: Targets.of([slot], [label])})

    def hide(self, tokens: Ints, hidden: Ints, r_bidir: float | None = None) -> Example:
        """The example that predicts the tokens at the sorted indices `hidden` from the rest."""
        slots, types, text = self._filling.framing.lay_out(self.vocabulary, tokens)
        at, labels, n = text[hidden], tokens[hidden], len(slots)
        if self._filling.method == "query":
            reveal = np.ones(n, np.int64)
            reveal[text], reveal[at] = 0, 2
            # Attention needs at least one key, so if all the text is hidden, queries see the special tokens.
            nothing_shown = len(at) == len(text)
            return with_queries(Example.of(slots, reveal=reveal, types=types), at, int(nothing_shown))
        slots[at] = self.vocabulary.mask
        order = np.arange(n)
        if self._filling.method == "moved":
            order, at = np.concatenate([np.delete(order, at), at]), np.arange(n - len(at), n)
        share = default_filling(self.abilities) if r_bidir is None else r_bidir
        targets = {TERM: Targets.of(at - (self._filling.method == "previous"), labels)}
        reveal = prefix_reveal(n, round(share * n))
        return Example.of(slots[order], targets, reveal=reveal, positions=order, types=types[order])

    def hide_first(self, tokens: Ints, hidden: Ints, r_bidir: float | None = None) -> Example:
        """As `hide`, but only the leftmost of the hidden tokens is a target."""
        return first_target(self.hide(tokens, hidden, r_bidir))

    def denoise(self, tokens: Ints, hidden: Ints) -> Example:
        """As `hide`, but always as diffusion does it: masks in place, under bidirectional attention."""
        only = Abilities(filling=Filling("in_place", "bidirectional"))
        return replace(self, abilities=only).hide(tokens, hidden)

    def gap_prompt(self, before: Ints, after: Ints, written: Ints, token_id: Callable[[str], int]) -> Example:
        """The prompt for what lies between two texts, followed by what the model has `written` so far."""
        gap = self.abilities.gap
        assert gap
        texts = {"before": before, "after": after}
        prompt = np.concatenate([texts[part] if part in texts else [token_id(part)] for part in gap.parts])
        tokens = np.append(prompt, written)
        return Example.of(tokens, reveal=prefix_reveal(len(tokens), (len(prompt) - 1) * gap.bidirectional))

    @property
    def _filling(self) -> Filling:
        return self.abilities.filling or Filling("in_place", "bidirectional")


def first_target(example: Example) -> Example:
    targets = example.targets[TERM]
    return replace(example, targets={TERM: Targets.of(targets.at[:1], targets.label[:1])})


def _first_slots(example: Example, length: int) -> Example:
    return Example.of(example.tokens[:length], reveal=example.reveal[:length], types=example.types[:length])


def with_queries(content: Example, at: Ints, horizon: Ints | int) -> Example:
    """Append an XLNet query for each slot in `at` [queries]. Each sees what is revealed up to `horizon`."""
    count = len(at)
    return Example.of(
        np.concatenate([content.tokens, np.full(count, QUERY)]),
        {TERM: Targets.of(len(content) + np.arange(count), content.tokens[at])},
        reveal=np.concatenate([content.reveal, np.full(count, NEVER)]),
        horizon=np.concatenate([content.horizon, np.full(count, horizon)]),
        positions=np.concatenate([content.positions, content.positions[at]]),
        types=np.concatenate([content.types, content.types[at]]),
    )

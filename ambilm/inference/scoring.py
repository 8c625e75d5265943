"""How likely some tokens are: by each of the kinds in `methods.Kind`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ambilm.document import SPECIAL_SLOTS
from ambilm.errors import AmbilmError, UserError
from ambilm.example import Example, Ints, pack
from ambilm.inference.batching import batches, map_across_ranks, rng_for
from ambilm.inference.examples import TERM, ExampleBuilder, first_target
from ambilm.inference.exposure import Exposure
from ambilm.inference.methods import Kind, tells_length
from ambilm.io.progress import Progress

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel


@dataclass(frozen=True)
class Passage:
    """One input to the model. The tokens from index `first` on are scored, and the others are context."""

    tokens: Ints
    first: int
    ahead: int = 0
    """For a pseudo-likelihood: how many tokens at the end are context too."""
    is_answer: bool = False
    """Whether the scored tokens are to be predicted as one, and are not just a stretch of a text."""

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first - self.ahead


@dataclass(frozen=True)
class Score:
    loss: float
    """The negative log-likelihood in nats, summed over the scored tokens."""
    greedy: bool | None
    """If asked for: whether every one of them was the model's first choice."""


def windows(
    tokens: Ints, first: int, window: int, stride: int, ahead: int = 0, is_answer: bool = False
) -> list[Passage]:
    """Sliding windows that score each token from index `first` on exactly once.

    Each is filled up with context, of which at most `ahead` tokens lie to the right of the scored ones.
    """
    passages = []
    while first < len(tokens):
        stop = min(max(window, first + stride + ahead), len(tokens))
        start = max(stop - window, 0)
        own_ahead = ahead if stop < len(tokens) else 0
        passages.append(Passage(tokens[start:stop], first - start, own_ahead, is_answer))
        first += passages[-1].scored
    return passages


def choose_window(model: "LanguageModel", wanted: int | None, overhead: int) -> int:
    """The tokens of text in one input: `wanted`, or as in training, which is alike for every objective."""
    longest = model.spec.max_positions - overhead
    if wanted and wanted > longest:
        raise UserError(f"--window is {wanted}, but this model reads at most {longest} tokens of text.")
    return wanted or max(model.seq_len - SPECIAL_SLOTS, 1)


@dataclass(frozen=True)
class Scorer:
    """Scores passages by one `kind` of likelihood. `samples` and `seed` are for the diffusion bound.

    Every likelihood is taken here, so this is where `exposure` learns what the model was shown.
    """

    model: "LanguageModel"
    builder: ExampleBuilder
    kind: Kind
    batch_tokens: int
    r_bidir: float | None = None
    samples: int = 1
    seed: int = 0
    sentence_kind: Kind | None = None
    """The kind for the passages that are not answers, if that is another."""
    shared_masks: bool = False
    """Whether the bound draws the same masks for all passages of a length, so that rivals have equal luck."""
    exposure: Exposure = field(default_factory=Exposure)

    def score(
        self, passages: Sequence[Passage], title: str, *, greedy: bool = False, same_lengths: bool = False
    ) -> list[Score]:
        """Every rank calls this with the same passages, scores its share, and gets all the scores.

        `same_lengths` says that each passage is held only against others with as many scored tokens.
        """
        for passage in passages:
            self.exposure.kinds.add(self._kind_of(passage))
            if not same_lengths and tells_length(self.builder.abilities, self._kind_of(passage)):
                self.exposure.told.add("length")
            if "rest_of_answer" not in self.exposure.told and self._shows_rest(passage):
                self.exposure.told.add("rest_of_answer")
        if not greedy or all(self._kind_of(each) in ("exact", "given_length") for each in passages):
            return self._score_on_all_ranks(passages, title, greedy)

        # A token is the model's own choice only if it saw none of those that follow, whatever the kind.
        in_order = replace(self, kind="given_length", sentence_kind=None)
        losses = self._score_on_all_ranks(passages, title, greedy=False)
        choices = in_order._score_on_all_ranks(passages, title, greedy=True)
        return [Score(own.loss, choice.greedy) for own, choice in zip(losses, choices, strict=True)]

    def examples(self, passage: Passage) -> Iterator[Example]:
        """The examples whose weighted token losses add up to the passage's loss."""
        tokens, first, n, kind = passage.tokens, passage.first, passage.scored, self._kind_of(passage)
        if kind == "exact":
            yield from self.builder.left_to_right(tokens, first, self.r_bidir)
        elif kind == "pseudo":
            yield from (self.builder.hide(tokens, np.array([place])) for place in range(first, first + n))
        elif kind == "within_word":
            starts = np.append(np.flatnonzero(self.model.tokenizer.word_starts(tokens)), len(tokens))
            for place in range(first, first + n):
                next_word = starts[starts.searchsorted(place, "right")]
                yield self.builder.hide_first(tokens, np.arange(place, next_word))
        elif kind == "given_length":
            # The order is fixed, so the chain rule gives a distribution over the texts of this length.
            hide = self.builder.denoise if self.builder.abilities.diffusion else self.builder.hide
            for place in range(first, first + n):
                yield first_target(hide(tokens, np.arange(place, first + n)))
        else:
            # The bound is n times a masked token's mean loss, where the count of masks is uniform on 1..n.
            # The counts are drawn by stratified sampling, which is unbiased and less noisy.
            rng = rng_for(np.array([n]) if self.shared_masks else tokens, self.seed)
            for draw in range(self.samples):
                count = (draw * n + int(rng.integers(n))) // self.samples + 1
                example = self.builder.denoise(tokens, first + np.sort(rng.permutation(n)[:count]))
                weight = np.full(count, n / count / self.samples, np.float32)
                yield replace(example, targets={TERM: replace(example.targets[TERM], weight=weight)})

    def _kind_of(self, passage: Passage) -> Kind:
        return self.kind if passage.is_answer else self.sentence_kind or self.kind

    def _shows_rest(self, passage: Passage) -> bool:
        """Tell whether a token is predicted in view of later ones of its answer, or in a text of its word."""
        kind = self._kind_of(passage)
        if kind == "pseudo":
            return passage.scored > 1
        if kind == "within_word" and passage.is_answer:
            return bool(self.model.tokenizer.word_starts(passage.tokens)[passage.first + 1 :].any())
        return False

    def _score_on_all_ranks(self, passages: Sequence[Passage], title: str, greedy: bool) -> list[Score]:
        scores = map_across_ranks(self.model.world, passages, lambda mine: self._score(mine, title, greedy))
        if not all(math.isfinite(score.loss) for score in scores):
            raise AmbilmError("The model's scores are not finite. Its weights may have diverged.")
        return scores

    def _score(self, passages: Sequence[Passage], title: str, greedy: bool) -> list[Score]:
        import torch

        transformer = self.model.transformer
        totals, misses, shown = np.zeros(len(passages)), np.zeros(len(passages)), 0.0
        work = ((owner, each) for owner, passage in enumerate(passages) for each in self.examples(passage))
        count = sum(passage.scored for passage in passages)
        with Progress(title, count, quiet=not self.model.world.is_main) as progress:
            for batch in batches(work, lambda item: len(item[1]), self.batch_tokens):
                packed = pack([example for _, example in batch])
                targets = packed.targets[TERM]
                # [targets]: the passage that each belongs to
                owners = np.concatenate([np.full(len(each.targets[TERM]), owner) for owner, each in batch])
                if greedy:
                    logits = transformer.logits(packed)[TERM]
                    labels = torch.as_tensor(targets.label, device=logits.device)
                    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
                    np.add.at(misses, owners, (logits.argmax(1) != labels).cpu().numpy())
                else:
                    losses = transformer.losses(packed)[TERM]
                np.add.at(totals, owners, losses.double().cpu().numpy() * targets.weight)
                before, shown = shown, shown + float(targets.weight.sum())
                progress.advance(round(shown) - round(before))
        pairs = zip(totals.tolist(), misses.tolist(), strict=True)
        return [Score(total, not missed if greedy else None) for total, missed in pairs]

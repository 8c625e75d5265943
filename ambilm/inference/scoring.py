"""How likely some tokens are: by each of the kinds in `methods.Kind`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ambilm.document import SPECIAL_SLOTS
from ambilm.errors import AmbilmError, UserError
from ambilm.example import Example, Ints, pack
from ambilm.inference.batching import batches, map_across_ranks, rng_for
from ambilm.inference.examples import TERM, ExampleBuilder, first_target
from ambilm.inference.methods import Kind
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

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first - self.ahead


@dataclass(frozen=True)
class Score:
    loss: float
    """The negative log-likelihood in nats, summed over the scored tokens."""
    greedy: bool | None
    """If asked for: whether every one of them was the model's first choice."""


def windows(tokens: Ints, first: int, window: int, stride: int, ahead: int = 0) -> list[Passage]:
    """Sliding windows that score each token from index `first` on exactly once.

    Each is filled up with context, of which at most `ahead` tokens lie to the right of the scored ones.
    """
    passages = []
    while first < len(tokens):
        stop = min(max(window, first + stride + ahead), len(tokens))
        start = max(stop - window, 0)
        passages.append(Passage(tokens[start:stop], first - start, ahead if stop < len(tokens) else 0))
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
    """Scores passages by one `kind` of likelihood. `samples` and `seed` are for the diffusion bound."""

    model: "LanguageModel"
    builder: ExampleBuilder
    kind: Kind
    batch_tokens: int
    r_bidir: float | None = None
    samples: int = 1
    seed: int = 0

    def score(self, passages: Sequence[Passage], title: str, *, greedy: bool = False) -> list[Score]:
        """Every rank calls this with the same passages, scores its share, and gets all the scores."""
        scores = map_across_ranks(self.model.world, passages, lambda mine: self._score(mine, title, greedy))
        if not all(math.isfinite(score.loss) for score in scores):
            raise AmbilmError("The model's scores are not finite. Its weights may have diverged.")
        return scores

    def examples(self, passage: Passage) -> Iterator[Example]:
        """The examples whose weighted token losses add up to the passage's loss."""
        tokens, first, n = passage.tokens, passage.first, passage.scored
        if self.kind == "exact":
            yield from self.builder.left_to_right(tokens, first, self.r_bidir)
        elif self.kind == "pseudo":
            yield from (self.builder.hide(tokens, np.array([place])) for place in range(first, first + n))
        elif self.kind == "within_word":
            starts = np.append(np.flatnonzero(self.model.tokenizer.word_starts(tokens)), len(tokens))
            for place in range(first, first + n):
                next_word = starts[starts.searchsorted(place, "right")]
                yield self.builder.hide_first(tokens, np.arange(place, next_word))
        elif self.kind == "given_length":
            # The order is fixed, so the chain rule gives a distribution over the texts of this length.
            for place in range(first, first + n):
                yield first_target(self.builder.denoise(tokens, np.arange(place, first + n)))
        else:
            # The bound is n times a masked token's mean loss, where the count of masks is uniform on 1..n.
            # The counts are drawn by stratified sampling, which is unbiased and less noisy.
            rng = rng_for(tokens, self.seed)
            for draw in range(self.samples):
                count = (draw * n + int(rng.integers(n))) // self.samples + 1
                example = self.builder.denoise(tokens, first + np.sort(rng.permutation(n)[:count]))
                weight = np.full(count, n / count / self.samples, np.float32)
                yield replace(example, targets={TERM: replace(example.targets[TERM], weight=weight)})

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

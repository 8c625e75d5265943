"""The one scorer: how likely some tokens are, by whichever method the model has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ambilm.document import SPECIAL_SLOTS
from ambilm.errors import AmbilmError, UserError
from ambilm.example import Example, Ints, pack
from ambilm.inference.batching import batches, generator_for, map_across_ranks
from ambilm.inference.examples import TERM, ExampleBuilder
from ambilm.inference.methods import Kind
from ambilm.inference.model import LanguageModel
from ambilm.io.progress import Progress


@dataclass(frozen=True)
class Passage:
    """Tokens that are read together. Those from `first` on are scored, and the others are given."""

    tokens: Ints
    first: int
    ahead: int = 0
    """For a pseudo-likelihood: so many at the end are given too."""

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first - self.ahead


@dataclass(frozen=True)
class Score:
    loss: float
    """In nats, summed over the scored tokens."""
    greedy: bool | None
    """If asked for: whether every one of them was the model's first choice."""


def windows(tokens: Ints, first: int, window: int, stride: int, ahead: int = 0) -> list[Passage]:
    """Passages that score each token from `first` on once, amid as much context as a window holds.

    Up to `ahead` tokens of that come after them.
    """
    passages = []
    while first < len(tokens):
        stop = min(max(window, first + stride + ahead), len(tokens))
        start = max(stop - window, 0)
        passages.append(Passage(tokens[start:stop], first - start, ahead if stop < len(tokens) else 0))
        first += passages[-1].scored
    return passages


def choose_window(model: LanguageModel, wanted: int | None, overhead: int) -> int:
    """Unless told otherwise, that of training, which is the same for every objective."""
    longest = model.spec.max_positions - overhead
    if wanted and wanted > longest:
        raise UserError(f"--window is {wanted}, but this model reads at most {longest} tokens of text.")
    return wanted or max(model.seq_len - SPECIAL_SLOTS, 1)


@dataclass(frozen=True)
class Scorer:
    model: LanguageModel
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
        """The weighted sum of their losses is the passage's."""
        tokens, first, n = passage.tokens, passage.first, passage.scored
        if self.kind == "exact":
            yield from self.builder.left_to_right(tokens, first, self.r_bidir)
        elif self.kind == "pseudo":
            yield from (self.builder.hide(tokens, np.array([place])) for place in range(first, first + n))
        else:
            # The bound is n times a masked token's mean loss, where the count of masks is uniform on 1..n.
            # Each draw takes its count from its own slice of that range, which is unbiased and less noisy.
            rng = generator_for(tokens, self.seed)
            for draw in range(self.samples):
                count = (draw * n + int(rng.integers(n))) // self.samples + 1
                example = self.builder.denoise(tokens, first + np.sort(rng.permutation(n)[:count]))
                weight = np.full(count, n / count / self.samples, np.float32)
                yield replace(example, targets={TERM: replace(example.targets[TERM], weight=weight)})

    def _score(self, passages: Sequence[Passage], title: str, greedy: bool) -> list[Score]:
        transformer = self.model.transformer
        totals, misses, shown = np.zeros(len(passages)), np.zeros(len(passages)), 0.0
        work = ((owner, each) for owner, passage in enumerate(passages) for each in self.examples(passage))
        count = sum(passage.scored for passage in passages)
        with Progress(title, count, quiet=not self.model.world.is_main) as progress:
            for batch in batches(work, lambda item: len(item[1]), self.batch_tokens):
                packed = pack([example for _, example in batch])
                targets = packed.targets[TERM]
                owners = np.concatenate([np.full(len(each.targets[TERM]), owner) for owner, each in batch])
                if greedy:
                    logits = transformer.logits(packed)[TERM]
                    labels = torch.as_tensor(targets.label, device=logits.device)
                    losses = cross_entropy(logits, labels, reduction="none")
                    np.add.at(misses, owners, (logits.argmax(1) != labels).cpu().numpy())
                else:
                    losses = transformer.losses(packed)[TERM]
                np.add.at(totals, owners, losses.double().cpu().numpy() * targets.weight)
                before, shown = shown, shown + float(targets.weight.sum())
                progress.advance(round(shown) - round(before))
        return [
            Score(total, not missed if greedy else None)
            for total, missed in zip(totals.tolist(), misses.tolist(), strict=True)
        ]

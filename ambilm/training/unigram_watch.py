"""Noticing that a run predicts no better than the tokens' frequencies, and stays there.

A masked model can sit on that plateau for most of a run, with a loss that looks like any other.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ambilm.example import Example, Ints, head_of
from ambilm.models.config import ModelSpec
from ambilm.models.heads.base import make_head
from ambilm.pipelines.corpus.mix import CorpusMix

_NEAR = (0.97, 1.05)  # as shares of the unigram loss. Above, a run is still on its way down
_STRETCH = 25  # steps whose losses are averaged before they are judged
_ROWS = 32  # of each step, for the labels
_PATIENCE = (50, 500)  # steps: a fifth of the run, within these bounds

_STUCK = (
    "warning: for {steps} steps, the loss{of} has stayed at {loss:.2f}, where the tokens' frequencies alone "
    "give {baseline:.2f}. The model is not using the context yet. Try optimizer.name=muon, a lower "
    "optimizer.lr or a longer optimizer.warmup, model.positions=rotary, or in a narrow model a larger "
    "model.init_std. A study's `tune` can search these."
)


class UnigramLoss:
    """The cross entropy that the training split's token frequencies have on given labels."""

    def __init__(self, data: CorpusMix) -> None:
        weights = [weight for _, weight in data.weighted]
        shares = np.average([corpus.unigram() for corpus in data.corpora], axis=0, weights=weights)
        seen_once = 1 / sum(corpus.tokens("train") for corpus in data.corpora)
        self._shares, self._special = np.maximum(shares, seen_once), data.vocabulary.special

    def __call__(self, labels: Ints) -> float:
        # A corpus holds no special tokens, and none of an objective's own, so their share is the labels'.
        ends = np.isin(labels, self._special) | (labels >= len(self._shares))
        shares = self._shares[np.where(ends, 0, labels)] * (1 - ends.mean())
        return float(-np.log(np.where(ends, ends.mean(), shares)).mean())


class UnigramWatch:
    """Follows each loss term that predicts tokens."""

    def __init__(self, data: CorpusMix, spec: ModelSpec, steps: int) -> None:
        self._baseline, self._patience = UnigramLoss(data), np.clip(steps // 5, *_PATIENCE)
        self._heads = {name for name, head in spec.heads.items() if make_head(head).predicts_tokens}
        self._stretches: dict[str, list[tuple[float, Ints]]] = {}  # each step's loss and labels, by term
        self._near: dict[str, int] = {}  # by term: for how many steps it has been near the baseline

    def stuck_for(self, terms: Iterable[str]) -> int:
        """The most steps for which one of `terms` has been stuck. 0 if none is."""
        steps = max((self._near.get(term, 0) for term in terms), default=0)
        return steps if steps >= self._patience else 0

    def observe(self, rows: Sequence[Example], losses: Mapping[str, float]) -> list[str]:
        """Take note of a step. Returns what there is to tell the user."""
        messages = []
        for term, loss in losses.items():
            labels = [row.targets[term].label for row in rows[:_ROWS] if term in row.targets]
            if head_of(term) in self._heads and any(map(len, labels)):
                self._stretches.setdefault(term, []).append((loss, np.concatenate(labels)))
                if len(self._stretches[term]) == _STRETCH:
                    messages += self._judge(term, self._stretches.pop(term))
        return messages

    def _judge(self, term: str, stretch: Sequence[tuple[float, Ints]]) -> list[str]:
        loss = float(np.mean([loss for loss, _ in stretch]))
        baseline = self._baseline(np.concatenate([labels for _, labels in stretch]))
        before, of = self._near.get(term, 0), "" if term == "token" else f" of {term}"
        now = self._near[term] = before + _STRETCH if _NEAR[0] < loss / baseline < _NEAR[1] else 0
        if before < self._patience <= now:
            return [_STUCK.format(steps=now, of=of, loss=loss, baseline=baseline)]
        if before >= self._patience and not now and loss < baseline:
            return [f"The loss{of} has left the unigram loss."]
        return []

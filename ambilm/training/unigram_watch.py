"""Noticing that a run predicts no better than the tokens' frequencies, and stays there.

A masked model can sit on that plateau for most of a run, with a loss that looks like any other.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ambilm.example import Example, Ints, head_of
from ambilm.models.config import ModelSpec
from ambilm.models.heads.base import make_head
from ambilm.pipelines.corpus.mix import CorpusMix

_NEAR = (0.97, 1.05)  # as shares of the unigram loss. Above, a run is still on its way down
_STRETCH = 25  # steps whose losses are averaged before they are judged
_ROWS = 32  # of each step, for the labels
_PATIENCE = (50, 500)  # steps: a fifth of the run, within these bounds
JUDGED_STEPS = 50
"""A run's end is judged by this many steps. A shorter run is not judged."""

_STUCK = (
    "warning: for {steps} steps, the loss{of} has stayed at {loss:.2f}, where the tokens' frequencies alone "
    "give {baseline:.2f}. The model is not using the context yet. Try optimizer.name=muon, a lower "
    "optimizer.lr or a longer optimizer.warmup, or the `tiny` preset's layer: the preset `modern`, with "
    "model.bias=all and a small model.rotary_base. A study's `tune` can search these."
)


class Predicted(NamedTuple):
    """What a loss term was asked to predict."""

    labels: Ints
    inputs: Ints
    """The token at the slot that each label is read from."""

    @classmethod
    def of(cls, rows: Iterable[Example], term: str) -> Self:
        labels: list[Ints] = [np.zeros(0, np.int64)]
        inputs: list[Ints] = [np.zeros(0, np.int64)]
        for row in rows:
            if term in row.targets:
                labels.append(row.targets[term].label.astype(np.int64))
                inputs.append(row.tokens[row.targets[term].at[:, 0]])
        return cls(np.concatenate(labels), np.concatenate(inputs))


class UnigramLoss:
    """The cross entropy that the training split's token frequencies have on given labels."""

    def __init__(self, data: CorpusMix) -> None:
        weights = [weight for _, weight in data.weighted]
        shares = np.average([corpus.unigram() for corpus in data.corpora], axis=0, weights=weights)
        seen_once = 1 / sum(corpus.tokens("train") for corpus in data.corpora)
        self._shares, self._special = np.maximum(shares, seen_once), data.vocabulary.special

    def __call__(self, labels: Ints) -> float:
        return float(-np.log(self._probabilities(labels)).mean())

    def with_copying(self, predicted: Predicted) -> float:
        """The loss of a model that also bets on the token at a target's own slot, as often as that is right.

        BERT leaves some targets unmasked, so it can get below the frequencies without reading any context.
        """
        probabilities = self._probabilities(predicted.labels)
        is_shown = ~self._is_special(predicted.inputs)
        is_copy = (predicted.inputs == predicted.labels)[is_shown]
        if is_copy.any():
            bet = is_copy.mean()
            probabilities[is_shown] = bet * is_copy + (1 - bet) * probabilities[is_shown]
        return float(-np.log(probabilities).mean())

    def _probabilities(self, labels: Ints) -> NDArray[np.float64]:
        # A corpus holds no special tokens, and none of an objective's own, so their share is the labels'.
        ends = self._is_special(labels)
        shares = self._shares[np.where(ends, 0, labels)] * (1 - ends.mean())
        return np.asarray(np.where(ends, ends.mean(), shares), np.float64)

    def _is_special(self, tokens: Ints) -> NDArray[np.bool_]:
        is_unknown = (tokens < 0) | (tokens >= len(self._shares))
        return np.asarray(np.isin(tokens, self._special) | is_unknown)


class _Step(NamedTuple):
    loss: float
    predicted: Predicted


class _Standing(NamedTuple):
    """A term's mean loss over some steps, beside what needs no context."""

    loss: float
    unigram: float
    with_copying: float

    @property
    def uses_context(self) -> bool:
        return self.loss <= _NEAR[0] * min(self.unigram, self.with_copying)

    @property
    def is_on_plateau(self) -> bool:
        return not self.uses_context and self.loss < _NEAR[1] * self.unigram


class UnigramWatch:
    """Follows each loss term that predicts tokens."""

    def __init__(self, data: CorpusMix, spec: ModelSpec, steps: int) -> None:
        self._baseline, self._patience = UnigramLoss(data), np.clip(steps // 5, *_PATIENCE)
        self._heads = {name for name, head in spec.heads.items() if make_head(head).predicts_tokens}
        self._stretches: dict[str, list[_Step]] = {}  # by term, as are the next two: the steps not yet judged
        self._near: dict[str, int] = {}  # for how many steps it has been near the baseline
        self._last: dict[str, deque[_Step]] = {}  # the newest steps

    def stuck_for(self, terms: Iterable[str]) -> int:
        """The most steps for which one of `terms` has been stuck. 0 if none is."""
        steps = max((self._near.get(term, 0) for term in terms), default=0)
        return steps if steps >= self._patience else 0

    def stuck_at_end(self, terms: Collection[str]) -> int:
        """As `stuck_for`, at a run's last step, where a loss above the baseline is no longer on its way down.

        The last steps alone can decide it, so that a run which was resumed shortly before is judged too.
        """
        steps = self.stuck_for(terms)
        for term in terms:
            last = self._last.get(term)
            if last and not self._standing(last).uses_context:
                steps = max(steps, len(last))
        return steps

    def observe(self, rows: Sequence[Example], losses: Mapping[str, float]) -> list[str]:
        """Take note of a step. Returns what there is to tell the user."""
        messages = []
        for term, loss in losses.items():
            if head_of(term) not in self._heads:
                continue
            step = _Step(loss, Predicted.of(rows[:_ROWS], term))
            if len(step.predicted.labels):
                self._last.setdefault(term, deque(maxlen=JUDGED_STEPS)).append(step)
                self._stretches.setdefault(term, []).append(step)
                if len(self._stretches[term]) == _STRETCH:
                    messages += self._judge(term, self._stretches.pop(term))
        return messages

    def _standing(self, steps: Collection[_Step]) -> _Standing:
        labels = np.concatenate([step.predicted.labels for step in steps])
        inputs = np.concatenate([step.predicted.inputs for step in steps])
        loss = float(np.mean([step.loss for step in steps]))
        return _Standing(loss, self._baseline(labels), self._baseline.with_copying(Predicted(labels, inputs)))

    def _judge(self, term: str, stretch: Sequence[_Step]) -> list[str]:
        standing = self._standing(stretch)
        before, of = self._near.get(term, 0), "" if term == "token" else f" of {term}"
        now = self._near[term] = before + _STRETCH if standing.is_on_plateau else 0
        if before < self._patience <= now:
            return [_STUCK.format(steps=now, of=of, loss=standing.loss, baseline=standing.unigram)]
        if before >= self._patience and standing.uses_context:
            return [f"The loss{of} has left the unigram loss."]
        return []

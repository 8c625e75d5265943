"""How likely a continuation is after a context, both given as text."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ambilm.inference.batching import require_same_prompts
from ambilm.inference.scoring import Passage, Score, Scorer, choose_window, windows

if TYPE_CHECKING:
    from ambilm.pipelines.tokenizer import Tokenizer


def encode_pair(tokenizer: "Tokenizer", context: str, continuation: str, markers: bool = False) -> Passage:
    """Encode both as one text. A token that spans the join is scored, as is a space that ends `context`."""
    whole = tokenizer.encode(context + continuation, markers)
    given = tokenizer.encode(context.rstrip(), markers)[: len(whole)]
    first = int(np.append(whole[: len(given)] != given, True).argmax())
    return Passage(whole, first if continuation else len(whole))


@dataclass(frozen=True)
class _Option:
    context: str
    continuation: str
    is_answer: bool
    """False for a text that is scored with nothing before it, as each sentence of a minimal pair is."""


class PromptScorer:
    """Tokenizes (context, continuation) pairs and cuts them to the model's length, as lm-eval does.

    The window of ambilm's own models depends on their training length alone, so all objectives are cut alike.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = replace(scorer, shared_masks=True)
        self.model, self.r_bidir, self.exposure = scorer.model, scorer.r_bidir, scorer.exposure
        overhead = scorer.builder.overhead(scorer.kind)
        full_length = self.model.spec.max_positions - overhead
        self.window = choose_window(self.model, full_length if self.model.foreign else None, overhead)
        self.exposure.window = self.window

    def score(
        self,
        pairs: Sequence[tuple[str, str]],
        *,
        questions: Sequence[Hashable] | None = None,
        greedy: bool = False,
    ) -> list[Score]:
        """Score each pair. A context that is too long loses its start, and `exposure` counts its question.

        `questions` names the question that each pair is an option of. Unset, each is a question by itself.
        """
        require_same_prompts(self.model.world, pairs)
        owners = range(len(pairs)) if questions is None else questions
        with_context = {owner for owner, (context, _) in zip(owners, pairs, strict=True) if context.strip()}
        options = [_Option(*pair, owner in with_context) for owner, pair in zip(owners, pairs, strict=True)]

        # Equal options are scored once, so that they tie.
        encoded = {option: self._encode(option) for option in dict.fromkeys(options)}
        lengths: dict[Hashable, list[int]] = {}
        cut = set()
        for owner, option in zip(owners, options, strict=True):
            lengths.setdefault(owner, []).append(encoded[option].scored)
            if option.is_answer and len(encoded[option].tokens) > self.window:
                cut.add(owner)
        self.exposure.truncated += len(cut)

        # An answer's length is no news if the model only chooses among options that all have that length.
        same_lengths = all(len(each) > 1 and len(set(each)) == 1 for each in lengths.values())
        passages = {option: self._windows(whole) for option, whole in encoded.items()}
        every_passage = list(itertools.chain.from_iterable(passages.values()))
        scores = iter(self._scorer.score(every_passage, "prompts", greedy=greedy, same_lengths=same_lengths))
        found = {}
        for option, parts in passages.items():
            own = [next(scores) for _ in parts]
            is_greedy = all(each.greedy for each in own) if greedy else None
            found[option] = Score(sum(each.loss for each in own), is_greedy)
        return [found[option] for option in options]

    def _encode(self, option: _Option) -> Passage:
        markers = self.model.spec.imported is not None
        passage = encode_pair(self.model.tokenizer, option.context, option.continuation, markers)
        given, scored = np.split(passage.tokens, [passage.first])
        if self._scorer.kind == "exact":
            given = self.model.builder.nonempty_context(given)
        return Passage(np.concatenate([given, scored]), len(given), is_answer=option.is_answer)

    def _windows(self, whole: Passage) -> list[Passage]:
        stride = max(self.window - 1, 1)  # lm-eval's, for a continuation that is longer than a window
        return windows(whole.tokens, whole.first, self.window, stride, is_answer=whole.is_answer)

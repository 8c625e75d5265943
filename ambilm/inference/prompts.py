"""How likely a continuation is after a context, both given as text."""

import itertools
from collections.abc import Sequence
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


class PromptScorer:
    """Tokenizes (context, continuation) pairs and cuts them to the model's length, as lm-eval does."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self.model, self.r_bidir = scorer, scorer.model, scorer.r_bidir
        overhead = scorer.builder.overhead(scorer.kind)
        full_length = self.model.spec.max_positions - overhead
        self.window = choose_window(self.model, full_length if self.model.foreign else None, overhead)

    def score(self, pairs: Sequence[tuple[str, str]], *, greedy: bool = False) -> list[Score]:
        """A context that is too long loses its start. Equal pairs are scored once, so that they tie."""
        require_same_prompts(self.model.world, pairs)
        passages = {pair: self._passages(*pair) for pair in dict.fromkeys(pairs)}
        scores = iter(self._scorer.score([*itertools.chain(*passages.values())], "prompts", greedy=greedy))
        found = {}
        for pair, parts in passages.items():
            mine = [next(scores) for _ in parts]
            found[pair] = Score(sum(s.loss for s in mine), all(s.greedy for s in mine) if greedy else None)
        return [found[pair] for pair in pairs]

    def _passages(self, context: str, continuation: str) -> list[Passage]:
        passage = encode_pair(
            self.model.tokenizer, context, continuation, self.model.spec.imported is not None
        )
        given, scored = np.split(passage.tokens, [passage.first])
        if self._scorer.kind == "exact":
            given = self.model.builder.nonempty_context(given)
        stride = max(self.window - 1, 1)  # lm-eval's, for a continuation that is longer than a window
        return windows(np.concatenate([given, scored]), len(given), self.window, stride)

"""How likely a continuation is after a prompt, both given as text."""

import itertools
from collections.abc import Sequence

import numpy as np

from ambilm.evaluation.config import ZeroshotConfig
from ambilm.inference.methods import resolve_kind
from ambilm.inference.model import LanguageModel
from ambilm.inference.scoring import Passage, Score, Scorer, choose_window, windows
from ambilm.pipelines.tokenizer import Tokenizer

Pair = tuple[str, str]


def encode_pair(tokenizer: Tokenizer, context: str, continuation: str) -> Passage:
    """The two are encoded as one text. A token that spans the join is scored, as is the space before it."""
    whole = tokenizer.encode(context + continuation)
    given = tokenizer.encode(context.rstrip())[: len(whole)]
    first = int(np.append(whole[: len(given)] != given, True).argmax())
    return Passage(whole, first if continuation else len(whole))


class PromptScorer:
    def __init__(self, model: LanguageModel, config: ZeroshotConfig, r_bidir: float | None = None) -> None:
        kind = resolve_kind(model.abilities, config.kind)
        self.model, self.r_bidir = model, r_bidir
        self._scorer = Scorer(
            model, model.builder, kind, config.batch_tokens, r_bidir, config.samples, config.seed
        )
        overhead = model.builder.overhead(kind)
        self.window = choose_window(
            model, model.spec.max_positions - overhead if model.foreign else None, overhead
        )

    def score(self, pairs: Sequence[Pair], *, greedy: bool = False) -> list[Score]:
        """A prompt that is too long loses its start. Equal pairs are scored once, so that they tie."""
        passages = {pair: self._passages(*pair) for pair in dict.fromkeys(pairs)}
        scores = iter(self._scorer.score([*itertools.chain(*passages.values())], "zeroshot", greedy=greedy))
        found = {}
        for pair, parts in passages.items():
            mine = [next(scores) for _ in parts]
            found[pair] = Score(sum(s.loss for s in mine), all(s.greedy for s in mine) if greedy else None)
        return [found[pair] for pair in pairs]

    def _passages(self, context: str, continuation: str) -> list[Passage]:
        passage = encode_pair(self.model.tokenizer, context, continuation)
        given, scored = np.split(passage.tokens, [passage.first])
        if self._scorer.kind == "exact":
            given = self.model.builder.anchored(given)
        stride = max(self.window - 1, 1)  # lm-eval's, for a continuation that is longer than a window
        return windows(np.concatenate([given, scored]), len(given), self.window, stride)

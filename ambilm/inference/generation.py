"""Choosing tokens: one after another with a key-value cache, or by unmasking them a few at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ambilm.document import Vocabulary
from ambilm.errors import UserError
from ambilm.example import NEVER, QUERY, Example, Ints, Targets, pack
from ambilm.inference.batching import rng_for
from ambilm.inference.config import GenerationConfig
from ambilm.inference.examples import TERM
from ambilm.inference.methods import NextTokenMethod
from ambilm.models.attention.kv_cache import KVCache
from ambilm.models.transformer import Transformer

_DISCARDED = -1  # a document id that no continuation has


@dataclass(frozen=True)
class _Beam:
    """One unfinished continuation."""

    prompt: int
    """The index of the prompt that it continues."""
    pending: Example
    """Its tokens that the key-value cache does not hold yet: first the prompt, then the latest token."""
    parent: int = 0
    """The index of the beam that it grew from, which is the document id of its tokens in the cache."""
    tokens: tuple[int, ...] = ()
    log_probability: float = 0.0


@dataclass(frozen=True)
class TextGenerator:
    """New tokens get the segment type `segment`. The only special tokens that can be chosen are the `stops`,
    which end a text and are left out of it."""

    transformer: Transformer
    vocabulary: Vocabulary
    config: GenerationConfig
    segment: int = 0
    stops: frozenset[int] = frozenset()

    def extend(self, prompts: Sequence[Example], method: NextTokenMethod) -> list[Ints]:
        """Continue the prompts as one batch. Greedy choice and sampling are a beam search of width one."""
        width = self.config.beams
        limits = [self._room(prompt, method == "next_token") for prompt in prompts]
        rngs = [rng_for(prompt.tokens, self.config.seed) for prompt in prompts]
        finished: list[list[tuple[float, tuple[int, ...]]]] = [[] for _ in prompts]
        beams, cache = [_Beam(index, prompt) for index, prompt in enumerate(prompts)], KVCache()
        while beams:
            scores = self._predict(beams, cache, method).double().cpu()
            scores += torch.tensor([beam.log_probability for beam in beams], dtype=torch.float64)[:, None]
            survivors: list[_Beam] = []
            for prompt in dict.fromkeys(beam.prompt for beam in beams):
                mine = [index for index, beam in enumerate(beams) if beam.prompt == prompt]
                going: list[_Beam] = []
                for rank, (row, token) in enumerate(self._candidates(scores[mine], rngs[prompt])):
                    beam, score = beams[mine[row]], float(scores[mine[row], token])
                    tokens = (*beam.tokens, token)
                    if token in self.stops or len(tokens) == limits[prompt]:
                        if rank < width:  # Finished texts compete by their mean, or the shortest would win.
                            written = beam.tokens if token in self.stops else tokens
                            finished[prompt].append((score / len(tokens), written))
                    elif len(going) < width:
                        pending = self._after(beam.pending, token)
                        going.append(_Beam(prompt, pending, mine[row], tokens, score))
                if len(finished[prompt]) < width:
                    survivors += going
            # Reorder the cache, so that beam i is document i again.
            if survivors and [beam.parent for beam in survivors] != list(range(len(beams))):
                kept = [np.flatnonzero(cache.document == beam.parent) for beam in survivors]
                cache = cache.select(np.concatenate(kept), np.repeat(range(len(kept)), [*map(len, kept)]))
            beams = survivors
        return [np.array(max(texts)[1], np.int64) for texts in finished]

    def diffuse(self, prompt: Example) -> Ints:
        """Append masks to a prompt, and fill them in under bidirectional attention."""
        n, added = len(prompt), np.arange(self._room(prompt, False))
        whole = Example.of(
            np.concatenate([prompt.tokens, np.full(len(added), self.vocabulary.mask)]),
            reveal=0,
            positions=np.concatenate([prompt.positions, prompt.positions.max() + 1 + added]),
            types=np.concatenate([prompt.types, np.full(len(added), self.segment)]),
        )

        def ask(tokens: Ints, hidden: Ints) -> Example:
            shown = tokens.copy()
            shown[hidden] = self.vocabulary.mask
            return replace(whole, tokens=shown, targets={TERM: Targets.of(hidden, tokens[hidden])})

        tokens = self.unmask(whole.tokens, n + added, ask)[n:]
        return tokens[: np.append(np.isin(tokens, list(self.stops)), True).argmax()]

    def unmask(self, tokens: Ints, hidden: Ints, ask: Callable[[Ints, Ints], Example]) -> Ints:
        """Fill the indices `hidden` of `tokens`, an equal share in each forward pass.

        `ask(tokens, hidden)` makes the example for a pass. Greedy choice fills the most confident positions
        first. Sampling fills them in random order, which is the process that the diffusion bound describes.
        """
        rng, tokens = rng_for(tokens, self.config.seed), tokens.copy()
        tokens[hidden] = 0  # these become labels, which must be valid ids but are never read
        for left in range(min(self.config.steps or len(hidden), len(hidden)), 0, -1):
            scores = self._allowed(self.transformer.logits(ask(tokens, hidden))[TERM]).double().cpu()
            order = rng.random(len(hidden)) if self.config.temperature else -scores.amax(1).numpy()
            now = order.argsort(kind="stable")[: len(hidden) // left]
            tokens[hidden[now]] = [self._candidates(scores[[row]], rng)[0][1] for row in now]
            hidden = np.delete(hidden, now)
        return tokens

    def _predict(self, beams: Sequence[_Beam], cache: KVCache, method: NextTokenMethod) -> Tensor:
        """[beams, vocabulary]: the log-probability of each beam's next token."""
        asked = [beam.pending for beam in beams]
        if method != "next_token":
            asked = [self._with_probe(example, method) for example in asked]
        last = np.cumsum([*map(len, asked)]) - 1
        batch = replace(pack(asked), targets={TERM: Targets.of(last, np.zeros_like(last))})
        logits = self.transformer.logits(batch, cache)[TERM]
        if method != "next_token":  # drop the probe from the cache: the chosen token replaces it
            cache.document[len(cache) - len(batch) + last] = _DISCARDED
        return self._allowed(logits)

    def _after(self, example: Example, token: int) -> Example:
        """An example of the one `token`, placed after `example` and attending to all of it."""
        position, reveal = example.positions.max() + 1, example.horizon.max() + 1
        return Example.of([token], reveal=reveal, positions=position, types=self.segment)

    def _with_probe(self, example: Example, method: NextTokenMethod) -> Example:
        """Append the slot at which the next token is predicted: UniLM's mask, or XLNet's query."""
        probe = self._after(example, QUERY if method == "query" else self.vocabulary.mask)
        if method == "query":
            probe = replace(probe, reveal=np.array([NEVER]))
        joined = pack([example, probe])
        return replace(joined, document=np.zeros_like(joined.document))

    def _allowed(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] log-probabilities, with -inf for special tokens and the vocabulary's padding."""
        scores, size = logits.log_softmax(1), logits.shape[1]
        special = (*self.vocabulary.special, *range(self.vocabulary.size, size))
        scores[:, [token for token in special if token not in self.stops and token < size]] = -torch.inf
        return scores

    def _candidates(self, scores: Tensor, rng: np.random.Generator) -> list[tuple[int, int]]:
        """(beam, token) pairs from `scores` [beams, vocabulary], best first: one sample, or else several
        for each beam, so that enough go on even if every beam's best token ends it."""
        config = self.config
        if not config.temperature:
            best = scores.flatten().topk(min((1 + max(len(self.stops), 1)) * config.beams, scores.numel()))
            return [divmod(place, scores.shape[1]) for place in best.indices[best.values > -np.inf].tolist()]
        ranked, tokens = scores[0].sort(descending=True, stable=True)
        probabilities = ((ranked[: config.top_k] - ranked[0]) / config.temperature).softmax(0).numpy()
        probabilities = probabilities[: probabilities.cumsum().searchsorted(config.top_p) + 1]
        return [(0, int(tokens[rng.choice(len(probabilities), p=probabilities / probabilities.sum())]))]

    def _room(self, prompt: Example, last_is_unread: bool) -> int:
        """How many tokens can be added. In next-token prediction the last one takes no position."""
        most = self.transformer.spec.max_positions
        if (room := most - int(prompt.positions.max()) - 1 + last_is_unread) < 1:
            problem = f"The prompt takes {len(prompt)} of the model's {most} positions"
            raise UserError(f"{problem}, which leaves no room to write. Shorten it.")
        return min(room, self.config.max_tokens)

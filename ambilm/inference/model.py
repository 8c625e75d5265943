"""A loaded model with its tokenizer, and the public ways to generate text with it."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ambilm.distributed.device import claim_device
from ambilm.distributed.launch import launched_ranks
from ambilm.distributed.world import World, join
from ambilm.errors import UserError
from ambilm.example import Example, Ints
from ambilm.inference.batching import batches
from ambilm.inference.config import GenerationConfig
from ambilm.inference.examples import TERM, ExampleBuilder
from ambilm.inference.generation import TextGenerator
from ambilm.inference.methods import (
    NextTokenMethod,
    abilities_of,
    next_token_method,
    refuse_filling,
    refuse_prefix,
)
from ambilm.io.progress import say
from ambilm.io.text import is_unicode
from ambilm.models.config import FastSetting, Precision
from ambilm.models.transformer import Transformer
from ambilm.objectives import Abilities
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.processes.allocator import tune_allocator
from ambilm.runs.stored_model import StoredModel, open_model

# Prompts are packed into one sequence, so the attention mask grows with the square of a batch's tokens.
_TOKENS_PER_BATCH = 2048
_GAP = "<gap>"
_BOOKKEEPING = re.compile(r"_token_id$|^_|^transformers_version$|cache|^output_")  # keys that choose no token


class LanguageModel:
    """An unsharded `transformer` in evaluation mode. Each rank of `world` holds a copy."""

    def __init__(
        self,
        transformer: Transformer,
        tokenizer: Tokenizer,
        abilities: Abilities,
        *,
        world: World | None = None,
        stored: StoredModel | None = None,
    ) -> None:
        self.transformer, self.tokenizer, self.abilities = transformer, tokenizer, abilities
        self.spec, self.stored = transformer.spec, stored
        self.dtype = next(transformer.parameters()).dtype
        self.world = world or World(0, 1, transformer.device)
        self.seq_len = stored.seq_len if stored else self.spec.max_positions
        self.foreign = stored is not None and stored.foreign
        """Whether it was trained outside ambilm, and so gets its own tokenizer's start tokens, not ours."""
        own_way = self.foreign and abilities.left_to_right
        start_tokens = tokenizer.leading_tokens() if own_way else (tokenizer.vocabulary.end,)
        self.builder = ExampleBuilder(abilities, tokenizer.vocabulary, start_tokens)

    def encode(self, text: str) -> Ints:
        """A prompt's tokens. An imported model's markers, such as `<|im_start|>`, are read as its tokens."""
        return self.tokenizer.encode(text, markers=self.spec.imported is not None)

    def token_id(self, name: str) -> int:
        """Of `end`, `cls`, `sep` or `mask`, or of a token that an objective added."""
        added, vocabulary = self.spec.added_tokens, self.tokenizer.vocabulary
        return vocabulary.size + added.index(name) if name in added else int(getattr(vocabulary, name))

    def generate(self, text: str, **settings: Any) -> str:
        """`text` with its masks or its gap filled, or else continued. `settings` are `GenerationConfig`'s."""
        config = GenerationConfig.parse(settings, "these settings")
        tokens, hidden = self._encode_masks(text)
        if _GAP in text and self.abilities.gap:
            if len(hidden) or text.count(_GAP) > 1 or config.r_bidir is not None:
                raise UserError(f"A text may have one {_GAP}, and then neither a mask nor --r-bidir.")
            before, after = text.split(_GAP)
            return self._fill_gap(before, after, config)
        if _GAP in text:
            instead = " Write a <mask> for each missing token." if self.abilities.filling else ""
            say(f"warning: this model never learnt to write into a {_GAP}, so that is read as text.{instead}")
        if len(hidden):
            if config.beams > 1 or "max_tokens" in settings:
                raise UserError("Each mask is filled with one token, so leave out --beams and --max-tokens.")
            self._check_filling(tokens, config.r_bidir)
            generator = TextGenerator(self.transformer, self.tokenizer.vocabulary, config)
            filled = generator.unmask(tokens, hidden, partial(self.builder.hide, r_bidir=config.r_bidir))
            return self.tokenizer.decode(filled)
        own = self.spec.imported.generation if self.spec.imported else {}
        if unused := [key for key in own if not _BOOKKEEPING.search(key) and own[key]]:
            say(f"warning: only the settings given here apply, and not the model's own {', '.join(unused)}.")
        prompt = self.prompt(tokens, config.r_bidir)
        written = self.complete([prompt], config)[0]
        if len(written) < config.max_tokens and len(prompt) + len(written) >= self.spec.max_positions:
            say(f"warning: stopped after {len(written)} tokens, at the model's longest text.")
        return text + self.decode_after(tokens, written)

    def fill(self, text: str, top: int = 5, r_bidir: float | None = None) -> list[list[tuple[str, float]]]:
        """For each mask in `text`, the `top` tokens and their probabilities, while the others stay masked."""
        tokens, hidden = self._encode_masks(text)
        if not len(hidden):
            return []
        self._check_filling(tokens, r_bidir)
        chances = self.transformer.logits(self.builder.hide(tokens, hidden, r_bidir))[TERM].softmax(1)
        best = chances.topk(min(top, chances.shape[1]))
        names = [
            [self.tokenizer.token(id, self.spec.added_tokens) for id in tokens]
            for tokens in best.indices.tolist()
        ]
        return [list(zip(*row, strict=True)) for row in zip(names, best.values.tolist(), strict=True)]

    def prompt(self, tokens: Ints, r_bidir: float | None = None) -> Example:
        """`tokens` with the special tokens and the attention under which this model continues a text."""
        if self._writing_method() == "diffusion":
            if r_bidir not in (None, 1):
                raise UserError("A diffusion model reads all of its prompt both ways. Leave out --r-bidir.")
            return Example.of(np.append(self.tokenizer.vocabulary.end, tokens), reveal=0)
        if refusal := refuse_prefix(self.abilities, [r_bidir or 0]):
            raise UserError(refusal)
        tokens = self.builder.nonempty_context(tokens)
        return self.builder.read(tokens, len(tokens), r_bidir)

    def complete(
        self,
        prompts: Sequence[Example],
        config: GenerationConfig,
        *,
        method: NextTokenMethod | Literal["diffusion"] | None = None,
        segment: int | None = None,
        stop: int | None = None,
    ) -> list[Ints]:
        """The new tokens for each prompt, which is an example of one document whose targets are ignored.

        They are written by `method`, get the segment type `segment`, and end before the token `stop`. Unset,
        these three are as in pre-training.
        """
        method, vocabulary = method or self._writing_method(), self.tokenizer.vocabulary
        if segment is None:
            segment = int(prompts[0].types[-1]) if method == "append_mask" and prompts else 0
            if (framing := self.abilities.append_mask) and segment == framing.types[0]:
                segment = framing.types[1]  # in UniLM's seq2seq task, the target has a type of its own
        stops = (
            {stop} if stop is not None else {vocabulary.sep if method == "append_mask" else vocabulary.end}
        )
        if stop is None and method == "next_token" and self.spec.imported:
            stops |= self.spec.imported.stop_tokens
        generator = TextGenerator(self.transformer, vocabulary, config, segment, frozenset(stops))
        if method == "diffusion":
            if config.beams > 1:
                raise UserError("A diffusion model has no beam search. Sample with --temperature instead.")
            return [generator.diffuse(prompt) for prompt in prompts]
        if config.steps:
            raise UserError("--steps is for filling masks, and this model writes one token at a time.")
        groups = batches(
            prompts, lambda each: (len(each) + config.max_tokens) * config.beams, _TOKENS_PER_BATCH
        )
        return [written for group in groups for written in generator.extend(group, method)]

    def decode_after(self, context: Ints, tokens: Ints) -> str:
        """The text that `tokens` add to `context`. Decoded alone, they could lose their leading space."""
        return self.tokenizer.decode(np.append(context, tokens))[len(self.tokenizer.decode(context)) :]

    def _fill_gap(self, before: str, after: str, config: GenerationConfig) -> str:
        """Like a mask, a gap absorbs the space before it."""
        assert self.abilities.gap
        tokens, stop = self.encode(before.rstrip(" ")), self.token_id(self.abilities.gap.stop)
        prompt = self.builder.gap_prompt(tokens, self.encode(after), tokens[:0], self.token_id)
        [written] = self.complete([prompt], config, method="next_token", segment=0, stop=stop)
        if len(written) == config.max_tokens or len(prompt) + len(written) > self.spec.max_positions:
            say(f"warning: stopped after {len(written)} tokens, before the model had closed the gap.")
        return before.rstrip(" ") + self.decode_after(tokens, written) + after

    def _writing_method(self) -> NextTokenMethod | Literal["diffusion"]:
        if method := next_token_method(self.abilities):
            return method
        if self.abilities.diffusion:
            return "diffusion"
        instead = " It can fill a gap: write <mask> in the text." if self.abilities.filling else ""
        if self.abilities.gap:
            instead = f" It can fill a gap of any length: write {_GAP} in the text."
        raise UserError(f"This model never learnt to continue a text.{instead}")

    def _encode_masks(self, text: str) -> tuple[Ints, Ints]:
        """The tokens, with 0 for each mask, and the masks' indices. A mask absorbs the space before it."""
        if not is_unicode(text):
            raise UserError("The text is not valid Unicode. Pass it as UTF-8.")
        names = {self.tokenizer.token(self.tokenizer.vocabulary.mask), "<mask>", "[MASK]"}
        *closed, last = re.split("|".join(map(re.escape, sorted(names))), text)
        parts = [np.append(self.encode(part.rstrip()), 0) for part in closed]
        hidden = np.cumsum([*map(len, parts)], dtype=np.int64) - 1
        return np.concatenate([*parts, self.encode(last)]), hidden

    def _check_filling(self, tokens: Ints, r_bidir: float | None) -> None:
        if self.abilities.filling is None:
            instead = (
                f"Write {_GAP} in its place" if self.abilities.gap else "Give it a text to continue instead"
            )
            raise UserError(f"This model never learnt to fill a mask. {instead}.")
        if refusal := refuse_filling(self.abilities, [] if r_bidir is None else [r_bidir]):
            raise UserError(refusal)
        if len(tokens) > (room := self.spec.max_positions - self.builder.overhead("pseudo")):
            raise UserError(f"The text has {len(tokens)} tokens, and the model reads {room}. Shorten it.")


def load(model: str | Path, precision: Precision = "fp32", fast_paths: FastSetting = "auto") -> LanguageModel:
    """A run's newest checkpoint, one checkpoint, or a Hugging Face name or folder."""
    return load_stored(open_model(model), precision, fast_paths)


def load_stored(
    stored: StoredModel, precision: Precision, fast_paths: FastSetting, needs_token_head: bool = True
) -> LanguageModel:
    """Read the weights of a model that is already open, onto this rank's device."""
    abilities, world = abilities_of(stored, needs_token_head), current_world()
    tune_allocator(frugal=False)
    dtype = world.dtype(precision)
    spec = stored.spec if needs_token_head else stored.spec.model_copy(update={"heads": {}})
    transformer = Transformer.whole(
        spec, stored.weights(heads_matter=needs_token_head), world.device, dtype, fast_paths
    )
    return LanguageModel(transformer, stored.tokenizer, abilities, world=world, stored=stored)


def current_world() -> World:
    """The launcher's ranks, or this process alone.

    A lone process does not call `join`, which sets RANK for every job that a notebook later starts.
    """
    if launched_ranks() > 1:
        return join()
    return World(0, 1, claim_device())

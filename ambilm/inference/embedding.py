"""One vector for each text: how a model frames, reads and pools it. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from ambilm.errors import AmbilmError, UserError
from ambilm.example import Example, Floats, Ints, Targets, pack
from ambilm.huggingface.sentence_files import Pooling
from ambilm.inference.batching import batches
from ambilm.models.heads.kinds.embedding import EMBEDDING

if TYPE_CHECKING:
    from ambilm.models.transformer import Transformer
    from ambilm.runs.stored_model import StoredModel

Attention = Literal["causal", "bidirectional"]


class Choices(Protocol):
    """What a user may choose. None leaves it to the model."""

    @property
    def pooling(self) -> Pooling | None: ...
    @property
    def attention(self) -> Attention | None: ...
    @property
    def max_length(self) -> int | None: ...
    @property
    def batch_tokens(self) -> int: ...


def pooled(example: Example, pooling: Pooling) -> Example:
    """The example with the target that asks for its embedding. A mean covers the special tokens too."""
    slots = np.arange(len(example))
    read = {"mean": slots, "last": slots[-1:], "first": slots[:1]}[pooling]
    return replace(example, targets={EMBEDDING: Targets.of(read[None], [0.0])})


def check_pooling(pooling: Pooling | None, attention: Attention) -> None:
    if pooling == "first" and attention == "causal":
        fix = "Give --pooling mean or last, or --attention bidirectional."
        raise UserError(f"Under causal attention the first token sees nothing of the text. {fix}")


def unit_vectors(vectors: Floats) -> np.ndarray:
    """[texts, width] in fp64, so that a dot product, rounded to fp32, is the same however it is summed."""
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.linalg.norm(wide, axis=-1, keepdims=True).clip(min=1e-12))


@dataclass
class Embedder:
    """Embeds texts as sentence-transformers does with the model's own files, or with its export."""

    stored: "StoredModel"
    choices: Choices
    truncated: int = 0
    """How many texts this rank has had to cut."""

    def __post_init__(self) -> None:
        stored, choices = self.stored, self.choices
        self.recipe, self._abilities = stored.recipe(), stored.last_objective.abilities()
        self.pooling = choices.pooling or self.recipe.pooling
        self.attention = choices.attention or stored.finetuned.get("attention", self._abilities.attention)
        check_pooling(self.pooling, self.attention)
        most = stored.spec.max_positions
        if (choices.max_length or 0) > most:
            raise UserError(
                f"{stored.name} reads at most {most} tokens. Lower --max-length, or leave it out."
            )
        self.max_length = min(choices.max_length or self.recipe.max_length or stored.seq_len, most)
        self._own_template = None
        if stored.foreign and self._abilities.attention == "causal":  # GPT-2 adds no token, and Llama one
            self._own_template = stored.tokenizer.leading_tokens(), stored.tokenizer.trailing_tokens()
        self._room = self.max_length - (len(self._frame(np.zeros(1, np.int64))) - 1)

    def embed(self, transformer: "Transformer", texts: Sequence[str]) -> Floats:
        """[texts, width], not normalised, on this rank alone."""
        groups = batches(map(self._example, texts), len, self.choices.batch_tokens)
        parts = [transformer.embeddings(pack(group)).cpu().numpy() for group in groups]
        vectors = np.concatenate([np.zeros((0, self.stored.spec.config.width), np.float32), *parts])
        if not np.isfinite(vectors).all():
            raise AmbilmError("The model's embeddings are not finite. Its weights may have diverged.")
        return vectors

    def prompt(self, role: str, given: str | None) -> str:
        """What precedes a text in this role: as the user says, or else as the model's files do."""
        return self.recipe.prompts.get(role, "") if given is None else given

    def _example(self, text: str) -> Example:
        text = text.lower() if self.recipe.lowercase else text
        tokens = self.stored.tokenizer.encode(text, markers=self.stored.foreign)
        self.truncated += len(tokens) > self._room
        return pooled(self._frame(tokens[: self._room]), self.pooling)

    def _frame(self, tokens: Ints) -> Example:
        reveal, vocabulary = None if self.attention == "causal" else 0, self.stored.tokenizer.vocabulary
        if self._own_template:
            slots = np.concatenate([self._own_template[0], tokens, self._own_template[1]])
            return Example.of(slots if len(slots) else [vocabulary.end], reveal=reveal)
        framing = self._abilities.framing
        slots, types, _ = (framing.closed() if self.stored.has_task_head else framing).lay_out(
            vocabulary, tokens
        )
        return Example.of(slots, reveal=reveal, types=types)

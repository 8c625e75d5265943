"""The settings of every use of embeddings, and the base class of their evaluations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from ambilm.changes import MayChange
from ambilm.evaluation.base import Evaluation
from ambilm.example import Floats
from ambilm.huggingface.sentence_files import Pooling
from ambilm.inference.batching import batches, map_across_ranks
from ambilm.inference.embedding import Attention, Embedder
from ambilm.io.progress import Progress, say
from ambilm.settings import Settings

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel

CHUNK_CHARACTERS = 2**16
"""About how much text a rank embeds between two reports of progress."""


class EmbeddingSettings(Settings):
    pooling: Pooling | None = None
    """The mean of all tokens' hidden states, or the last or first token's. Unset, as the model was trained
    to embed, and otherwise the mean."""
    attention: Attention | None = None
    """How a text is read. Unset, as in the model's training."""
    max_length: int | None = Field(None, ge=8)
    """The most tokens of a text that are read, special ones included. Unset, as in training."""
    encoding: str | None = None
    """The encoding of every text file that is read, such as cp1252. Unset, Unicode."""
    batch_tokens: Annotated[PositiveInt, MayChange.ALWAYS] = 4096
    """The most tokens in one forward pass. It changes speed and memory, never the result."""


class EmbeddingEvaluation(EmbeddingSettings, Evaluation):
    """It reads hidden states alone, so it suits every objective, and also a model without an LM head."""

    input_files = ("data",)
    needs_token_head = False
    needs_control = True

    def longest_input(self) -> int | None:
        return self.max_length


def embed_on_all_ranks(
    model: "LanguageModel", embedder: Embedder, texts: Sequence[str], title: str
) -> Floats:
    """[texts, width] on every rank. Equal texts are embedded once, so that they tie."""
    places = {text: index for index, text in enumerate(dict.fromkeys(texts))}

    def work(mine: Sequence[str]) -> list[Floats]:
        vectors: list[Floats] = []
        with Progress(title, len(mine), quiet=not model.world.is_main) as progress:
            for chunk in batches(mine, len, CHUNK_CHARACTERS):
                vectors.extend(embedder.embed(model.transformer, chunk))
                progress.advance(len(chunk))
        return vectors

    vectors = np.array(map_across_ranks(model.world, list(places), work))
    return vectors[[places[text] for text in texts]]


def how_embedded(model: "LanguageModel", embedder: Embedder) -> dict[str, Any]:
    """For a result, once all is embedded. It also warns of the texts that were cut."""
    if (truncated := round(model.world.sum([embedder.truncated])[0])) and model.world.is_main:
        say(f"warning: {truncated:,} texts are cut to fit {embedder.max_length} tokens.")
    used = {"pooling": embedder.pooling, "attention": embedder.attention, "max_length": embedder.max_length}
    return used | {"truncated": truncated}

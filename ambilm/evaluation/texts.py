"""The base class of evaluations on documents, which it reads in the model's own tokens."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt

from ambilm.errors import UserError
from ambilm.evaluation.base import Evaluation
from ambilm.example import Ints
from ambilm.io.progress import say
from ambilm.io.storage import without_secrets
from ambilm.runs.config import DataConfig

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel


class TextEvaluation(Evaluation):
    input_files = ("data",)

    data: str | None = None
    """A prepared corpus, whose held-out split is used, or raw text. Unset, the corpus that the run read."""
    limit: PositiveInt | None = None
    """Use only the first so many documents."""
    window: int | None = Field(None, ge=2)
    """The most tokens of text that are read together. Unset, as many as in training."""
    text_field: str | None = None
    """The key or column that holds the text."""
    split: Literal["file", "line", "paragraph"] | None = None
    """What one document is in plain text. Unset, a file."""
    encoding: str | None = None
    """The encoding of files that are not Unicode."""

    def longest_input(self) -> int | None:
        return self.window

    def reads_holdout(self) -> bool:
        return not self.data


@dataclass(frozen=True)
class Text:
    tokens: Ints
    size: int
    """In bytes of UTF-8."""


def read_documents(model: "StoredModel", config: TextEvaluation) -> list[Text]:
    """The first `limit` documents that have any tokens."""
    texts = (
        Text(model.tokenizer.encode(text) if tokens is None else tokens, len(text.encode()))
        for text, tokens in _documents(model, config)
    )
    if not (found := list(itertools.islice((text for text in texts if len(text.tokens)), config.limit))):
        raise UserError(f"There is no text to evaluate on in {without_secrets(_location(model, config))}.")
    return found


def read_stream(model: "StoredModel", config: TextEvaluation) -> Ints:
    """All the text as one sequence of tokens, joined as WikiText's published perplexities have it.

    Each line keeps its newline, a blank line becomes empty, and two more newlines go between lines.
    """
    lines = (line for text, _ in _documents(model, config) for line in io.StringIO(text))
    return model.tokenizer.encode("\n\n".join("" if line.isspace() else line for line in lines))


def _documents(model: "StoredModel", config: TextEvaluation) -> Iterator[tuple[str, Ints | None]]:
    """Each text, with its tokens if a corpus with the model's tokenizer already holds them."""
    from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus
    from ambilm.pipelines.readers.texts import read_texts

    location = _location(model, config)
    reading = config.model_dump(include={"text_field", "split", "encoding"})
    try:
        corpus = Corpus.open(location)
    except NotACorpus:
        if not config.data:
            raise
        return ((text, None) for text in read_texts(location, **reading))
    shown = without_secrets(location)
    if any(reading.values()):
        raise UserError(f"{shown} is a prepared corpus, so leave out --text-field, --split and --encoding.")
    if not corpus.tokens("holdout"):
        raise UserError(f"{shown} has no held-out documents. Prepare it with --holdout, or give --data FILE.")
    tokenizer = corpus.tokenizer()
    if not (same := tokenizer.fingerprint == model.tokenizer.fingerprint):
        effect = "its text is decoded and encoded anew"
        say(f"warning: {shown} has another tokenizer than the model, so {effect}.")
    return ((tokenizer.decode(d.tokens), d.tokens if same else None) for d in corpus.documents("holdout"))


def _location(model: "StoredModel", config: TextEvaluation) -> str:
    """`data`, or else the one corpus that the model was trained on."""
    if config.data:
        return config.data
    trained = model.checkpoint.record.config.get("data", {}) if model.checkpoint else {}
    if len(sources := DataConfig.parse(trained).sources) != 1:
        reason = "read several corpora" if sources else "has no corpus of its own"
        raise UserError(f"This model {reason}. Give --data: a prepared corpus, or a text or JSONL file.")
    return sources[0].path

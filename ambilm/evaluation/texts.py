"""The base class of evaluations on documents, which it reads in the model's own tokens."""

import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt

from ambilm.document import Document, Part, in_part
from ambilm.errors import UserError
from ambilm.evaluation.base import Evaluation
from ambilm.example import Ints
from ambilm.inference.batching import batches
from ambilm.io.progress import say

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.runs.stored_model import StoredModel

_CHUNK_TOKENS = 2**22
_READING = {"text_field", "split", "encoding"}


class TextEvaluation(Evaluation):
    input_files = ("data",)

    data: str | None = None
    """A prepared corpus, whose held-out split is used, or raw text. Unset, the corpus that the run read."""
    part: Part = "all"
    """Every other document: `validation` to choose settings on, and `test` to report on."""
    limit: PositiveInt | None = None
    """Use only the first so many documents."""
    window: int | None = Field(None, ge=2)
    """The most tokens of text that are read together. Unset, as many as in training."""
    text_field: str | None = None
    """The key or column that holds the text."""
    split: Literal["file", "line", "paragraph"] | None = None
    """What one document is in plain text. Unset, a file."""
    encoding: str | None = None
    """The encoding of every text file that is read, such as cp1252. Unset, Unicode."""

    def longest_input(self) -> int | None:
        return self.window

    def reads_holdout(self) -> bool:
        return not self.data


@dataclass(frozen=True)
class Text:
    tokens: Ints
    size: int | None
    """In bytes of UTF-8. None for a corpus's tokens, which one rank alone then decodes."""


Documents = Callable[[], Iterator[list[Text]]]
"""Each call goes through them again, in lists of about `_CHUNK_TOKENS`."""


def read_documents(model: "StoredModel", config: TextEvaluation) -> Documents:
    """The first `limit` documents that have any tokens.

    A held-out split is streamed. Raw text is read now, so that a bad row is refused before any scoring.
    """

    def texts() -> Iterator[Text]:
        if corpus and corpus.manifest.tokenizer == model.tokenizer.fingerprint:
            found = (Text(each.tokens, None) for each in _held_out(corpus, config.part))
        else:
            strings = _strings(model, config, corpus)
            found = (Text(model.tokenizer.encode(text), len(text.encode())) for text in strings)
        return itertools.islice((text for text in found if len(text.tokens)), config.limit)

    held = None if (corpus := _corpus(model, config)) else list(texts())
    if held == []:
        where = "" if config.part == "all" else f"the {config.part} part of "
        raise UserError(f"There is no text to evaluate on in {where}{_location(model, config)}.")
    return lambda: batches(held or texts(), lambda text: len(text.tokens), _CHUNK_TOKENS)


def require_parts(config: TextEvaluation) -> None:
    """Refuse raw text in `data` that has no document for one of the two parts."""
    from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus
    from ambilm.pipelines.readers.texts import read_texts

    try:
        divides = Corpus.open(data := str(config.data)).has_parts
    except NotACorpus:
        divides = len(list(itertools.islice(read_texts(data, **config.model_dump(include=_READING)), 2))) > 1
    if not divides:
        fix = "For plain text, set `split` to line or paragraph."
        raise UserError(f"{data} is one document, so it has no validation and test parts. {fix}")


def read_stream(model: "StoredModel", config: TextEvaluation) -> Ints:
    """All the text as one sequence of tokens, joined as WikiText's published perplexities have it.

    Each line keeps its newline, a blank line becomes empty, and two more newlines go between lines.
    """
    lines = (line for text in _strings(model, config, _corpus(model, config)) for line in io.StringIO(text))
    return model.tokenizer.encode("\n\n".join("" if line.isspace() else line for line in lines))


def _strings(model: "StoredModel", config: TextEvaluation, corpus: "Corpus | None") -> Iterator[str]:
    from ambilm.pipelines.readers.texts import read_texts

    if corpus is None:
        texts = read_texts(_location(model, config), **config.model_dump(include=_READING))
        return (text for number, text in enumerate(texts) if in_part(number, config.part))
    tokenizer = corpus.tokenizer()
    return (tokenizer.decode(each.tokens) for each in _held_out(corpus, config.part))


def _held_out(corpus: "Corpus", part: Part) -> Iterator[Document]:
    return (each for each in corpus.documents("holdout") if in_part(each.id, part))


def _corpus(model: "StoredModel", config: TextEvaluation) -> "Corpus | None":
    """The prepared corpus whose held-out split is meant. None for raw text."""
    from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus

    location = _location(model, config)
    try:
        corpus = Corpus.open(location)
    except NotACorpus:
        if not config.data:
            moved = f"The corpus that this model was trained on is no longer at {location}"
            raise UserError(f"{moved}. Give --data its new place.") from None
        return None
    _refuse_replaced(model, corpus)
    shown = corpus.name
    if any(config.model_dump(include=_READING).values()):
        raise UserError(f"{shown} is a prepared corpus, so leave out --text-field, --split and --encoding.")
    if not corpus.tokens("holdout"):
        raise UserError(f"{shown} has no held-out documents. Prepare it with --holdout, or give --data FILE.")
    if config.part != "all" and not corpus.has_parts:
        raise UserError(f"{shown} holds out one document, which cannot be divided. Prepare it with more.")
    if corpus.manifest.tokenizer != model.tokenizer.fingerprint:
        effect = "its text is decoded and encoded anew"
        say(f"warning: {shown} has another tokenizer than the model, so {effect}.")
    return corpus


def _location(model: "StoredModel", config: TextEvaluation) -> str:
    """`data`, or else the one corpus that the model was trained on."""
    if config.data:
        return config.data
    if len(sources := training_sources(model)) != 1:
        reason = "read several corpora" if sources else "has no corpus of its own"
        raise UserError(f"This model {reason}. Give --data: a prepared corpus, or a text or JSONL file.")
    return sources[0]


def training_sources(model: "StoredModel") -> list[str]:
    """Where its corpora were last seen. A run's config is newer than its checkpoints' copies of it."""
    if model.checkpoint is None:
        return []
    record = model.run.record() if model.run else model.checkpoint.record.config
    return [source.path for source in record.data.sources]


def _refuse_replaced(model: "StoredModel", corpus: "Corpus") -> None:
    """Another preparation of the same text holds out other documents, perhaps ones that were trained on."""
    from ambilm.pipelines.corpus.corpus import Corpus

    if not (trained_on := model.checkpoint and model.checkpoint.record.data) or corpus.is_among(trained_on):
        return
    for location in training_sources(model):
        try:
            own = Corpus.open(location)
        except UserError:
            own = None
        if location == corpus.name or (own and own.is_among(trained_on) and _size(own) == _size(corpus)):
            raise UserError(
                f"{corpus.name} is this model's text, prepared again, so what it holds out may have been "
                "trained on. Give --data the original corpus, or text that the model has not seen."
            )
        if not (own and own.is_among(trained_on)):
            say(
                f"warning: {corpus.name} is not the corpus that this model trained on, which is no longer "
                f"at {location}. If both come from one text, what it holds out may have been trained on."
            )


def _size(corpus: "Corpus") -> tuple[int, int]:
    """Its documents and tokens in all, which no choice of holdout or length changes."""
    shards = (*corpus.manifest.train, *corpus.manifest.holdout)
    return sum(each.documents for each in shards), sum(each.tokens for each in shards)

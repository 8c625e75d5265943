"""The base class of evaluations on documents, which it reads in the model's own tokens."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, PositiveInt

from ambilm.document import Part
from ambilm.errors import UserError
from ambilm.evaluation.base import Evaluation
from ambilm.evaluation.item_ids import content_ids
from ambilm.example import Ints
from ambilm.inference.batching import batches
from ambilm.io.progress import say
from ambilm.pipelines.corpus.copies import held_out, plain_text, select_part
from ambilm.records.corpus_id import CorpusId

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.pipelines.tokenizer import Tokenizer
    from ambilm.runs.stored_model import StoredModel

_CHUNK_TOKENS = 2**22
_READING = {"text_field", "split", "encoding"}


class TextEvaluation(Evaluation):
    input_files = ("data",)

    data: str | None = None
    """A prepared corpus, whose held-out split is used, or raw text. Unset, the corpus that the run read."""
    part: Part = "all"
    """Every other document: `validation` to choose settings on, and `test` to report on. The test part has no
    copy of a validation document."""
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
    content: int | None = None
    """It is equal for raw texts that are copies, whatever their case and spacing."""
    string: str | None = None
    """The text itself, if it was read as text."""

    @classmethod
    def of(cls, text: str, tokenizer: "Tokenizer") -> Self:
        content = int(content_ids([plain_text(text)])[0])
        return cls(tokenizer.encode(text), len(text.encode()), content, text)


Documents = Callable[[], Iterator[list[Text]]]
"""Each call goes through them again, in lists of about `_CHUNK_TOKENS`."""


def read_documents(model: "StoredModel", config: TextEvaluation) -> Documents:
    """The first `limit` documents that have any tokens.

    A held-out split is streamed. Raw text is read now, so that a bad row is refused before any scoring.
    """

    def texts() -> Iterator[Text]:
        if corpus and corpus.manifest.tokenizer == model.tokenizer.fingerprint:
            found = (Text(each.tokens, None) for each in held_out(corpus, config.part))
        else:
            strings = _strings(model, config, corpus)
            found = (Text.of(text, model.tokenizer) for text in strings)
        return itertools.islice((text for text in found if len(text.tokens)), config.limit)

    def chunks() -> Iterator[list[Text]]:
        found = batches(held or texts(), lambda text: len(text.tokens), _CHUNK_TOKENS)
        first = next(found, None)
        if first is None:
            raise _no_text(model, config)
        yield first
        yield from found

    corpus = _corpus(model, config)
    held = None if corpus else list(texts())
    if held == []:
        raise _no_text(model, config)
    return chunks


def _no_text(model: "StoredModel", config: TextEvaluation) -> UserError:
    where = "" if config.part == "all" else f"the {config.part} part of "
    copies = " Copies of validation documents do not count." if config.part == "test" else ""
    return UserError(f"There is no text to evaluate on in {where}{text_location(model, config)}.{copies}")


def require_parts(config: TextEvaluation) -> None:
    """Refuse `data` that has no document for one of the two parts."""
    data = str(config.data)
    corpus = corpus_at(data)
    tested = (
        held_out(corpus, "test") if corpus else raw_texts(data, config.model_copy(update={"part": "test"}))
    )
    if next(tested, None) is None:
        raise UserError(
            f"{data} is one document, or copies of its validation part, so it has no validation and test "
            "parts. For plain text, set `split` to line or paragraph."
        )


def corpus_at(location: str) -> "Corpus | None":
    """Open the prepared corpus at a location. None means that it may hold raw text."""
    from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus

    try:
        return Corpus.open(location)
    except NotACorpus:
        return None


def raw_texts(location: str, config: TextEvaluation) -> Iterator[tuple[int, str]]:
    """Yield the documents in the config's part of some raw text, each with its place in the whole."""
    from ambilm.pipelines.readers.texts import read_texts

    reading = config.model_dump(include=_READING)
    return select_part(lambda: enumerate(read_texts(location, **reading)), config.part, str)


def read_stream(model: "StoredModel", config: TextEvaluation) -> Ints:
    """All the text as one sequence of tokens, joined as WikiText's published perplexities have it.

    Each line keeps its newline, a blank line becomes empty, and two more newlines go between lines.
    """
    lines = (line for text in _strings(model, config, _corpus(model, config)) for line in io.StringIO(text))
    return model.tokenizer.encode("\n\n".join("" if line.isspace() else line for line in lines))


def _strings(model: "StoredModel", config: TextEvaluation, corpus: "Corpus | None") -> Iterator[str]:
    if corpus is None:
        return (text for _, text in raw_texts(text_location(model, config), config))
    tokenizer = corpus.tokenizer()
    return (tokenizer.decode(each.tokens) for each in held_out(corpus, config.part))


def _corpus(model: "StoredModel", config: TextEvaluation) -> "Corpus | None":
    """The prepared corpus whose held-out split is meant. None for raw text."""
    location = text_location(model, config)
    corpus = corpus_at(location)
    if corpus is None:
        if not config.data:
            moved = f"The corpus that this model was trained on is no longer at {location}"
            raise UserError(f"{moved}. Give --data its new place.")
        return None
    refuse_replaced(model, corpus)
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


def text_location(model: "StoredModel", config: TextEvaluation) -> str:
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


def refuse_replaced(model: "StoredModel", corpus: "Corpus") -> None:
    """Refuse what may be another preparation of the model's text, which holds out documents that it read."""
    trained_on = model.checkpoint.record.data if model.checkpoint else None
    if not trained_on or corpus.is_among(trained_on):
        return
    for location in training_sources(model):
        own = corpus_among(trained_on, location)
        if location == corpus.name or (own and _size(own) == _size(corpus)):
            raise UserError(
                f"{corpus.name} is this model's text, prepared again, so what it holds out may have been "
                "trained on. Give --data the original corpus, or text that the model has not seen."
            )
        if own is None:
            raise UserError(
                f"The corpus that this model was trained on is no longer at {location}, so nothing can show "
                f"that {corpus.name} is not its text, prepared again. Put that corpus back, or a link to it: "
                "`ambilm prepare` makes it anew from the same text and options. Or give --data a file of "
                "text that the model has not seen."
            )


def corpus_among(trained_on: Iterable[CorpusId], location: str) -> "Corpus | None":
    """Open the corpus at a location, if it is one of those that a model was `trained_on`."""
    try:
        corpus = corpus_at(location)
    except UserError:
        return None
    return corpus if corpus and corpus.is_among(trained_on) else None


def _size(corpus: "Corpus") -> tuple[int, int]:
    """Its documents and tokens in all, which no choice of holdout or length changes."""
    shards = (*corpus.manifest.train, *corpus.manifest.holdout)
    return sum(each.documents for each in shards), sum(each.tokens for each in shards)

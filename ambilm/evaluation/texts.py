"""The documents to evaluate on, in the model's own tokens."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.config import TextConfig
from ambilm.example import Ints
from ambilm.inference.model import AnyModel
from ambilm.io.progress import say
from ambilm.io.storage import MissingFile, is_url, read, without_secrets
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.manifest import MANIFEST, STAGING
from ambilm.pipelines.readers import read_texts
from ambilm.runs.config import DataConfig
from ambilm.runs.stored_model import StoredModel


@dataclass(frozen=True)
class Text:
    tokens: Ints
    size: int
    """In bytes of UTF-8."""


def read_documents(model: AnyModel, config: TextConfig) -> list[Text]:
    """The first `limit` documents that have any tokens."""
    texts = (
        Text(model.tokenizer.encode(text) if tokens is None else tokens, len(text.encode()))
        for text, tokens in _documents(model, config)
    )
    if not (found := list(itertools.islice((text for text in texts if len(text.tokens)), config.limit))):
        raise UserError(f"There is no text to evaluate on in {without_secrets(_location(model, config))}.")
    return found


def read_stream(model: AnyModel, config: TextConfig) -> Ints:
    """WikiText's convention: a line keeps its end, a blank one is emptied, and two newlines join them."""
    lines = (line for text, _ in _documents(model, config) for line in io.StringIO(text))
    return model.tokenizer.encode("\n\n".join("" if line.isspace() else line for line in lines))


def _documents(model: AnyModel, config: TextConfig) -> Iterator[tuple[str, Ints | None]]:
    """Each text, with its tokens if the model's are already known."""
    location = _location(model, config)
    if config.data and not _is_corpus(location):
        reading = config.model_dump(include={"text_field", "split", "encoding"})
        return ((text, None) for text in read_texts(location, **reading))
    corpus, shown = Corpus.open(location), without_secrets(location)
    if config.text_field or config.split or config.encoding:
        raise UserError(f"{shown} is a prepared corpus, so leave out --text-field, --split and --encoding.")
    if not corpus.tokens("holdout"):
        raise UserError(f"{shown} has no held-out documents. Prepare it with --holdout, or give --data FILE.")
    tokenizer = corpus.tokenizer()
    if not (same := tokenizer.fingerprint == model.tokenizer.fingerprint):
        say(
            f"warning: {shown} has another tokenizer than the model, so its text is decoded and encoded anew."
        )
    return ((tokenizer.decode(d.tokens), d.tokens if same else None) for d in corpus.documents("holdout"))


def _location(model: AnyModel, config: TextConfig) -> str:
    if config.data:
        return config.data
    stored = model if isinstance(model, StoredModel) else model.stored
    trained = stored.checkpoint.record.config.get("data", {}) if stored and stored.checkpoint else {}
    if len(sources := DataConfig.parse(trained).sources) != 1:
        reason = "read several corpora" if sources else "has no corpus of its own"
        raise UserError(f"This model {reason}. Give --data: a prepared corpus, or a text or JSONL file.")
    return sources[0].path


def _is_corpus(location: str) -> bool:
    """An unfinished one counts, so that it is refused rather than read as text."""
    if not is_url(location):
        folder = Path(location.removesuffix(f"/{MANIFEST}")).expanduser()
        return (folder / MANIFEST).is_file() or (folder / STAGING).is_dir()
    try:
        read(f"{location.removesuffix(f'/{MANIFEST}').rstrip('/')}/{MANIFEST}")
    except MissingFile:
        return False
    return True

"""From what `--against` names to test items, with the identities that results know them by."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ambilm.document import in_part
from ambilm.errors import UserError
from ambilm.evaluation.base import ResultSettings, TestItem
from ambilm.evaluation.builtin.infill import InfillConfig
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, document_contents
from ambilm.evaluation.builtin.retrieval import RetrievalConfig
from ambilm.evaluation.builtin.similarity import SimilarityConfig
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.reading.splits import as_test_items, read_splits, reader_of
from ambilm.io.progress import say
from ambilm.io.storage import without_secrets
from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus
from ambilm.pipelines.readers.texts import read_texts
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.studies.study import load_study

# In the order in which they are tried on a file. One with a `text` and nothing else is read as documents.
_LAYOUTS = (
    "zeroshot",
    "retrieval",
    "qa",
    "choice",
    "similarity",
    "classification",
    "seq2seq",
    "contrastive",
    "tagging",
)
_TEXT = "text"


@dataclass(frozen=True)
class Source:
    name: str
    layout: str
    items: Sequence[TestItem]


def read_sources(
    name: str, layout: str | None, tokenizer: Tokenizer, encoding: str | None
) -> Iterator[Source]:
    """A study gives one for each of its evaluations, and anything else gives one."""
    shown = without_secrets(name)
    if Path(name).suffix in (".yaml", ".yml"):
        if layout or encoding:
            raise UserError(
                f"{shown} is a study, which says how its files are read. Leave out --layout and --encoding."
            )
        yield from _of_study(name, tokenizer)
        return
    for each in () if layout else _LAYOUTS:
        with suppress(UserError):
            if items := _as_layout(name, each, tokenizer, encoding, guessing=True):
                yield Source(shown, each, items)
                return
    try:
        yield Source(shown, layout or _TEXT, _as_layout(name, layout or _TEXT, tokenizer, encoding))
    except UserError as error:
        if layout:
            raise
        fix = f"To see why it is no benchmark either, give --layout: {', '.join(_LAYOUTS)}."
        raise UserError(f"{error} {fix}") from None


def _as_layout(
    name: str, layout: str, tokenizer: Tokenizer, encoding: str | None, guessing: bool = False
) -> list[TestItem]:
    reading = {"data": name, "encoding": encoding}
    if layout == _TEXT:
        return _documents(PerplexityConfig.parse(reading), [], tokenizer)
    if layout == "zeroshot":
        return ZeroshotConfig(data=name).test_items() or []
    if layout in ("retrieval", "similarity"):
        return (RetrievalConfig if layout == "retrieval" else SimilarityConfig).parse(reading).test_items()
    config = FinetuneConfig.parse({"task": layout, **reading}, "--layout")
    return as_test_items(reader_of(config, (lambda _: None) if guessing else say).read(name))


def _of_study(path: str, tokenizer: Tokenizer) -> Iterator[Source]:
    study = load_study(path)
    corpora = list(dict.fromkeys(source.path for cell in study.cells for source in cell.config.data.sources))
    for label in study.config.evaluations:
        entry = study.evaluations[label]
        if items := _of_evaluation(entry.config, corpora, tokenizer):
            yield Source(label, entry.method, items)
        else:
            say(f"warning: the items of '{label}' are known only as it runs, so they are not checked.")


def _of_evaluation(
    config: ResultSettings, corpora: Sequence[str], tokenizer: Tokenizer
) -> list[TestItem] | None:
    if isinstance(config, FinetuneConfig):
        splits = read_splits(config, lambda _: None)
        return as_test_items([item for split in (*splits.dev.values(), splits.test or []) for item in split])
    if isinstance(config, PerplexityConfig | InfillConfig):
        return None if getattr(config, "stream", False) else _documents(config, corpora, tokenizer)
    return config.test_items()


def _documents(
    config: PerplexityConfig | InfillConfig, corpora: Sequence[str], tokenizer: Tokenizer
) -> list[TestItem]:
    """As `evaluation.texts` reads them for a model that has this tokenizer."""
    items: list[TestItem] = []
    for location in [config.data] if config.data else corpora:
        try:
            corpus = Corpus.open(location)
            own = corpus.tokenizer()
            same = own.fingerprint == tokenizer.fingerprint
            held_out = (
                (each.id, each.tokens, own.decode(each.tokens)) for each in corpus.documents("holdout")
            )
            found = ((n, tokens if same else tokenizer.encode(text), text) for n, tokens, text in held_out)
        except NotACorpus:
            texts = read_texts(location, **config.model_dump(include={"text_field", "split", "encoding"}))
            found = ((n, tokenizer.encode(text), text) for n, text in enumerate(texts))
        for number, tokens, text in found:
            if len(items) == config.limit:
                break
            if len(tokens) and in_part(number, config.part):
                contents = document_contents(tokens, getattr(config, "suffix", None), tokenizer)
                items.append(
                    TestItem(f"{without_secrets(location)}, document {number + 1}", [text], contents)
                )
    if not items:
        raise UserError(f"There is no text in {without_secrets(config.data or corpora[0])}.")
    return items

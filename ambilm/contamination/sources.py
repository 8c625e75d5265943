"""From what `--against` names to test items, with the identities that results know them by."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ambilm.contamination.layouts import TEXT, recognise
from ambilm.errors import UserError
from ambilm.evaluation.base import ResultSettings, TestItem
from ambilm.evaluation.builtin.infill import InfillConfig
from ambilm.evaluation.builtin.perplexity import PerplexityConfig, document_contents
from ambilm.evaluation.builtin.retrieval import RetrievalConfig
from ambilm.evaluation.builtin.similarity import SimilarityConfig
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig
from ambilm.evaluation.texts import corpus_at, raw_texts
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.reading.splits import as_test_items, read_splits, reader_of
from ambilm.io.progress import say
from ambilm.pipelines.corpus.copies import held_out
from ambilm.pipelines.readers.rows import Unit
from ambilm.pipelines.readers.texts import read_records
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.records.location import Location
from ambilm.studies.study import load_study


@dataclass(frozen=True)
class Source:
    name: str
    layout: str
    items: Sequence[TestItem]


@dataclass(frozen=True)
class Options:
    """The user's word on how files are read."""

    layout: str | None = None
    text_fields: tuple[str, ...] = ()
    split: Unit | None = None
    encoding: str | None = None


def read_sources(name: str, options: Options, tokenizer: Tokenizer) -> Iterator[Source]:
    """A study gives one for each of its evaluations, and anything else gives one."""
    shown = str(Location(name))
    if Path(name).suffix in (".yaml", ".yml"):
        if options != Options():
            raise UserError(
                f"{shown} is a study, which says how its files are read. Leave out those options."
            )
        yield from _of_study(name, tokenizer)
        return
    for_text = bool(options.text_fields or options.split)
    layout = options.layout or (TEXT if for_text else recognise(name, options.encoding))
    if layout != TEXT and for_text:
        raise UserError(f"--text-fields and --split are for --layout {TEXT}, and not for {layout}.")
    try:
        items = (
            _texts(name, options, tokenizer) if layout == TEXT else _as_layout(name, layout, options.encoding)
        )
    except UserError as error:
        if options.layout or for_text:
            raise
        raise UserError(f"{error} It was read as {layout}. See --layout and --text-fields.") from None
    yield Source(shown, layout, items)


def _as_layout(name: str, layout: str, encoding: str | None) -> list[TestItem]:
    reading = {"data": name, "encoding": encoding}
    if layout == "zeroshot":
        return ZeroshotConfig.parse(reading).test_items() or []
    if layout in ("retrieval", "similarity"):
        return (RetrievalConfig if layout == "retrieval" else SimilarityConfig).parse(reading).test_items()
    config = FinetuneConfig.parse({"task": layout, **reading}, "--layout")
    return as_test_items(reader_of(config, say).read(name, labelled=False))


def _texts(name: str, options: Options, tokenizer: Tokenizer) -> list[TestItem]:
    fields, encoding = options.text_fields, options.encoding
    if len(fields) < 2:
        reading = {"text_field": next(iter(fields), None), "split": options.split, "encoding": encoding}
        items = _documents(PerplexityConfig.parse({"data": name, **reading}), [], tokenizer)
        if len(items) == 1 and not options.split:
            say(f"warning: all of {name} is one item. See --split.")
        return items
    if options.split:
        raise UserError("--split is for plain text, which has no fields. Leave out one of the two.")
    rows = (
        (row.place, " ".join(map(row.text, fields)))
        for row in read_records(name, fields=fields, encoding=encoding)
    )
    if not (items := [TestItem(place, [text], [text]) for place, text in rows]):
        raise UserError(f"There are no rows in {name}.")
    return items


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
        corpus = corpus_at(location)
        if corpus:
            own = corpus.tokenizer()
            same = own.fingerprint == tokenizer.fingerprint
            held = ((each.id, each.tokens, own.decode(each.tokens)) for each in held_out(corpus, config.part))
            found = ((n, tokens if same else tokenizer.encode(text), text) for n, tokens, text in held)
        else:
            found = ((n, tokenizer.encode(text), text) for n, text in raw_texts(location, config))
        for number, tokens, text in found:
            if len(items) == config.limit:
                break
            if len(tokens):
                contents = document_contents(tokens, getattr(config, "suffix", None), tokenizer)
                items.append(TestItem(f"{Location(location)}, document {number + 1}", [text], contents))
    if not items:
        raise UserError(f"There is no text in {config.data or corpora[0]}.")
    return items

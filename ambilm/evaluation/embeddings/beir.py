"""BEIR's layout: corpus.jsonl, queries.jsonl, and the relevance judgments in qrels/SPLIT.tsv."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.pipelines.readers.fields import NoSuchField, open_with_any
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.sources import is_hidden

_JUDGMENT = ("query-id", "corpus-id", "score")


@dataclass(frozen=True)
class Query:
    place: str
    id: str
    text: str
    gains: Mapping[str, int]
    """By the id of each relevant document: how relevant it is, from 1 up."""

    @property
    def content(self) -> object:
        return self.text, sorted(self.gains.items())


@dataclass(frozen=True)
class Collection:
    """All of a dataset but the documents that are relevant to no query, which stay on disk."""

    queries: list[Query]
    relevant: Mapping[str, str]
    """The text of each relevant document, by its id."""
    itself: frozenset[str]
    """The ids of the queries that are documents too, as in ArguAna. None of them may find itself."""
    size: int
    corpus: str
    encoding: str | None

    def documents(self) -> Iterator[tuple[str, str]]:
        """Each one's id and text."""
        return ((name, _document(row)) for name, row in _rows(self.corpus, self.encoding))


def beir_files(folder: str, split: str) -> tuple[str, str, str]:
    """The corpus, the queries and the judgments. Each may be in any format that `read_records` takes."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise UserError(
            f"{folder} {problem}. Give --data a folder with corpus.jsonl, queries.jsonl and qrels/."
        )
    return _named(root, "corpus"), _named(root, "queries"), _named(root / "qrels", split)


def read_queries(folder: str, split: str, limit: int | None, encoding: str | None) -> list[Query]:
    """The first `limit` that have judgments, in the order of those."""
    _, queries_file, judgments_file = beir_files(folder, split)
    judged, places = _judgments(judgments_file, encoding)
    found: dict[str, Query] = {}
    for name, row in _rows(queries_file, encoding):
        if name in judged:
            gains = {document: gain for document, gain in judged[name].items() if gain > 0}
            query = Query(row.place, name, row.text("text").strip(), gains)
            if not query.text:
                raise UserError(f"{row.place}: the query is blank. Fill it in, or remove its judgments.")
            if found.setdefault(name, query).text != query.text:
                raise UserError(f"{row.place}: the id '{name}' is also that of {found[name].place}.")
    if missing := [name for name in judged if name not in found]:
        raise UserError(f"{places[missing[0]]}: the query '{missing[0]}' is not in {queries_file}.")
    return [found[name] for name in judged][:limit]


def read_collection(folder: str, split: str, limit: int | None, encoding: str | None) -> Collection:
    """Goes through the whole corpus, so that a bad row is refused before anything is embedded."""
    queries, corpus = read_queries(folder, split, limit, encoding), beir_files(folder, split)[0]
    wanted, asked = (
        {name for each in queries for name in each.gains},
        {each.id: each.text for each in queries},
    )
    relevant: dict[str, str] = {}
    itself, size = set(), 0
    for name, row in _rows(corpus, encoding):
        text, size = _document(row), size + 1
        if name in relevant:
            raise UserError(f"{row.place}: an earlier document has the id '{name}' too. Remove one.")
        if name in wanted:
            relevant[name] = text
        if asked.get(name) == row.text("text").strip():
            itself.add(name)
    if not relevant:
        raise UserError(f"None of the {size:,} documents in {corpus} is judged relevant in qrels/{split}.")
    if lost := sorted(wanted - relevant.keys()):
        what = f"{len(lost):,} of {len(wanted):,} relevant documents, such as '{lost[0]}',"
        say(f"warning: {what} are not in {corpus}. They count as never found.")
    return Collection(queries, relevant, frozenset(itself), size, corpus, encoding)


def _named(folder: Path, stem: str) -> str:
    """The one file, or folder of shards, called `stem` with any ending."""
    entries = sorted(path for path in folder.glob("*") if not is_hidden(path.name))
    if len(found := [path for path in entries if path.name.lower().partition(".")[0] == stem.lower()]) == 1:
        return str(found[0])
    if found:
        raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. Remove one.")
    holds = ", ".join(path.name for path in entries[:10]) or "nothing"
    raise UserError(f"{folder} has no file called {stem}, as BEIR's layout needs. It holds {holds}.")


def _rows(file: str, encoding: str | None) -> Iterator[tuple[str, Record]]:
    (key, _), rows = open_with_any(file, [("_id", "text"), ("id", "text")], encoding)
    return ((row.text(key).strip(), row) for row in rows)


def _document(row: Record) -> str:
    title = (
        "" if row.get("title") is None or row["title"] != row["title"] else row.text("title")
    )  # pandas' NaN
    return f"{title} {row.text('text')}".strip()


def _judgments(file: str, encoding: str | None) -> tuple[dict[str, dict[str, int]], dict[str, str]]:
    """Query -> document -> relevance, and the place where each query is first named."""
    try:
        names, rows = open_with_any(file, [_JUDGMENT, ("query_id", "corpus_id", "score")], encoding)
    except NoSuchField as error:
        raise UserError(f"{error} Start the file with the header {', '.join(_JUDGMENT)}.") from None
    judged: dict[str, dict[str, int]] = {}
    places: dict[str, str] = {}
    for row in rows:
        query, document, score = (row.text(name).strip() for name in names)
        try:
            gain = int(score.removesuffix(".0"))
        except ValueError:
            raise UserError(f"{row.place}: the score '{score[:40]}' is not a whole number.") from None
        if abs(gain) >= 2**53:
            raise UserError(f"{row.place}: the score '{score[:40]}' is too large to be a relevance.")
        if judged.setdefault(query, {}).setdefault(document, gain) != gain:
            raise UserError(f"{row.place}: an earlier line gives this query and document another score.")
        places.setdefault(query, row.place)
    if not judged:
        raise UserError(f"There are no judgments in {file}.")
    return judged, places

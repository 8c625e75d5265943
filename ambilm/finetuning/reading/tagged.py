"""Sentences with a tag for each word: CoNLL's columns, and the hub's rows of two lists."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ambilm.errors import UserError
from ambilm.finetuning.entities import is_tag
from ambilm.finetuning.items import Item, item_id
from ambilm.pipelines.readers.rows import Line, Record, no_field
from ambilm.pipelines.readers.texts import read_lines_or_records

_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner")
_DOCUMENT = "-DOCSTART-"
_NUMBERING = re.compile(r"\w{0,4}?\d[\d.:_-]*")
_ENDS_A_CSV_ROW = re.compile(r"""[,;](O|[BIES]-[\w-]+)\s*$|\]"?\s*$""")
_SCHEMES = "O, or a letter of BIO or BIOES with a type, as in B-PER"

_Sentence = list[tuple[Line, list[str]]]
"""Each word's line, with its cells."""


@dataclass(frozen=True)
class TaggedReader:
    """`words_field` and `tags_field` are names of fields, or in a CoNLL file numbers of columns from 1."""

    words_field: str | None
    tags_field: str | None
    names: Sequence[str]
    """What the tags 0, 1 and so on stand for, in a file that does not say."""
    tell: Callable[[str], object]

    def read(self, path: str, encoding: str | None) -> Iterator[Item]:
        files = itertools.groupby(read_lines_or_records(path, encoding), lambda row: row.file)
        numbered = False
        for _, rows in files:
            first = next(rows)
            whole = itertools.chain([first], rows)
            for place, name, words, tags, places in (self._conll if isinstance(first, Line) else self._rows)(
                whole
            ):
                numbered |= any(map(str.isdecimal, tags))
                named = tuple(self._named(tag, where) for tag, where in zip(tags, places, strict=False))
                yield Item(place, (" ".join(words),), named, id=name, words=tuple(words))
        if self.names and not numbered:
            self.tell(f"warning: {path} has no numbers for --tags to name, or names them itself.")

    def _rows(self, rows: Iterable[Record]) -> Iterator["_Read"]:
        for row in rows:
            wanted: Sequence[str] = [self.words_field] if self.words_field else _WORDS
            words = row.texts(next((key for key in wanted if key in row), wanted[0]))
            wanted = [self.tags_field] if self.tags_field else _TAGS
            key = next((key for key in wanted if key in row), None)
            if key is None and self.tags_field:
                raise UserError(f"{row.place}: {no_field(self.tags_field, row.fields)}.")
            tags = [] if key is None or row[key] is None else [tag.strip() for tag in row.texts(key)]
            if tags and len(tags) != len(words):
                raise UserError(f"{row.place}: it has {len(words)} words and {len(tags)} tags.")
            if words:  # the hub keeps a document's start as an empty row
                yield row.place, item_id(row), words, tags, [row.place] * len(tags)

    def _conll(self, lines: Iterable[Record]) -> Iterator["_Read"]:
        if not (sentences := list(_sentences(lines))):
            return
        words_at, tags_at = self._columns(list(itertools.chain(*sentences)))
        for own in sentences:
            words = [each[words_at] for _, each in own]
            tags = [each[tags_at] for _, each in own if tags_at != words_at]
            yield own[0][0].place, None, words, tags, [line.place for line, _ in own]

    def _columns(self, lines: _Sentence) -> tuple[int, int]:
        """Those of the words and of the tags, which are the same in a file of words alone."""
        first, cells = lines[0]
        untabbed = (line["text"] for line, _ in lines if "\t" not in line["text"])
        if sum(bool(_ENDS_A_CSV_ROW.search(text)) for text in untabbed) > len(lines) / 2:
            fix = "Divide them by tabs, or save rows of lists as JSONL or Parquet."
            raise UserError(f"{first.file} seems to have commas between its columns. {fix}")
        for line, others in lines:
            if len(others) != len(cells):
                counts = f"it has {len(others)} columns, and line {first.line} has {len(cells)}"
                raise UserError(f"{line.place}: {counts}. Each line needs a word and its tag.")
        words_at = _column(self.words_field, "--text-fields", first, len(cells), 0)
        tags_at = _column(self.tags_field, "--label-field", first, len(cells), len(cells) - 1)
        fix = "Give both columns' numbers, as in --text-fields 2 --label-field 3."
        if words_at == tags_at and len(cells) > 1:
            raise UserError(f"{first.file}: column {words_at + 1} cannot hold both words and tags. {fix}")
        numbered = sum(bool(_NUMBERING.fullmatch(each[0])) for _, each in lines) > len(lines) / 2
        if numbered and len(cells) > 2 and not (self.words_field and self.tags_field):
            raise UserError(f"{first.place}: the first column counts the words or the sentences. {fix}")
        return words_at, tags_at

    def _named(self, tag: str, place: str) -> str:
        if tag.isdecimal():
            if not self.names:
                fix = "Give --tags their names in order, as in O,B-PER,I-PER."
                raise UserError(
                    f"{place}: the tag {tag:.40} is a number, and nothing says what it means. {fix}"
                )
            if len(tag) > 40 or int(tag) >= len(self.names):
                raise UserError(
                    f"{place}: it has the tag {tag:.40}, but --tags names only {len(self.names)}."
                )
            return self.names[int(tag)]
        if not is_tag(tag):
            fix = "Remove any header, and if another column holds the tags, give --label-field."
            raise UserError(f"{place}: '{tag[:40]}' is not a tag, which is {_SCHEMES}. {fix}")
        return tag


_Read = tuple[str, str | None, list[str], list[str], list[str]]
"""A sentence's place, id, words and tags, and the place of each tag."""


def looks_tagged(path: str, encoding: str | None) -> bool:
    """Going by the file's first row or word."""
    try:
        rows = itertools.islice(read_lines_or_records(path, encoding), 20)
        if not isinstance(first := next(rows), Line):
            return any(isinstance(first.get(key), list) for key in _WORDS)
        cells = next(_sentences(itertools.chain([first], rows)))[0][1]
    except (UserError, StopIteration):
        return False
    return len(cells) > 1 and is_tag(cells[-1])


def _sentences(lines: Iterable[Record]) -> Iterator[_Sentence]:
    """A line of nothing but white space ends a sentence. Columns are divided by tabs, or else by spaces."""
    sentence: _Sentence = []
    for line in lines:
        assert isinstance(line, Line)
        text = line["text"].rstrip()
        cells = (
            [cell.strip(" ") for cell in text.split("\t")]
            if "\t" in text
            else [*filter(None, text.split(" "))]
        )
        # `#` is also a word, so a comment must precede its sentence and have no tag.
        is_word = "=" not in text and (any(map(is_tag, cells[1:])) or text[2:].isdecimal())
        is_comment = text.startswith("# ") and not sentence and not is_word
        if text and cells[0] != _DOCUMENT and not is_comment:
            sentence.append((line, cells))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _column(given: str | None, flag: str, first: Line, count: int, default: int) -> int:
    if given is None:
        return default
    if not (given.isdecimal() and 1 <= int(given) <= count):
        raise UserError(f"{first.file} has no header, so {flag} takes a column's number, from 1 to {count}.")
    return int(given) - 1

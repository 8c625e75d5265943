"""Pairs of texts, each with a number for how alike people found them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from ambilm.errors import UserError
from ambilm.pipelines.readers.fields import NoSuchField, is_number, numbers, open_with_any
from ambilm.pipelines.readers.rows import Line, Record, no_field
from ambilm.pipelines.readers.texts import read_lines_or_records, read_records

_TEXTS = (("sentence1", "sentence2"), ("text", "text_pair"), ("text1", "text2"), ("sentence_A", "sentence_B"))
SCORES = ("score", "label", "similarity_score", "relatedness_score")
_WITHOUT_HEADER = (*_TEXTS[0], SCORES[0])
_ADVICE = "Name the columns with --text-fields and --label-field."


@dataclass(frozen=True)
class Pair:
    place: str
    texts: tuple[str, str]
    score: float


def read_pairs(
    path: str, text_fields: tuple[str, ...], label_field: str | None, encoding: str | None
) -> list[Pair]:
    try:
        names, found = open_with_any(path, [text_fields] if text_fields else _TEXTS, encoding)
    except NoSuchField as error:
        if text_fields or label_field or not lacks_header(path, encoding):
            raise UserError(f"{error} {_ADVICE}") from None
        names, found = _TEXTS[0], _bare_rows(path, encoding)
    if not (records := list(found)):
        raise UserError(f"There are no pairs in {path}.")
    first, wanted = records[0], [label_field] if label_field else SCORES
    if not (present := [name for name in wanted if name in first]):
        raise UserError(f"{first.place}: {no_field(wanted[0], first.fields)}. {_ADVICE}")
    if len(present) > 1:
        raise UserError(
            f"{first.place}: the score could be '{present[0]}' or '{present[1]}'. Give --label-field."
        )
    scores = numbers([(record.place, record.text(present[0]).strip()) for record in records])
    pairs = [
        Pair(record.place, (record.text(names[0]).strip(), record.text(names[1]).strip()), score)
        for record, score in zip(records, scores, strict=True)
    ]
    if blank := next((pair for pair in pairs if not all(pair.texts)), None):
        raise UserError(f"{blank.place}: one of its texts is blank. Fill it in, or remove the pair.")
    return pairs


def lacks_header(path: str, encoding: str | None) -> bool:
    """Whether its very first line is two texts and a score."""
    try:
        first, second, score = map(next(_bare_rows(path, encoding)).text, _WITHOUT_HEADER)
    except (UserError, StopIteration):
        return False
    return is_number(score.strip()) and not (is_number(first) or is_number(second))


def _bare_rows(path: str, encoding: str | None) -> Iterator[Record]:
    """Three columns, or the STS benchmark's own layout: seven or more, between tabs and without quoting."""
    lines = (line for line in read_lines_or_records(path, encoding) if isinstance(line, Line))
    if not (first := next(lines, None)):
        return
    if first["text"].count("\t") < 6:
        yield from read_records(path, columns=_WITHOUT_HEADER, encoding=encoding)
        return
    for line in (line for line in chain([first], lines) if line["text"].strip()):
        cells = line["text"].split("\t")[4:7]
        yield Record(dict(zip((SCORES[0], *_TEXTS[0]), cells, strict=False)), line.file, line.line)
